//go:build integration && kubernetes

package integration

import (
	"fmt"
	"strings"
	"testing"

	"nvshim/integration/internal/fleet"
	"nvshim/integration/internal/simgpu"
)

var oneGPUNode = map[string]fleet.Kind{"gpu": fleet.WithGPUs}

func (k kubeClient) awaitDevices(count int) string {
	k.t.Helper()
	return k.await(fmt.Sprintf(`^(\S+ .*\n){%d}$`, count), slicesQuery...)
}

func (k kubeClient) awaitEvent(pod, pattern string) {
	k.t.Helper()
	k.await(pattern, "get", "events", "--field-selector=involvedObject.name="+pod, "--output=jsonpath={.items[*].message}")
}

func (f fleetBed) gpusOf(n *fleet.Node) (gpus []simgpu.GPU) {
	f.NoError(n.Do(func() error { gpus = simgpu.GPUs(); return nil }))
	return gpus
}

// deleteClaimPods returns when the node has unprepared their claims.
func (f fleetBed) deleteClaimPods(n *fleet.Node) {
	f.Helper()
	f.kubectl("delete", "pods", "--all", "--grace-period=1", "--timeout=90s")
	f.Empty(f.must(n, "sh", "-c", claimFiles))
}

// The pods run under plain runc, unless they name the RuntimeClass. The node cannot enforce shares.
func TestFleetDRARunsManifestsForNVIDIAsDriver(t *testing.T) {
	onDRAFleet(t, oneGPUNode, func(f fleetBed, nodes map[string]*fleet.Node) {
		node := nodes["gpu"]
		gpus := f.gpusOf(node)
		f.NoError(node.Do(func() error { return simgpu.Partition(3, slice4g, slice2g) }))
		f.installChart("--set=dra.enabled=true,runtime.default=false,dra.args={--probe-interval=2s}")
		devices := f.awaitDevices(5)
		f.Contains(devices, "gpu-2 "+gpus[0].UUID+" none \n")
		f.Regexp(`gpu-1-mig-4g8gb-\d+-0 `+slice4g.UUID, devices)
		f.awaitCondition("gpu", "GPUsHealthy", "^True NoFault")

		f.checkWholeGPUs(gpus)
		f.deleteClaimPods(node)
		f.checkAFaultyGPU(node, gpus[0])

		f.upgradeChart("--set=dra.sharing.enabled=true")
		f.await("gpu-2 is offered whole, because it cannot enforce shares", "logs", inChart, "daemonset/nvshim-dra")
		f.NotContains(f.awaitDevices(5), "scheduling-only")
		f.upgradeChart("--set=dra.sharing.fallback=scheduling-only")
		f.await(`^(\S+ \S+ scheduling-only \n){5}$`, slicesQuery...)
		f.checkQuarters()
		f.deleteClaimPods(node)
		for _, request := range f.requestsOf(chartNamespace, "nvshim-dra") {
			f.NotEqual(403, request.Code, request)
		}
	})
}

func (f fleetBed) checkWholeGPUs(gpus []simgpu.GPU) {
	const (
		linkedPair = "requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com, count: 2}}], constraints: [{matchAttribute: gpu.nvidia.com/nvlinkGroup}]"
		selective  = `gpu.productName.lowerAscii().matches('^.*simulated.*$') && gpu.architecture == 'Ampere' && gpu.brand == 'Tesla' && ` +
			`gpu.cudaComputeCapability == semver('8.0.0') && gpu.driverVersion.isGreaterThan(semver('500.0.0')) && ` +
			`device.capacity['gpu.nvidia.com'].memory == quantity('16Gi') && device.attributes['resource.kubernetes.io'].pciBusID == '0000:3b:00.0'`
		configured = ", config: [{opaque: {driver: gpu.nvidia.com, parameters: {apiVersion: resource.nvidia.com/v1beta1, kind: %s, sharing: {strategy: %s}}}}]"
	)
	f.kubectl("label", "namespace", "default", "resource.kubernetes.io/admin-access=true")
	f.apply(resourceClaim("shared", claimWhere("gpu.nvidia.com", selective, "")+fmt.Sprintf(configured, "GpuConfig", "TimeSlicing")) + manifestOf(
		claimPod{name: "first", claim: "shared", containers: []string{"a", "b"}, container: setsAll},
		claimPod{name: "second", claim: "shared", container: setsAll, spec: "runtimeClassName: nvidia,"},
		claimPod{name: "pair", devices: linkedPair},
		claimPod{name: "mig", devices: claimWhere("mig.nvidia.com", "gpu.profile == '4g.8gb' && gpu.parentUUID == '"+gpus[3].UUID+"'", "")},
		claimPod{name: "mps", devices: claimWhere("mig.nvidia.com", "gpu.profile == '2g.4gb'", "") + fmt.Sprintf(configured, "MigDeviceConfig", "MPS")}))
	for _, container := range [][]string{{"first", "a"}, {"first", "b"}, {"second"}} {
		f.Equal("3 driver", f.reportOf(container...), container)
	}
	f.Equal("0 2 driver", f.reportOf("pair"))
	f.Equal("1 driver", f.reportOf("mig"))
	f.Equal("/dev/nvidia-caps/nvidia-cap147 /dev/nvidia-caps/nvidia-cap148\n", f.kubectl("exec", "mig", "--", "sh", "-c", "echo /dev/nvidia-caps/*"))
	f.awaitEvent("mps", "the sharing strategy MPS is not supported")

	f.apply(claimPod{name: "admin", devices: "requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com, allocationMode: All, adminAccess: true}}]"}.String())
	f.Equal("0 2 3 driver", f.reportOf("admin"))
	f.kubectl("delete", "pod", "pair", "--grace-period=1")
	f.apply(unmodifiedPod(pod{name: "classic", limits: oneGPU, container: setsAll}))
	f.Regexp(`^[02] driver$`, f.reportOf("classic"))
}

func (f fleetBed) checkAFaultyGPU(node *fleet.Node, gpu simgpu.GPU) {
	itsClaim := claimWhere("gpu.nvidia.com", "gpu.uuid == '"+gpu.UUID+"'", "")
	health := []string{"get", "pod", "holder", "--output=jsonpath={.status.containerStatuses[0].allocatedResourcesStatus[0].resources[0].health}"}
	// kubelet 1.34 shows the health only if the ResourceClaim has the name by which the pod knows it.
	f.apply(resourceClaim("gpu", itsClaim) + claimPod{name: "holder", claim: "gpu"}.String())
	f.await("^Healthy$", health...)
	f.NoError(node.Do(func() error { return simgpu.LostGPU.Set(0) }))
	f.await(gpu.UUID+" none gpu.nvidia.com/(gpu-lost|unhealthy)", slicesQuery...)
	f.await("^Unhealthy$", health...)
	f.awaitCondition("gpu", "GPUsHealthy", "^False GPUUnhealthy: "+gpu.UUID)
	f.NoError(node.Do(simgpu.LostGPU.Clear))
	f.await("^Healthy$", health...)
	f.await(gpu.UUID+" none \n", slicesQuery...)
	f.deleteClaimPods(node)

	// This Xid keeps the GPU out until it is reset or released.
	f.eventually("the GPU is tainted", func() bool {
		f.NoError(node.Do(func() error { return simgpu.RaiseXid(0, 95) }))
		return strings.Contains(f.kubectl(slicesQuery...), gpu.UUID+" none gpu.nvidia.com/xid95\n")
	})
	f.apply(claimPod{name: "waiter", devices: itsClaim}.String())
	f.awaitEvent("waiter", "cannot allocate all claims")
	f.must(node, hostNvshim, "health", "clear", gpu.UUID)
	f.Equal("2 driver", f.reportOf("waiter"))
	f.deleteClaimPods(node)
}

func (f fleetBed) checkQuarters() {
	quarter := claimWhere("gpu.nvidia.com", "gpu.memoryShares == 'scheduling-only'", shareOf("4Gi"))
	var reports []string
	for i := range 4 {
		f.apply(claimPod{name: fmt.Sprint("quarter", i), devices: quarter}.String())
	}
	for i := range 4 {
		reports = append(reports, f.reportOf(fmt.Sprint("quarter", i)))
	}
	f.Equal([]string{"0 driver", "0 driver", "0 driver", "0 driver"}, reports)
	f.apply(claimPod{name: "fifth", devices: quarter}.String())
	f.Equal("2 driver", f.reportOf("fifth"))

	half := claimWhere("mig.nvidia.com", "gpu.profile == '2g.4gb'", shareOf("1Gi"))
	f.apply(manifestOf(
		claimPod{name: "whole"}, claimPod{name: "mig0", devices: half}, claimPod{name: "mig1", devices: half},
		claimPod{name: "strict", devices: claimWhere("gpu.nvidia.com", "gpu.memoryShares == 'enforced'", shareOf("1Gi"))}))
	f.Equal([]string{"3 driver", "1 driver", "1 driver"}, []string{f.reportOf("whole"), f.reportOf("mig0"), f.reportOf("mig1")})
	f.awaitEvent("strict", "cannot allocate all claims")

	f.apply(claimPod{name: "admin-of-full", devices: "requests: [{name: gpu, exactly: {" + shareOf("0") + " deviceClassName: gpu.nvidia.com, allocationMode: All, adminAccess: true}}]"}.String())
	f.Equal("0 2 3 driver", f.reportOf("admin-of-full"))

	// Without the slices' padding, Kubernetes 1.34's scheduler would panic at this claim.
	f.apply(claimPod{name: "many", devices: claimWhere("gpu.nvidia.com", "true", "count: 8,"+shareOf("1Gi"))}.String())
	f.Equal("2 driver", f.reportOf("many"))
	f.kubectl("delete", "pod", "whole", "--grace-period=1")
	f.apply(claimPod{name: "distinct", devices: claimWhere("gpu.nvidia.com", "true", "count: 2,"+shareOf("1Gi")) + ", constraints: [{distinctAttribute: gpu.nvidia.com/uuid}]"}.String())
	f.Equal("2 3 driver", f.reportOf("distinct"))
}

func TestFleetDRAWithoutItsFeatureGates(t *testing.T) {
	onChartFleet(t, oneGPUNode, func(f fleetBed, nodes map[string]*fleet.Node) {
		node := nodes["gpu"]
		f.installChart("--set=dra.enabled=true,dra.sharing.enabled=true,dra.sharing.fallback=scheduling-only,dra.args={--probe-interval=1s}")
		f.Equal(4, strings.Count(f.awaitDevices(4), " none \n"))
		f.apply(claimPod{name: "part", devices: claimWhere("gpu.nvidia.com", "true", shareOf("4Gi"))}.String() + claimPod{name: "other"}.String())
		f.ElementsMatch([]string{"0 driver", "1 driver"}, []string{f.reportOf("part"), f.reportOf("other")})
		const missing = "DRAConsumableCapacity is off.*DRADeviceTaints is off.*DRAExtendedResource is off.*ResourceHealthStatus is off"
		f.await("(?s)"+missing, "logs", inChart, "daemonset/nvshim-dra")
		f.awaitCondition("gpu", "GPUsHealthy", "^True NoFault.*"+missing)

		f.NoError(node.Do(func() error { return simgpu.LostGPU.Set(0) }))
		f.NotContains(f.awaitDevices(3), "gpu-2")
		f.NoError(node.Do(simgpu.LostGPU.Clear))
		f.awaitDevices(4)
	})
}
