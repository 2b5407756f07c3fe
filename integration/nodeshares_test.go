//go:build integration && node

package integration

import (
	"strings"
	"testing"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/guest"
	"nvshim/integration/internal/shell"
)

// Only this node has both a kubelet and a cgroup controller that limits need. The allocations that count
// against the limits are the simulated driver's.
func TestNodeWithShares(t *testing.T) {
	onNodeSetUpBy(t, func(n emulatedNode) {
		defer n.logStateIfFailed()
		n.boot(guest.Config{Gates: cluster.DRAGates(), Files: []string{programs.Product + "/nvshim.tar"}})
		n.Contains(strings.Fields(n.sh("cat /sys/fs/cgroup/cgroup.controllers")), "misc")
	}, []nodeCase{
		{"a replica's memory is limited", replicasAreLimited},
		{"a claim's share is limited", sharesAreLimited},
	})
}

// chartWith installs or upgrades the chart. Pods without a RuntimeClass stay under plain runc.
func (n emulatedNode) chartWith(values string) {
	n.Helper()
	_, err := shell.Run("helm", "upgrade", "--install", "nvshim", "../contrib/helm/nvshim", "--namespace=gpus", "--create-namespace",
		"--set=runtime.default=false,installer.restartTimeout=5m", values)
	n.NoError(err)
}

// hasLeft checks how much a pod's container can still allocate.
func (n emulatedNode) hasLeft(pod, container string, mebibytes int) {
	n.Helper()
	script, expected := around(mebibytes)
	n.Equal(strings.TrimSpace(expected), n.kubectl("exec", pod, "--container="+container, "--", "sh", "-c", script), pod)
}

// asksForMore are the variables of a container that tries to widen its devices and its limit.
const asksForMore = "env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}, {name: NVIDIA_GPU_MEMORY_LIMIT, value: '16000'}],"

func replicasAreLimited(n emulatedNode) {
	n.chartWith(`--set-json=devicePlugin.config={"version": "v1", "sharing": {"timeSlicing": {"resources": [{"name": "gpu", "replicas": 4, "memory": "4Gi"}]}}}`)
	n.awaitGPUs(32)
	n.await("^enforced$", "get", "node", cluster.Node, `--output=jsonpath={.metadata.labels.nvidia\.com/gpu\.memory-limit}`)
	plain := pod{name: "runc", limits: oneGPU, container: asksForMore}.String()
	n.apply(strings.Replace(plain, "runtimeClassName: nvidia,", "", 1) + pod{name: "shim", limits: oneGPU, container: asksForMore}.String())
	for _, name := range []string{"runc", "shim"} {
		n.Regexp(`^\d driver$`, n.reportOf(name))
		n.hasLeft(name, "main", 4096)
	}
}

// After the case above, this one also waits the five minutes that kubelet takes to forget the plugin.
func sharesAreLimited(n emulatedNode) {
	n.chartWith("--set=dra.enabled=true,dra.sharing.enabled=true")
	n.await(`^(\S+ \S+ enforced \n){8}$`, slicesQuery...)
	quarter := claimWhere("gpu.nvidia.com", "gpu.memoryShares == 'enforced'", shareOf("4Gi"))
	n.apply(resourceClaim("common", quarter) + manifestOf(
		claimPod{name: "runc", devices: quarter, container: asksForMore},
		claimPod{name: "shim", devices: quarter, container: asksForMore, spec: "runtimeClassName: nvidia,"},
		claimPod{name: "lower", claim: "common", container: "env: [{name: NVIDIA_GPU_MEMORY_LIMIT, value: '1024'}],"},
		claimPod{name: "two", devices: quarter, containers: []string{"a", "b"}}))
	n.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout="+nodePatience.String())
	for _, name := range []string{"runc", "shim", "lower", "two"} {
		n.Equal("0 driver", n.reportOf(name), name)
	}
	n.hasLeft("runc", "main", 4096)
	n.hasLeft("shim", "main", 4096)
	n.hasLeft("lower", "main", 1024)

	// A reload of systemd rewrites the cgroups' controllers.
	n.sh("systemctl daemon-reload")
	n.hasLeft("runc", "main", 4096)

	n.kubectl("exec", "two", "--container=a", "--", "sh", "-c", "nvidia-smi allocate 3000 hold >/tmp/held 2>&1 &")
	n.await("3000 MiB: allocated", "exec", "two", "--container=a", "--", "cat", "/tmp/held")
	n.hasLeft("two", "b", 1096)

	n.apply(manifestOf(claimPod{name: "fifth", devices: quarter}, claimPod{name: "joiner", claim: "common"}))
	n.Equal([]string{"1 driver", "0 driver"}, []string{n.reportOf("fifth"), n.reportOf("joiner")})
	n.await("GPUShareLoose.*another pod has the same share", "get", "events", "--field-selector=involvedObject.name=joiner")

	n.apply(strings.Replace(pod{name: "classic", limits: oneGPU}.String(), "runtimeClassName: nvidia,", "", 1))
	n.Equal("2 driver", n.reportOf("classic"))
	n.hasLeft("classic", "main", 16384)
	// deleteWorkloads would hang on this pod. It waits for a pod's claim to go before the pod does,
	// and Kubernetes 1.34 keeps the claim of an extended resource until the pod is gone.
	n.kubectl("delete", "pod", "classic", "--grace-period=1", "--timeout="+nodePatience.String())

	// The mode is turned off under a claim that is prepared. The GPU with minor 0 has index 2.
	n.sh("nvidia-smi -i 2 -pm 0")
	defer n.sh("nvidia-smi -i 2 -pm 1")
	n.apply(claimPod{name: "refused", claim: "common"}.String())
	n.await(cannotLimit+".*persistence mode", "get", "pod", "refused", "--output=jsonpath={.status}")
	n.deleteWorkloads()
	n.Empty(n.sh(claimFiles))
}
