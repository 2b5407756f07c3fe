//go:build integration && kubernetes

package integration

import (
	"errors"
	"flag"
	"os/exec"
	"strings"
	"testing"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

var clustersCrun = flag.String("cluster-crun", "", "a folder with a bin/crun for the cluster's handler crun")

// crunHandler is the part of containerd's config that runs plain crun.
const crunHandler = `
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.crun]
runtime_type = "io.containerd.runc.v2"
options = {BinaryName = "/usr/local/bin/crun"}
`

// startDRADriver runs the driver on the host. It probes only at its start.
func (k kube) startDRADriver() plugin {
	k.Helper()
	k.NoError(shell.Link("/usr/local/bin/nvshim-dra", programs.Product+"/nvshim-dra"))
	p := plugin{h: k.host, cmd: exec.Command("nvshim", "dra", "--probe-interval=1h"), log: &buffer{}}
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.Env = p.log, p.log, append(p.cmd.Environ(), "NODE_NAME="+cluster.Node)
	k.NoError(p.cmd.Start())
	k.Cleanup(func() {
		if k.Failed() {
			k.Log("the DRA driver's log:\n" + p.log.String())
		}
	})
	k.eventually("the DRA driver is ready", func() bool {
		_, err := shell.Run("nvshim", "dra", "ready")
		return err == nil
	})
	return p
}

// The cluster's feature gates are off.
func TestClusterWithADRADriverBesideAPluginOnTheHost(t *testing.T) {
	onCluster(t, hostConfig{sandbox: sandbox.Config{Shared: []string{*clustersCrun}}}, func(k kube) {
		k.NoError(errors.Join(shell.Link("/usr/local/bin/crun", *clustersCrun+"/bin/crun"), simgpu.WrapRunc("/usr/local/bin/crun")))
		k.apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: crun}, handler: crun}\n" +
			k.must("helm", "template", chart, "--set=dra.enabled=true", "--api-versions=resource.k8s.io/v1", "--show-only=templates/dra-classes.yaml"))
		driver := k.startDRADriver()
		k.awaitDevices(8)
		_, err := shell.Run("nvshim", "dra", "--node-name="+cluster.Node)
		k.ErrorContains(err, "another nvshim dra serves this node")

		// Neither Prepare nor the runtimes start NVML on the host.
		claimOf := func(index int) string {
			return claimWhere("gpu.nvidia.com", "gpu.uuid == '"+simgpu.GPUs()[index].UUID+"'", "")
		}
		k.eventually("the watcher runs", func() bool { return len(simgpu.GPUs()[0].Holders()) > 0 })
		inits := simgpu.Inits()
		k.apply(manifestOf(claimPod{name: "runc", devices: claimOf(5), container: setsAll},
			claimPod{name: "crun", devices: claimOf(6), container: setsAll, spec: "runtimeClassName: crun,"},
			claimPod{name: "shim", devices: claimOf(7), container: setsAll, spec: "runtimeClassName: nvidia,"}))
		k.Equal([]string{"7 driver", "4 driver", "5 driver"}, []string{k.reportOf("runc"), k.reportOf("crun"), k.reportOf("shim")})
		k.Equal(inits, simgpu.Inits())
		_, metrics := httpGet("http://127.0.0.1:9437/metrics")
		k.Contains(metrics, `nvshim_gpu_allocated{container="main",device="`+simgpu.GPUs()[6].UUID+`",namespace="default",pod="crun",resource="gpu.nvidia.com"`)

		// The plugin gets the GPUs that no claim holds, and the driver withdraws those.
		plugin := k.startPlugin("--exclude-devices=4", "--probe-interval=1h")
		k.awaitAllocatable("gpu", 4)
		k.Equal([]int{4, 5, 6, 7}, indicesIn(k.awaitDevices(4)))
		both := claimPod{name: "both", spec: "runtimeClassName: nvidia,"}.String()
		k.apply(strings.Replace(both, "limits: {}", "limits: {"+oneGPU+"}", 1))
		k.Regexp(`^[0-3] 6 driver$`, k.reportOf("both"))
		k.kubectl("delete", "pod", "crun")
		k.awaitAllocatable("gpu", 5)
		k.Equal([]int{4, 5, 7}, indicesIn(k.awaitDevices(3)))

		k.deletePods()
		k.Empty(k.must("sh", "-c", claimFiles))
		plugin.stop()
		driver.stop()
		k.NoFileExists("/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock")
	})
}

// indicesIn returns the indices of the GPUs whose UUIDs are in a text.
func indicesIn(text string) (indices []int) {
	for i, gpu := range simgpu.GPUs() {
		if strings.Contains(text, gpu.UUID) {
			indices = append(indices, i)
		}
	}
	return indices
}
