// Package draserver is the half of the DRA driver that speaks to kubelet and to the API server. It is
// the only package that imports client-go, and only the program nvshim-dra may import it.
package draserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
	"google.golang.org/grpc"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"nvshim/cmd/internal/version"
	"nvshim/gpu/deviceplugin"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// Config says how to reach Kubernetes.
type Config struct {
	NodeName string
	// Kubeconfig may be empty. KUBECONFIG, ~/.kube/config and the pod's own token are tried then.
	Kubeconfig  string
	KubeletRoot string
	// Sharing is set if the operator wants shares, so that a cluster without them is worth a message.
	Sharing bool
}

// server implements kubeletplugin.DRAPlugin.
type server struct {
	config Config
	api    kubernetes.Interface
	node   *deviceplugin.DRA
	// stop ends the driver after an error that waiting cannot solve.
	stop context.CancelCauseFunc
	// republish holds at most one request to look at the cluster and publish the slices again.
	republish chan struct{}
	// healthIsWatched is set once kubelet has asked for the devices' health.
	healthIsWatched atomic.Bool

	// mu guards the rest, which is what state reports.
	mu sync.Mutex
	// registered is zero until kubelet has accepted the driver. refusal is kubelet's reason for not doing so.
	registered time.Time
	refusal    string
	missing    []string
	// publishErr is set while the API server does not take the slices.
	publishErr error
}

// Run serves the node's GPUs until ctx ends. It waits for the API server and for kubelet.
func Run(ctx context.Context, config Config, node *deviceplugin.DRA) error {
	api, err := connect(config.Kubeconfig)
	if err != nil {
		return err
	}
	ownFolder, registry := filepath.Join(config.KubeletRoot, "plugins", claim.Driver), filepath.Join(config.KubeletRoot, "plugins_registry")
	if err := takeOver(ownFolder, registry); err != nil {
		return err
	}
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	s := &server{config: config, api: api, node: node, stop: stop, republish: make(chan struct{}, 1), publishErr: errors.New("waiting for the API server")}
	helper, err := kubeletplugin.Start(running, s,
		kubeletplugin.DriverName(claim.Driver), kubeletplugin.KubeClient(api), kubeletplugin.NodeName(config.NodeName),
		kubeletplugin.PluginDataDirectoryPath(ownFolder), kubeletplugin.RegistrarDirectoryPath(registry),
		kubeletplugin.GRPCInterceptor(s.noteRegistration),
		// The node has a lock of its own. A Prepare that waits for a device must not hold up the Unprepare that frees it.
		kubeletplugin.Serialize(false))
	if err != nil {
		return problem.Causef("cannot serve kubelet (%w)", err).Remedyf("run the driver as root, and check --kubelet-root")
	}
	defer helper.Stop()
	go s.keepPublishing(running, helper)
	go s.keepSweeping(running)
	if err := node.Run(running, s.state); err != nil || ctx.Err() != nil {
		return err
	}
	return context.Cause(running)
}

func connect(kubeconfig string) (kubernetes.Interface, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, nil).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		err = errors.New("there is no kubeconfig")
	}
	if err != nil {
		return nil, problem.Causef("cannot reach the API server (%w)", err).Remedyf("set KUBECONFIG or --kubeconfig to a file that exists, or give the pod a service account")
	}
	// Each Prepare fetches its claim, and by default the sixth pod of a second would wait.
	config.QPS, config.Burst, config.UserAgent = 50, 100, "nvshim-dra/"+version.Version
	return kubernetes.NewForConfig(config)
}

// takeOver makes the driver's folder, unless NVIDIA's driver serves there. The library would replace its socket.
func takeOver(ownFolder, registry string) error {
	if _, err := os.Stat(registry); err != nil {
		return problem.Causef("cannot find kubelet's plugins (%w)", err).Remedyf("start kubelet, or set --kubelet-root to the value of its --root-dir")
	}
	sockets, _ := filepath.Glob(filepath.Join(ownFolder, "dra*.sock"))
	for _, socket := range sockets {
		if conn, err := net.Dial("unix", socket); err == nil {
			_ = conn.Close()
			return problem.Causef("another driver serves %s at %s", claim.Driver, socket).Remedyf("remove NVIDIA's DRA driver from this node")
		}
	}
	return os.MkdirAll(ownFolder, 0o750)
}

// noteRegistration listens to kubelet's verdict on the driver. The library keeps that without a lock.
func (s *server) noteRegistration(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if status, isVerdict := request.(*registration.RegistrationStatus); isVerdict {
		s.mu.Lock()
		s.registered, s.refusal = time.Time{}, status.GetError()
		if status.GetPluginRegistered() {
			log.L.Infof("registered %s with kubelet", claim.Driver)
			s.registered = time.Now()
		}
		s.mu.Unlock()
		// A kubelet that starts deletes the node's slices.
		s.askToRepublish()
	}
	return handle(ctx, request)
}

// state returns what the cluster lacks, and why the driver is not ready.
func (s *server) state() (missing []string, notReady error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	missing = s.missing
	// A kubelet that has the feature asks as soon as it has accepted the driver.
	if !s.registered.IsZero() && time.Since(s.registered) > 10*time.Second && !s.healthIsWatched.Load() {
		missing = append(slices.Clone(missing), "kubelet's feature gate ResourceHealthStatus is off, so a pod's status does not show the health of its GPUs")
	}
	switch {
	case s.refusal != "":
		return missing, fmt.Errorf("kubelet has refused the driver: %s", s.refusal)
	case s.publishErr != nil:
		return missing, s.publishErr
	case s.registered.IsZero():
		return missing, errors.New("waiting for kubelet to register the driver")
	default:
		return missing, nil
	}
}
