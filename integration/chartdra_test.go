//go:build integration && kubernetes

package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/fleet"
	"nvshim/integration/internal/shell"
)

// claimingPod is a pod with no RuntimeClass, and a claim of the same name for one GPU.
func claimingPod(name, image string) string {
	manifest := resourceClaim(name, oneGPUClaim) + claimPod{name: name, claim: name, container: "imagePullPolicy: Never,"}.String()
	return strings.Replace(manifest, cudaImage, image, 1)
}

// checkDRATokenIsConfined acts as the DRA driver of the node named gpu.
func (f fleetBed) checkDRATokenIsConfined() {
	f.Helper()
	slice := func(node, driver, pool string) string {
		return fmt.Sprintf(`{apiVersion: resource.k8s.io/v1, kind: ResourceSlice, metadata: {name: %[1]s-%[2]s-%[3]s}, spec: {nodeName: %[1]s, driver: %[2]s,
  pool: {name: %[3]s, generation: 1, resourceSliceCount: 1}}}`, node, driver, pool)
	}
	token := f.kubectl("create", "token", "nvshim-dra", inChart, "--bound-object-kind=Pod", "--bound-object-name="+f.podOn("gpu", "nvshim-dra"))
	asDriver := func(verb, manifest string) error {
		_, err := cluster.Kubectl(manifest, verb, "--dry-run=server", "--filename=-", "--token="+strings.TrimSpace(token))
		return err
	}
	others := slice("other", "gpu.nvidia.com", "other")
	f.NoError(asDriver("create", slice("gpu", "gpu.nvidia.com", "gpu")))
	f.ErrorContains(asDriver("create", others), "only the slices of its own node")
	f.ErrorContains(asDriver("create", slice("gpu", "example.com", "gpu")), "only the slices of gpu.nvidia.com")
	f.ErrorContains(asDriver("create", slice("gpu", "gpu.nvidia.com", "other")), "only the pool")
	f.apply(others)
	f.ErrorContains(asDriver("replace", others), "only the slices of its own node")
	f.ErrorContains(asDriver("delete", others), "only the slices of its own node")
	f.kubectl("delete", "resourceslices", "--field-selector=spec.nodeName=other")
}

func TestFleetSwitchesToDRAAndBackAndRemovesIt(t *testing.T) {
	onDRAFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs}, func(f fleetBed, nodes map[string]*fleet.Node) {
		gpu := nodes["gpu"]
		before := f.configsOf(gpu)
		awaitPublished := func(count int) {
			f.await(fmt.Sprintf(`^(gpu-\d ){%d}$`, count), "get", "resourceslices", "--output=jsonpath={range .items[*].spec.devices[*]}{.name} {end}")
		}
		awaitPrepared := func(count int) {
			f.eventually(fmt.Sprint(count, " claims are prepared"), func() bool {
				records, _ := filepath.Glob(gpu.Path("/var/lib/containerd-shim-nvidia/plugin/claims/*.claim.json"))
				return len(records) == count
			})
		}
		// kubelet keeps a departed plugin's devices in its checkpoint for 5 minutes, and then sets their count to zero.
		forgetPlugin := func() {
			f.await("^$", "get", "pods", inChart, "--selector=app.kubernetes.io/name=nvshim-device-plugin", "--output=name")
			f.must(gpu, "sh", "-ec", "systemctl stop kubelet; rm "+checkpoint)
			f.kubectl("patch", "node", "gpu", "--subresource=status", `--patch={"status": {"capacity": {"nvidia.com/gpu": "0"}, "allocatable": {"nvidia.com/gpu": "0"}}}`)
			f.must(gpu, "systemctl", "start", "kubelet")
		}
		f.apply(`{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: mig.nvidia.com}, spec: {}}`)

		f.installChart("--set=dra.enabled=true,runtime.default=false,metrics.expose=true")
		awaitPublished(4)
		f.awaitCondition("gpu", "GPUsHealthy", "^True ")
		f.Contains(f.kubectl("get", "node", "gpu", "--show-labels"), "nvidia.com/gpu.count=4")
		f.NotRegexp("nvshim.yaml|nvshim-cdi.service|plugin-config", f.configsOf(gpu))
		f.checkDRATokenIsConfined()
		// The alerts rely on these two.
		_, metrics := httpGet("http://" + f.kubectl("get", "pod", inChart, f.podOn("gpu", "nvshim-dra"), "--output=jsonpath={.status.podIP}") + ":9437/metrics")
		f.Regexp(`(?s)\nnvshim_gpu_healthy\{.*\nnvshim_plugin_ready 1\n`, metrics)

		// The second pod's claim is prepared, but its container never starts.
		f.apply(claimingPod("running", cudaImage) + claimingPod("waiting", "localhost/missing:1"))
		f.Regexp(`^\d driver$`, f.reportOf("running"))
		f.await("ErrImageNeverPull", "get", "pod", "waiting")
		report := f.must(gpu, hostNvshim, "doctor")
		f.Regexp("ok +device plugin .*the DRA driver gpu.nvidia.com serves this node", report)
		f.NotRegexp("(?m)^(warn|fail) +(pod policy|CDI files|containerd)", report)

		output, err := f.helm("upgrade", "nvshim", chart, inChart, "--reuse-values", "--set=dra.enabled=false")
		f.Error(err)
		f.Contains(output, "without the DRA driver: default/running, default/waiting.")
		f.kubectl("delete", "pod", "running")
		awaitPrepared(1)
		output, err = f.helm("uninstall", "nvshim", inChart)
		f.Error(err)
		f.Contains(output, `gpu: in use by claim default/waiting\n`)
		f.mustHelm("rollback", "nvshim", "1")

		driver := f.podOn("gpu", "nvshim-dra")
		f.kubectl("label", "node", "gpu", "nvshim/enabled=false")
		f.awaitCondition("gpu", "NvshimReady", "^True InUse: .*: claim default/waiting$")
		f.Equal(driver, f.podOn("gpu", "nvshim-dra"))
		f.kubectl("delete", "pod", "waiting", "--timeout=1m")
		f.awaitTraceless(gpu, before)
		f.kubectl("label", "node", "gpu", "nvshim/enabled-")
		f.awaitCondition("gpu", "GPUsHealthy", "^True ")

		f.upgradeChart("--set=dra.enabled=false,runtime.default=true")
		f.awaitRollout()
		f.awaitOffer("gpu", 4)
		f.runTrainer("from-plugin")

		// The DRA driver leaves the GPUs alone for as long as kubelet has them from the plugin.
		f.upgradeChart("--set=dra.enabled=true")
		f.awaitCondition("gpu", "GPUsHealthy", "^False GPUsNotOffered: .*device plugin")
		awaitPublished(0)
		f.Contains(f.kubectl("exec", "from-plugin", "--", "nvidia-smi"), "UUID")
		f.deletePods()
		forgetPlugin()
		awaitPublished(4)
		f.apply(claimingPod("after-switch", cudaImage) + unmodifiedPod(pod{name: "classic", limits: oneGPU}))
		f.Regexp(`^\d driver$`, f.reportOf("classic"))
		f.Regexp(`^\d driver$`, f.reportOf("after-switch"))
		f.deletePods()
		awaitPrepared(0)

		// A driver that is killed on its way out leaves its sockets, and possibly a CDI file.
		drivers := gpu.Pids("nvshim-dra ")
		f.Len(drivers, 1)
		f.NoError(unix.Kill(drivers[0], unix.SIGSTOP))
		f.FileExists(gpu.Path("/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock"))
		f.NoError(shell.WriteFile(gpu.Path("/run/cdi/nvshim-claim-orphan.json"), "", 0o644))
		f.mustHelm("uninstall", "nvshim")
		f.awaitTraceless(gpu, before)
		f.Empty(f.must(gpu, "find", "/run/cdi", "/var/lib/kubelet/plugins", "/var/lib/kubelet/plugins_registry", "-mindepth", "1"))
		f.Equal("mig.nvidia.com", f.kubectl("get", "deviceclasses", "--output=jsonpath={.items[*].metadata.name}"))
	})
}
