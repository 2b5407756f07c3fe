package deviceplugin

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/monitor"
)

// patience bounds a wait for something that is bound to happen.
const patience = 30 * time.Second

// runningPlugin is a plugin's loop, with the test in the place of the monitor.
type runningPlugin struct {
	*plugin
	t       *testing.T
	states  chan monitor.State
	updates chan Update
	stopped chan struct{}
}

func startPlugin(t *testing.T, config Config) runningPlugin {
	t.Parallel()
	// t.TempDir is named after the test, which makes it too long for the path of a socket.
	folder, err := os.MkdirTemp("", "plugin")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(folder)) })
	config.KubeletSocket, config.LabelsFile = folder+"/kubelet.sock", folder+"/labels"
	config.StatusFile, config.HealthFile = t.TempDir()+"/status.json", cmp.Or(config.HealthFile, folder+"/health.json")
	p := runningPlugin{plugin: newPlugin(config), t: t, states: make(chan monitor.State), updates: make(chan Update), stopped: make(chan struct{})}
	p.allocator.kernel = kernel.Root(folder)
	go func() {
		defer close(p.stopped)
		p.loop(t.Context(), p.states, p.updates)
	}()
	t.Cleanup(p.stop)
	return p
}

func (p runningPlugin) stop() {
	select {
	case <-p.stopped:
	default:
		close(p.states)
		<-p.stopped
	}
}

// awaitReadiness waits for the given reason not to be ready, or for none if it is empty.
func (p runningPlugin) awaitReadiness(reason string) {
	p.t.Helper()
	require.Eventually(p.t, func() bool {
		err := *p.notReady.Load()
		if err == nil || reason == "" {
			return err == nil && reason == ""
		}
		return strings.Contains(err.Error(), reason)
	}, patience, 5*time.Millisecond)
}

type fakeKubelet struct {
	api.UnimplementedRegistrationServer
	plugin        runningPlugin
	server        *grpc.Server
	registrations chan *api.RegisterRequest
}

func (p runningPlugin) startKubelet() *fakeKubelet {
	listener, err := net.Listen("unix", p.config.KubeletSocket)
	require.NoError(p.t, err)
	k := &fakeKubelet{plugin: p, server: grpc.NewServer(), registrations: make(chan *api.RegisterRequest, 16)}
	api.RegisterRegistrationServer(k.server, k)
	go func() { _ = k.server.Serve(listener) }()
	p.t.Cleanup(k.server.Stop)
	return k
}

func (k *fakeKubelet) Register(_ context.Context, r *api.RegisterRequest) (*api.Empty, error) {
	k.registrations <- r
	return &api.Empty{}, nil
}

// connection is kubelet's side of one registration.
type connection struct {
	api.DevicePluginClient
	t        *testing.T
	lists    grpc.ServerStreamingClient[api.ListAndWatchResponse]
	close    context.CancelFunc
	endpoint string
}

// accept waits for the next registration of nvidia.com/gpu, and begins to receive its lists.
func (k *fakeKubelet) accept() connection {
	t := k.plugin.t
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	var request *api.RegisterRequest
	select {
	case request = <-k.registrations:
	case <-ctx.Done():
	}
	require.Equal(t, GPUResource, request.GetResourceName())
	conn, err := dial(filepath.Join(filepath.Dir(k.plugin.config.KubeletSocket), request.GetEndpoint()))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	c := connection{DevicePluginClient: api.NewDevicePluginClient(conn), t: t, close: cancel, endpoint: request.GetEndpoint()}
	c.lists, err = c.ListAndWatch(ctx, &api.Empty{})
	require.NoError(t, err)
	return c
}

// awaitHealth waits for a list with a letter for each device: H for healthy, U for unhealthy.
func (c connection) awaitHealth(expected string) {
	c.t.Helper()
	for {
		list, err := c.lists.Recv()
		require.NoError(c.t, err, "no list was %q", expected)
		var letters strings.Builder
		for _, d := range list.GetDevices() {
			letters.WriteString(d.GetHealth()[:1])
		}
		if letters.String() == expected {
			return
		}
	}
}

func TestThePluginSaysWhatItIsWaitingFor(t *testing.T) {
	p := startPlugin(t, shared(0))
	p.awaitReadiness("waiting for the first probe")
	p.states <- stateOf(nil)
	p.awaitReadiness("the node has no device to offer")
	p.states <- stateOf(gpus(2))
	p.awaitReadiness("waiting for kubelet")
	p.startKubelet().accept().awaitHealth("HH")
	p.awaitReadiness("")
}

func TestKubeletHearsOfEachState(t *testing.T) {
	p := startPlugin(t, shared(2))
	kubelet := p.startKubelet()
	state := stateOf(gpus(2))
	p.states <- state
	c := kubelet.accept()
	c.awaitHealth("HHHH")

	state.Faults = map[string]string{"GPU-b": "Xid 48"}
	p.states <- state
	c.awaitHealth("HHUU")

	state.Err = errors.New("a typo in the settings")
	p.states <- state
	c.awaitHealth("UUUU")
	p.awaitReadiness("a typo in the settings")
	_, err := c.Allocate(t.Context(), &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: []string{"GPU-a::0"}}}})
	require.ErrorContains(t, err, "GPU-a::0 is unhealthy (a typo in the settings)")

	state.Err = nil
	p.states <- state
	c.awaitHealth("HHUU")
	p.awaitReadiness("")

	p.states <- stateOf(nil)
	c.awaitHealth("")
	require.Empty(t, kubelet.registrations)
}

func TestThePluginRegistersAgain(t *testing.T) {
	for _, c := range []struct {
		claim string
		// disturb returns the kubelet that runs afterwards.
		disturb func(*fakeKubelet, connection) *fakeKubelet
	}{
		{"when kubelet has a new socket", func(k *fakeKubelet, _ connection) *fakeKubelet {
			k.server.Stop()
			k.plugin.awaitReadiness("waiting for kubelet")
			return k.plugin.startKubelet()
		}},
		{"when kubelet stops listening", func(k *fakeKubelet, c connection) *fakeKubelet {
			c.close()
			return k
		}},
		{"when its own socket is removed", func(k *fakeKubelet, c connection) *fakeKubelet {
			require.NoError(c.t, os.Remove(k.plugin.inKubeletsFolder(c.endpoint)))
			return k
		}},
		{"when the socket that other plugins look for is removed", func(k *fakeKubelet, c connection) *fakeKubelet {
			require.NoError(c.t, os.Remove(k.plugin.inKubeletsFolder("nvshim-gpu.sock")))
			return k
		}},
	} {
		t.Run(c.claim, func(t *testing.T) {
			p := startPlugin(t, shared(0))
			kubelet := p.startKubelet()
			p.states <- stateOf(gpus(1))
			first := kubelet.accept()
			first.awaitHealth("H")
			p.awaitReadiness("")
			second := c.disturb(kubelet, first).accept()
			second.awaitHealth("H")
			require.NotEqual(t, first.endpoint, second.endpoint)
			require.NoFileExists(t, p.inKubeletsFolder(first.endpoint))
		})
	}
}

func TestARefusedResourceDoesNotStopTheOthers(t *testing.T) {
	config := shared(0)
	config.Sharing = []Sharing{{Name: GPUResource, Rename: GPUResource + ".shared", Replicas: MaxUnits, Count: 2}}
	p := startPlugin(t, config)
	kubelet := p.startKubelet()
	p.states <- stateOf(gpus(3))
	kubelet.accept().awaitHealth("H")
	p.awaitReadiness("not offering 2 devices as nvidia.com/gpu.shared")
	require.Empty(t, kubelet.registrations)
}

func TestEveryDeviceIsUnhealthyOnlyUntilTheHostIsPrepared(t *testing.T) {
	p := startPlugin(t, Config{IMEXChannels: []uint32{0}, IMEXRequired: true})
	kubelet := p.startKubelet()
	state := stateOf(gpus(2))
	p.states <- state
	c := kubelet.accept()
	c.awaitHealth("UU")
	p.awaitReadiness("IMEX channels are required")

	proc := filepath.Dir(p.config.KubeletSocket) + "/proc"
	require.NoError(t, os.Mkdir(proc, 0o700))
	require.NoError(t, os.WriteFile(proc+"/devices", []byte("195 nvidia\n234 nvidia-caps-imex-channels\n510 nvidia-uvm\n"), 0o600))
	c.awaitHealth("HH")

	// A fault does not make the plugin prepare the host again, but a new inventory does.
	require.NoError(t, os.RemoveAll(proc))
	state.Faults = map[string]string{"GPU-b": "Xid 48"}
	p.states <- state
	c.awaitHealth("HU")
	p.states <- stateOf(gpus(2))
	c.awaitHealth("UU")
}

func TestAStoppedPluginLeavesNoFile(t *testing.T) {
	p := startPlugin(t, shared(0))
	p.startKubelet()
	p.states <- stateOf(gpus(1))
	p.awaitReadiness("")
	require.FileExists(t, p.config.LabelsFile)
	p.stop()
	files, err := filepath.Glob(filepath.Dir(p.config.KubeletSocket) + "/*")
	require.NoError(t, err)
	require.Equal(t, []string{p.config.KubeletSocket}, files)
}
