//go:build integration && kubernetes

package integration

import (
	"cmp"
	"fmt"
	"slices"
	"testing"

	"nvshim/integration/internal/simgpu"
)

// After a reboot, kubelet repeats the plugin's old answers, with their nodes and indices.
func TestClusterAcrossARebootThatRenumbersTheGPUs(t *testing.T) {
	onCluster(t, hostConfig{}, func(k kube) {
		says := func(value string) string { return "env: [{name: NVIDIA_VISIBLE_DEVICES, value: " + value + "}]," }
		withNodes := []pod{
			{name: "plain", limits: oneGPU},
			{name: "trusted", namespace: "kube-system", limits: oneGPU},
			{name: "none", limits: oneGPU, container: says("none")},
			{name: "void", limits: oneGPU, container: says("void")},
		}
		withoutNodes := []pod{{name: "index-only", limits: oneGPU}, {name: "trusted-index-only", namespace: "kube-system", limits: oneGPU}}
		pods := slices.Concat(withNodes, withoutNodes)
		// holdings returns, by pod, the UUID of the only GPU that the pod can open.
		holdings := func(pods []pod, restarts int) map[string]string {
			uuids := map[string]string{}
			for _, p := range pods {
				namespace := "--namespace=" + cmp.Or(p.namespace, "default")
				k.await(fmt.Sprint("^", restarts, "true$"), "get", "pod", namespace, p.name,
					"--output=jsonpath={.status.containerStatuses[0].restartCount}{.status.containerStatuses[0].started}")
				opened := k.reportOf(namespace, p.name)
				k.Regexp(`^\d (driver)?$`, opened, p.name)
				k.Equal(p.name != "void", opened[2:] == "driver", p.name)
				gpus := simgpu.GPUs()
				uuids[p.name] = gpus[slices.IndexFunc(gpus, func(gpu simgpu.GPU) bool { return fmt.Sprint(gpu.Minor) == opened[:1] })].UUID
			}
			return uuids
		}

		plugin := k.startPlugin("--device-id-strategy=index")
		k.awaitAllocatable("gpu", 8)
		k.create(withNodes...)
		holdings(withNodes, 0)
		plugin.stop()
		plugin = k.startPlugin("--device-id-strategy=index", "--pass-device-specs=false")
		plugin.awaitReady()
		k.awaitAllocatable("gpu", 8)
		k.create(withoutNodes...)
		before := holdings(pods, 0)

		plugin.stop()
		k.cluster.KillKubelet()
		k.stopPods()
		// Every GPU comes back with another index and another minor.
		old, renumbered := simgpu.GPUs(), simgpu.GPUs()
		for i := range renumbered {
			renumbered[i].UUID, renumbered[i].Minor = old[(i+1)%8].UUID, old[(i+3)%8].Minor
		}
		k.NoError(simgpu.Replace(renumbered))
		// kubelet rejects a pod whose plugin has not registered by the time that it hears of the pod.
		k.NoError(k.cluster.WithAPIServerPaused(func() {
			k.NoError(k.cluster.StartKubelet())
			plugin = k.startPlugin("--device-id-strategy=index")
			plugin.awaitReady()
		}))
		k.Equal(before, holdings(pods, 1))
		plugin.stop()
	})
}
