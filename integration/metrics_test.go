//go:build integration

package integration

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"google.golang.org/grpc"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"nvshim/integration/internal/simgpu"
)

// scraped maps each series, written as in the plugin's answer, to its value.
type scraped map[string]float64

func (h *host) scrapePlugin() scraped {
	h.Helper()
	_, body := httpGet(pluginHTTP + "/metrics")
	all := scraped{}
	for line := range strings.Lines(body) {
		if last := strings.LastIndex(line, " "); strings.HasPrefix(line, "nvshim_") {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[last:]), 64)
			h.NoError(err)
			all[line[:last]] = value
		}
	}
	return all
}

// ofGPU returns a GPU's series, without the prefix of their names and the labels that identify the GPU.
func (s scraped) ofGPU(index int) scraped {
	identity := []string{fmt.Sprintf(`index="%d"`, index), `model="Simulated GPU"`, fmt.Sprintf("uuid=%q", uuidsAt(index)[0])}
	own := scraped{}
	for series, value := range s {
		name, list, _ := strings.Cut(strings.TrimSuffix(series, "}"), "{")
		labels := strings.Split(list, ",")
		others := slices.DeleteFunc(slices.Clone(labels), func(label string) bool { return slices.Contains(identity, label) })
		if len(labels)-len(others) == len(identity) {
			own[strings.Join(append([]string{strings.TrimPrefix(name, "nvshim_gpu_")}, others...), " ")] = value
		}
	}
	return own
}

func (s scraped) named(prefix string) scraped {
	own := maps.Clone(s)
	maps.DeleteFunc(own, func(series string, _ float64) bool { return !strings.HasPrefix(series, prefix) })
	return own
}

// awaitSeries returns the GPU's series once one of them has the given value.
func (h *host) awaitSeries(index int, series string, value float64) (all scraped) {
	h.Helper()
	h.eventually(fmt.Sprintf("GPU %d has %s %v", index, series, value), func() bool {
		all = h.scrapePlugin().ofGPU(index)
		actual, present := all[series]
		return present && actual == value
	})
	return all
}

// podHolding is a pod whose container "main" holds one unit.
type podHolding struct {
	name, uid, resource, id string
}

// memorySeries returns the series of the pod's memory on a device of the given GPU.
func (p podHolding) memorySeries(index int) string {
	device, _, _ := strings.Cut(p.id, "::")
	return fmt.Sprintf(`nvshim_pod_gpu_memory_used_bytes{container="main",device=%q,namespace="team",pod=%q,uuid=%q}`, device, p.name, uuidsAt(index)[0])
}

type fakePodResources struct {
	podresources.UnimplementedPodResourcesListerServer
	list podresources.ListPodResourcesResponse
}

func (f *fakePodResources) List(context.Context, *podresources.ListPodResourcesRequest) (*podresources.ListPodResourcesResponse, error) {
	return &f.list, nil
}

// publishHoldings tells of the pods as kubelet does, in its pod-resources API and in its checkpoint.
// Call it after startKubelet.
func (h *host) publishHoldings(pods ...podHolding) {
	h.Helper()
	type entry struct {
		PodUID, ContainerName, ResourceName string
		DeviceIDs                           map[string][]string
	}
	var checkpoint struct {
		Data struct{ PodDeviceEntries []entry }
	}
	lister := &fakePodResources{}
	for _, p := range pods {
		checkpoint.Data.PodDeviceEntries = append(checkpoint.Data.PodDeviceEntries, entry{p.uid, "main", p.resource, map[string][]string{"0": {p.id}}})
		container := &podresources.ContainerResources{Name: "main", Devices: []*podresources.ContainerDevices{{ResourceName: p.resource, DeviceIds: []string{p.id}}}}
		lister.list.PodResources = append(lister.list.PodResources, &podresources.PodResources{Namespace: "team", Name: p.name, Containers: []*podresources.ContainerResources{container}})
	}
	content, err := json.Marshal(checkpoint)
	h.NoError(err)
	h.write(api.DevicePluginPath+"kubelet_internal_checkpoint", string(content))

	const folder = "/var/lib/kubelet/pod-resources"
	h.NoError(os.MkdirAll(folder, 0o755))
	listener, err := net.Listen("unix", folder+"/kubelet.sock")
	h.NoError(err)
	server := grpc.NewServer()
	podresources.RegisterPodResourcesListerServer(server, lister)
	go func() { _ = server.Serve(listener) }()
	h.Cleanup(server.Stop)
}

// metricsInventNothing is a scenario. Neither simulated driver has sensors or ECC by default.
func (h *host) metricsInventNothing() {
	h.NoError(simgpu.Partition(1, slice4g, slice2g))
	h.startKubelet()
	h.publishHoldings(podHolding{"shared", "", gpuResource, uuidsAt(2)[0] + "::0"})
	p := h.startPlugin("--probe-interval=1h", "--mig-strategy=mixed")
	defer p.stop()
	h.awaitWatched()
	h.NoError(simgpu.RaiseXid(0, 31))
	h.awaitSeries(0, `xid_errors_total action="ignored" xid="31"`, 1)

	all := h.scrapePlugin()
	for _, name := range []string{"temperature", "slowdown", "power", "throttled", "ecc", "remapped", "row"} {
		h.Empty(all.named("nvshim_gpu_" + name))
	}
	h.Empty(all.named("nvshim_pod_gpu_memory"))
	h.Len(all.named("nvshim_gpu_allocated"), 1)
	h.Len(all.ofGPU(1).named("mig_healthy"), 2)
	h.NotContains(p.log.String(), "watcher")
}

func TestThePluginReportsSensorsAndMemoryErrors(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const idle, powerCap, hardwareThermal = 1, 4, 64
		uuid := uuidsAt(1)[0]
		h.NoError(errors.Join(
			simgpu.Temperature.Set(uuid, 71, 90), simgpu.Power.Set(uuid, 250_500, 400_000), simgpu.ThrottleReasons.Set(uuid, idle|powerCap|hardwareThermal),
			simgpu.ECCErrors.Set(uuid, 3, 0, 30, 1), simgpu.RemappedRows.Set(uuid, 2, 1, 0, 0),
			// The probe finds this GPU faulty, so the plugin never watches it.
			simgpu.RemappedRows.Set(uuidsAt(3)[0], 0, 8, 0, 1), simgpu.Temperature.Set(uuidsAt(3)[0], 40, 90)))
		kubelet, p := h.startWatchingPlugin("--probe-interval=1h")
		defer p.stop()
		kubelet.awaitHealth(gpuResource, "HHHU")
		all := h.scrapePlugin()
		h.Equal(scraped{"nvshim_plugin_ready": 1}, all.named("nvshim_plugin_ready"))
		h.Equal(scraped{
			"healthy": 1, "memory_total_bytes": 16 << 30, "memory_used_bytes": 1 << 30, "utilization_ratio": 0.11,
			"temperature_celsius": 71, "slowdown_temperature_celsius": 90, "power_watts": 250.5, "power_limit_watts": 400,
			`throttled reason="power_cap"`: 1, `throttled reason="hw_thermal"`: 1,
			`throttled reason="sw_thermal"`: 0, `throttled reason="hw_slowdown"`: 0, `throttled reason="hw_power_brake"`: 0,
			`ecc_errors_total type="correctable"`: 3, `ecc_errors_total type="uncorrectable"`: 0,
			`ecc_lifetime_errors_total type="correctable"`: 30, `ecc_lifetime_errors_total type="uncorrectable"`: 1,
			`remapped_rows_total type="correctable"`: 2, `remapped_rows_total type="uncorrectable"`: 1, "row_remap_pending": 0, "row_remap_failed": 0,
		}, all.ofGPU(1))
		h.Equal(scraped{
			"healthy": 0, "memory_total_bytes": 16 << 30,
			`remapped_rows_total type="correctable"`: 0, `remapped_rows_total type="uncorrectable"`: 8, "row_remap_pending": 0, "row_remap_failed": 1,
		}, all.ofGPU(3))
		h.Empty(simgpu.GPUs()[3].Holders())

		h.NoError(simgpu.Temperature.Set(uuidsAt(0)[0], 50, 90))
		h.NoError(errors.Join(simgpu.ECCErrors.Set(uuid, 3, 1, 30, 2), simgpu.RemappedRows.Set(uuid, 2, 2, 1, 0), simgpu.RaiseXid(1, 95)))
		h.awaitSeries(1, "healthy", 0)

		// The next watcher's first sample has this figure. From then on, two watchers report each Xid.
		h.awaitSeries(0, "temperature_celsius", 50)
		h.NoError(errors.Join(simgpu.RaiseXid(0, 31), simgpu.RaiseXid(0, 31)))
		h.awaitUnheld(1)
		h.NoError(simgpu.RaiseXid(0, 13))
		h.Equal(scraped{`xid_errors_total action="ignored" xid="31"`: 2, `xid_errors_total action="ignored" xid="13"`: 1},
			h.awaitSeries(0, `xid_errors_total action="ignored" xid="13"`, 1).named("xid_errors"))

		out := h.scrapePlugin().ofGPU(1)
		h.Subset(out, scraped{`xid_errors_total action="unhealthy" xid="95"`: 1, `ecc_errors_total type="uncorrectable"`: 1, "row_remap_pending": 1})
		h.InDelta(time.Now().Unix(), out[`xid_last_timestamp_seconds action="unhealthy" xid="95"`], patience.Seconds())
		h.NotContains(out, "temperature_celsius", "the figure would be stale")
	})
}

func TestThePluginReportsTheMemoryOfEachPod(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.Partition(1, slice4g, slice2g))
		uuids := allUUIDs()
		whole := podHolding{"whole", "", gpuResource, uuids[0]}
		slice := podHolding{"slice", "", "nvidia.com/mig-2g.4gb", slice2g.UUID}
		// The plugin no longer offers these replicas, nor their resource.
		busy := podHolding{"busy", "11111111-2222-4333-8444-555555555555", gpuResource + ".shared", uuids[2] + "::0"}
		idle := podHolding{"idle", "66666666-2222-4333-8444-555555555555", gpuResource + ".shared", uuids[2] + "::1"}
		pid := h.start(task{id: "busy", spec: []oci.SpecOpts{oci.WithCgroup("/kubepods-pod" + busy.uid)}}).Pid()
		const invisible = 1 << 30
		h.NoError(errors.Join(
			simgpu.WorkloadMemory.Set(uuids[0], 1000), simgpu.WorkloadMemory.Set(slice2g.UUID, 2000), simgpu.WorkloadMemory.Set(slice4g.UUID, 4000),
			simgpu.WorkloadMemory.Set(uuids[2], 900), simgpu.Processes.Set(uuids[2], os.Getpid(), 100, int(pid), 300, invisible, 500)))
		h.startKubelet()
		h.publishHoldings(whole, slice, busy, idle)
		p := h.startPlugin("--probe-interval=1h", "--mig-strategy=mixed")
		defer p.stop()
		h.awaitWatched()

		all := h.scrapePlugin()
		h.Len(all.named("nvshim_gpu_allocated"), 4)
		h.Contains(all, fmt.Sprintf(`nvshim_gpu_allocated{container="main",device=%q,namespace="team",pod="idle",resource="nvidia.com/gpu.shared",uuid=%[1]q}`, uuids[2]))
		h.Equal(scraped{whole.memorySeries(0): 1000, slice.memorySeries(1): 2000, busy.memorySeries(2): 300}, all.named("nvshim_pod_gpu_memory"))
	})
}

func TestThePluginCallsNoFunctionThatTheDriverLacks(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.InstallDriver(simgpu.Version, simgpu.LibraryDir(),
			"nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureThreshold", "nvmlDeviceGetPowerUsage", "nvmlDeviceGetEnforcedPowerLimit",
			"nvmlDeviceGetCurrentClocksThrottleReasons", "nvmlDeviceGetTotalEccErrors", "nvmlDeviceGetRemappedRows",
			"nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetMigMode"))
		_, p := h.startWatchingPlugin("--probe-interval=1h")
		defer p.stop()
		h.Equal(scraped{"healthy": 1, "memory_total_bytes": 16 << 30, "memory_used_bytes": 1 << 30, "utilization_ratio": 0.1}, h.scrapePlugin().ofGPU(0))
	})
}
