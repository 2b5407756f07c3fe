//go:build integration

package integration

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	pluginHTTP  = "http://127.0.0.1:9435"
	gpuResource = "nvidia.com/gpu"
	labelsFile  = "/etc/kubernetes/node-feature-discovery/features.d/gfd"
)

// plugin is `nvshim device-plugin`, running on the host.
type plugin struct {
	h   *host
	cmd *exec.Cmd
	log *buffer
}

func (h *host) startPlugin(flags ...string) plugin {
	h.Helper()
	p := plugin{h: h, cmd: exec.Command("nvshim", append([]string{"device-plugin", "--probe-interval=1s"}, flags...)...), log: &buffer{}}
	p.cmd.Stdout, p.cmd.Stderr = p.log, p.log
	h.NoError(p.cmd.Start())
	h.Cleanup(func() {
		if h.Failed() {
			h.Log("the plugin's log:\n" + p.log.String())
		}
	})
	return p
}

func (p plugin) awaitReady() {
	p.h.Helper()
	p.h.eventually("the plugin is ready", func() bool {
		status, _ := httpGet(pluginHTTP + "/healthz")
		return status == http.StatusOK
	})
}

func (p plugin) stop() {
	p.h.Helper()
	p.h.NoError(p.cmd.Process.Signal(syscall.SIGTERM))
	p.h.NoError(p.cmd.Wait())
}

func httpGet(url string) (status int, body string) {
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(url)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	content, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(content)
}

// fakeKubelet lets a test make the calls that a real one makes when it sees fit.
type fakeKubelet struct {
	api.UnimplementedRegistrationServer
	h      *host
	server *grpc.Server

	mu      sync.Mutex
	clients map[string]api.DevicePluginClient
	devices map[string][]*api.Device
}

// startKubelet wipes the sockets of its folder, as the real one does.
func (h *host) startKubelet() *fakeKubelet {
	h.Helper()
	h.NoError(os.RemoveAll(api.DevicePluginPath))
	h.NoError(os.MkdirAll(api.DevicePluginPath, 0o755))
	listener, err := net.Listen("unix", api.KubeletSocket)
	h.NoError(err)
	k := &fakeKubelet{h: h, server: grpc.NewServer(), clients: map[string]api.DevicePluginClient{}, devices: map[string][]*api.Device{}}
	api.RegisterRegistrationServer(k.server, k)
	go func() { _ = k.server.Serve(listener) }()
	return k
}

func (k *fakeKubelet) Register(_ context.Context, r *api.RegisterRequest) (*api.Empty, error) {
	conn, err := grpc.NewClient("unix:"+api.DevicePluginPath+r.GetEndpoint(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	client := api.NewDevicePluginClient(conn)
	stream, err := client.ListAndWatch(k.h.ctx, &api.Empty{})
	if err != nil {
		return nil, err
	}
	go func() {
		for {
			list, err := stream.Recv()
			k.mu.Lock()
			if err == nil || k.clients[r.GetResourceName()] == client {
				k.clients[r.GetResourceName()], k.devices[r.GetResourceName()] = client, list.GetDevices()
			}
			k.mu.Unlock()
			if err != nil {
				return
			}
		}
	}()
	return &api.Empty{}, nil
}

func (k *fakeKubelet) client(resource string) api.DevicePluginClient {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.clients[resource]
}

func (k *fakeKubelet) listed(resource string) []*api.Device {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.devices[resource]
}

// health returns a letter for each device: H for healthy, U for unhealthy.
func (k *fakeKubelet) health(resource string) string {
	var letters strings.Builder
	for _, device := range k.listed(resource) {
		letters.WriteString(device.GetHealth()[:1])
	}
	return letters.String()
}

func (k *fakeKubelet) awaitHealth(resource, expected string) {
	k.h.Helper()
	k.h.eventually(resource+" is "+expected, func() bool { return k.health(resource) == expected && k.client(resource) != nil })
}

func (k *fakeKubelet) allocate(resource string, ids ...string) (*api.ContainerAllocateResponse, error) {
	response, err := k.client(resource).Allocate(k.h.ctx, &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: ids}}})
	if err != nil {
		return nil, err
	}
	return response.GetContainerResponses()[0], nil
}

func (k *fakeKubelet) prefer(available []string, size int32) []string {
	k.h.Helper()
	return k.preferOf(gpuResource, available, nil, size)
}

func (k *fakeKubelet) preferOf(resource string, available, required []string, size int32) []string {
	k.h.Helper()
	response, err := k.client(resource).GetPreferredAllocation(k.h.ctx, &api.PreferredAllocationRequest{
		ContainerRequests: []*api.ContainerPreferredAllocationRequest{{AvailableDeviceIDs: available, MustIncludeDeviceIDs: required, AllocationSize: size}},
	})
	k.h.NoError(err)
	return response.GetContainerResponses()[0].GetDeviceIDs()
}

func allUUIDs() []string {
	var uuids []string
	for _, gpu := range simgpu.GPUs() {
		uuids = append(uuids, gpu.UUID)
	}
	return uuids
}

func TestThePluginWaitsForTheDriverAndForKubelet(t *testing.T) {
	onPlainHost(t, func(h *host) {
		p := h.startPlugin()
		awaitUnready := func(reason string) {
			p.awaitUnready(reason)
			output, err := shell.Run("nvshim", "device-plugin", "ready")
			h.Error(err)
			h.Contains(output, reason)
		}
		awaitUnready("no NVIDIA driver is loaded")
		h.NoError(simgpu.Boot())
		awaitUnready("waiting for kubelet")
		for range 2 {
			kubelet := h.startKubelet()
			kubelet.awaitHealth(gpuResource, "HHHH")
			p.awaitReady()
			kubelet.server.Stop()
		}
		// When NVIDIA's plugin leaves, kubelet forgets ours with it.
		h.startKubelet().awaitHealth(gpuResource, "HHHH")
		h.write(api.DevicePluginPath+"nvidia-gpu.sock", "")
		registrations := strings.Count(p.log.String(), "registered nvidia.com/gpu")
		h.eventually("the plugin has registered again", func() bool {
			// It has to see the socket first.
			if os.Remove(api.DevicePluginPath+"nvidia-gpu.sock") != nil {
				h.write(api.DevicePluginPath+"nvidia-gpu.sock", "")
			}
			time.Sleep(time.Second)
			return strings.Count(p.log.String(), "registered nvidia.com/gpu") > registrations
		})
		h.NoError(os.RemoveAll(api.DevicePluginPath + "nvidia-gpu.sock"))
		p.awaitReady()

		h.FileExists(labelsFile)
		p.stop()
		h.Equal("kubelet.sock\n", h.must("ls", api.DevicePluginPath))
		h.NoFileExists(labelsFile)
	})
}

func TestThePluginKeepsLinkedPairsForThoseWhoNeedThem(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.Plug(8))
		kubelet, p := h.startKubelet(), h.startPlugin()
		defer p.stop()
		kubelet.awaitHealth(gpuResource, "HHHHHHHH")
		h.EqualValues(1, kubelet.listed(gpuResource)[5].GetTopology().GetNodes()[0].GetID())

		uuids, free := allUUIDs(), allUUIDs()
		for _, size := range []int32{1, 1, 1, 1, 2, 2} {
			picked := kubelet.prefer(free, size)
			h.Len(picked, int(size))
			if size == 2 {
				h.Contains([][2]int{{0, 2}, {1, 3}, {4, 5}, {6, 7}}, [2]int{slices.Index(uuids, picked[0]), slices.Index(uuids, picked[1])})
			}
			free = slices.DeleteFunc(free, func(id string) bool { return slices.Contains(picked, id) })
		}

		answer, err := kubelet.allocate(gpuResource, uuids[0])
		h.NoError(err)
		h.Equal(map[string]string{"NVIDIA_VISIBLE_DEVICES": uuids[0]}, answer.GetEnvs())
		h.Equal("/dev/nvidia2", answer.GetDevices()[3].GetHostPath())
		_, err = kubelet.allocate(gpuResource, uuids[0], "0")
		h.ErrorContains(err, `unknown device "0"`)

		h.eventually("the load is known", func() bool {
			_, metrics := httpGet(pluginHTTP + "/metrics")
			return strings.Contains(metrics, fmt.Sprintf(`nvshim_gpu_utilization_ratio{index="7",model="Simulated GPU",uuid=%q} 0.17`, uuids[7])) &&
				strings.Contains(metrics, "nvshim_gpu_memory_used_bytes") && strings.Contains(metrics, "nvshim_pod_resources_up 0")
		})
		h.Subset(strings.Fields(h.read(labelsFile)), strings.Fields(`nvidia.com/gpu.product=Simulated-GPU nvidia.com/gpu.memory=16384 nvidia.com/gpu.family=ampere
			nvidia.com/cuda.driver-version.full=550.990.07 nvidia.com/cuda.driver.rev=07 nvidia.com/cuda.runtime-version.minor=4 nvidia.com/mig.capable=true`))
	})
}

func TestALostGPUCostsThePluginOnlyItself(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.LostGPU.Set(1))
		kubelet, p := h.startKubelet(), h.startPlugin("--device-id-strategy=index")
		defer p.stop()
		kubelet.awaitHealth(gpuResource, "HHH")
		h.eventuallyPrints(p.log, "GPU 1 is not offered: GPU is lost")
		h.NoError(simgpu.LostGPU.Clear())
		kubelet.awaitHealth(gpuResource, "HHHH")
		h.NoError(simgpu.LostGPU.Set(1))
		kubelet.awaitHealth(gpuResource, "HUHH")
		h.eventuallyPrints(p.log, "GPU 1 ("+allUUIDs()[1]+") is unhealthy: GPU is lost")

		answer, err := kubelet.allocate(gpuResource, kubelet.prefer(allUUIDs(), 2)...)
		h.NoError(err)
		h.Equal("0,2", answer.GetEnvs()["NVIDIA_VISIBLE_DEVICES"])
		h.Contains(h.smi("0,2"), allUUIDs()[2])
		_, err = kubelet.allocate(gpuResource, allUUIDs()[1])
		h.ErrorContains(err, "is unhealthy (GPU is lost)")
	})
}

func TestAnXidTakesOutItsGPUUntilAProbePasses(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.write("/tmp/plugin.yaml", "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}")
		kubelet, p := h.startKubelet(), h.startPlugin("--config-file=/tmp/plugin.yaml", "--probe-interval=1h")
		h.eventually("the GPUs are watched", func() bool {
			_, metrics := httpGet(pluginHTTP + "/metrics")
			return strings.Count(metrics, "nvshim_gpu_memory_used_bytes{") == 4
		})
		for index, xid := range []int{94, 48, 79} {
			h.NoError(simgpu.RaiseXid(index, xid))
		}
		kubelet.awaitHealth(gpuResource, "HHUUUUHH")
		h.Contains(p.log.String(), "is unhealthy: Xid 48")
		p.stop()

		// A probe would pass, but the GPUs have not been quiet for long enough.
		kubelet, p = h.startKubelet(), h.startPlugin("--probe-interval=1h")
		kubelet.awaitHealth(gpuResource, "HUUH")
		p.stop()

		h.NoError(simgpu.NeedsReset.Set(2))
		kubelet, p = h.startKubelet(), h.startPlugin()
		defer p.stop()
		kubelet.awaitHealth(gpuResource, "HHUH")
		probes := simgpu.Inits()
		h.eventually("more probes have failed", func() bool { return simgpu.Inits() > probes+2 })
		kubelet.awaitHealth(gpuResource, "HHUH")
		h.NoError(simgpu.NeedsReset.Clear())
		kubelet.awaitHealth(gpuResource, "HHHH")
	})
}

func TestThePluginFollowsMIGUnderEachStrategy(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.Partition(0, slice4g, slice2g))
		h.NoError(simgpu.Partition(1))
		kubelet, p := h.startKubelet(), h.startPlugin("--mig-strategy=single", "--exclude-devices=3")
		kubelet.awaitHealth(gpuResource, "HHH")
		h.eventuallyPrints(p.log, "use the strategy mixed")
		h.NoError(simgpu.Partition(0, slice4g, slice1g, other1g))
		kubelet.awaitHealth(gpuResource, "HHHH")
		_, err := kubelet.allocate(gpuResource, slice2g.UUID)
		h.ErrorContains(err, "unknown device")
		p.stop()

		kubelet, p = h.startKubelet(), h.startPlugin("--mig-strategy=mixed")
		defer p.stop()
		kubelet.awaitHealth("nvidia.com/mig-1g.2gb", "HH")
		kubelet.awaitHealth("nvidia.com/mig-4g.8gb", "H")
		answer, err := kubelet.allocate("nvidia.com/mig-4g.8gb", slice4g.UUID)
		h.NoError(err)
		h.FileExists(answer.GetDevices()[5].GetHostPath())
		h.Contains(h.read(labelsFile), "nvidia.com/mig-1g.2gb.count=2\n")

		h.NoError(simgpu.NeedsReset.Set(0))
		kubelet.awaitHealth("nvidia.com/mig-1g.2gb", "UU")
		kubelet.awaitHealth("nvidia.com/mig-4g.8gb", "U")
		kubelet.awaitHealth(gpuResource, "HH")
		h.Len(slices.Collect(maps.Keys(kubelet.clients)), 3)
	})
}

func TestThePluginOffersAGPUThatTellsLittle(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.InstallDriver(simgpu.Version, simgpu.LibraryDir(), "nvmlDeviceGetFieldValues", "nvmlDeviceGetName", "nvmlDeviceGetTopologyCommonAncestor"))
		for _, symbol := range []string{"nvmlDeviceGetMemoryInfo", "nvmlDeviceRegisterEvents"} {
			h.NoError(simgpu.FailingCall(symbol).Set(simgpu.NotSupported))
		}
		kubelet, p := h.startKubelet(), h.startPlugin()
		defer p.stop()
		kubelet.awaitHealth(gpuResource, "HHHH")
		h.eventuallyPrints(p.log, "does not report Xids")
		var metrics string
		h.eventually("the load is known", func() bool {
			_, metrics = httpGet(pluginHTTP + "/metrics")
			return strings.Contains(metrics, "utilization")
		})
		h.NotContains(metrics, "memory")
		h.NotContains(h.read(labelsFile), "memory")
		h.Len(kubelet.prefer(allUUIDs(), 3), 3)
	})
}
