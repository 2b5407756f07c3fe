package containerd

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// rancherSocket is the address that k3s and RKE2 give their containerd, whatever their data folder is.
const rancherSocket = "/run/k3s/containerd/containerd.sock"

// Live is what a running daemon serves to kubelet. It differs from the config on disk until the
// daemon has been restarted.
type Live struct {
	Socket string
	// Handlers are sorted by name. OurHandlers are those of them that run our shim or our wrapper.
	Handlers, OurHandlers []string
	DefaultHandler        string
	// DefaultType is the default handler's runtime_type.
	DefaultType string
	// CDIEnabled means that the daemon applies the CDI devices that kubelet names.
	CDIEnabled bool
}

// Serving asks the daemon that is now running with d's config, which may have been started after
// d was found. It asks once, and fails unless the daemon's CRI reports a ready runtime.
func (d Daemon) Serving(ctx context.Context) (Live, error) {
	socket, err := d.socket(ctx)
	if err != nil {
		return Live{}, err
	}
	var live Live
	err = callCRI(socket, func(client cri.RuntimeServiceClient) error {
		response, err := client.Status(ctx, &cri.StatusRequest{Verbose: true})
		if err == nil {
			live, err = liveFrom(response)
		}
		return err
	})
	live.Socket = socket
	return live, err
}

// NamedHandlers returns the handler that each pod names, by the id of its sandbox. The name is
// empty for a pod without a RuntimeClass.
func (l Live) NamedHandlers(ctx context.Context) (map[string]string, error) {
	handlers := map[string]string{}
	err := callCRI(l.Socket, func(client cri.RuntimeServiceClient) error {
		list, err := client.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
		for _, sandbox := range list.GetItems() {
			handlers[sandbox.GetId()] = sandbox.GetRuntimeHandler()
		}
		return err
	})
	return handlers, err
}

// SpecOf returns the OCI spec that the daemon made for a pod's container, before any runtime
// edited it. It returns nil if the daemon has no such container.
func (l Live) SpecOf(ctx context.Context, id string) ([]byte, error) {
	var info struct{ RuntimeSpec json.RawMessage }
	err := callCRI(l.Socket, func(client cri.RuntimeServiceClient) error {
		response, err := client.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: id, Verbose: true})
		if status.Code(err) == codes.NotFound {
			return nil
		}
		if err != nil {
			return err
		}
		return json.Unmarshal([]byte(response.GetInfo()["info"]), &info)
	})
	return info.RuntimeSpec, err
}

// FindsShimByName reports whether the daemon finds our shim without a runtime_path. It looks beside
// its own program, and on the PATH of a systemd service.
func (d Daemon) FindsShimByName() bool {
	folders := append(program.UsualFolders(), filepath.Dir(d.Program))
	return slices.ContainsFunc(folders, func(folder string) bool { return exists(filepath.Join(folder, ShimName)) })
}

func (d Daemon) socket(ctx context.Context) (string, error) {
	daemons := running()
	i := slices.IndexFunc(daemons, func(other Daemon) bool { return other.Config == d.Config })
	if i < 0 {
		return "", problem.Causef("no containerd is running with %s", d.Config).Remedyf("start the unit %s", d.Unit())
	}
	if daemons[i].address != "" {
		return daemons[i].address, nil
	}
	config, err := d.Current(ctx)
	if err != nil {
		return "", problem.Causef("cannot find containerd's socket in %s (%w)", d.Config, err).Remedyf("repair that file")
	}
	// Version 4 of the config moved the address into a plugin.
	return cmp.Or(config.text("plugins io.containerd.server.v1.grpc address"), config.text("grpc address")), nil
}

func callCRI(socket string, call func(cri.RuntimeServiceClient) error) error {
	// This is kubelet's limit too.
	const maxMessageBytes = 16 << 20
	conn, err := grpc.NewClient("unix://"+strings.TrimPrefix(socket, "unix://"),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes)))
	if err == nil {
		defer conn.Close()
		err = call(cri.NewRuntimeServiceClient(conn))
	}
	if err != nil {
		return problem.Causef("containerd does not serve CRI at %s (%w)", socket, err).Remedyf("look for the reason in containerd's log")
	}
	return nil
}

// liveFrom reads the config in a verbose status, because containerd 1.x reports its handlers nowhere else.
func liveFrom(response *cri.StatusResponse) (Live, error) {
	isReady := func(c *cri.RuntimeCondition) bool { return c.GetType() == cri.RuntimeReady && c.GetStatus() }
	if !slices.ContainsFunc(response.GetStatus().GetConditions(), isReady) {
		return Live{}, errors.New("the runtime is not ready")
	}
	var config struct {
		Containerd struct {
			DefaultRuntimeName string
			Runtimes           map[string]struct {
				RuntimeType, RuntimePath json.RawMessage
				Options                  struct{ BinaryName json.RawMessage }
			}
		}
		EnableCDI   *bool
		CDISpecDirs json.RawMessage
	}
	if json.Unmarshal([]byte(response.GetInfo()["config"]), &config) != nil || len(config.Containerd.Runtimes) == 0 {
		return Live{}, errors.New("its status lists no handlers")
	}
	live := Live{Handlers: slices.Sorted(maps.Keys(config.Containerd.Runtimes)), DefaultHandler: config.Containerd.DefaultRuntimeName}
	for _, name := range live.Handlers {
		r := config.Containerd.Runtimes[name]
		handler := Handler{"runtime_type": string(r.RuntimeType), "runtime_path": string(r.RuntimePath), BinaryName: string(r.Options.BinaryName)}
		if name == live.DefaultHandler {
			live.DefaultType = handler.Text("runtime_type")
		}
		if handler.IsOurs() {
			live.OurHandlers = append(live.OurHandlers, name)
		}
	}
	// containerd 1.6 has neither key. containerd 2.4 always applies CDI, and has dropped the switch.
	live.CDIEnabled = config.CDISpecDirs != nil && (config.EnableCDI == nil || *config.EnableCDI)
	return live, nil
}
