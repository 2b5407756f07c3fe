//go:build integration && kubernetes

package integration

import (
	"os"
	"strings"
	"testing"

	"nvshim/integration/internal/fleet"
	"nvshim/integration/internal/shell"
)

const hostSettings = "/etc/containerd-shim-nvidia/config.toml"

func TestFleetServesPodsThroughCDIAndOutlastsAReboot(t *testing.T) {
	onChartFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs}, func(f fleetBed, nodes map[string]*fleet.Node) {
		gpu := nodes["gpu"]
		before := f.configsOf(gpu)
		awaitDefault := func(handler string) {
			f.eventually("the default handler is "+handler, func() bool {
				return strings.Contains(f.must(gpu, "containerd", "config", "dump"), "default_runtime_name = '"+handler+"'")
			})
			f.awaitRollout()
		}

		// Settings that somebody else has written are never replaced.
		f.NoError(shell.WriteFile(gpu.Path(hostSettings), "requirements = 'enforce'\n", 0o644))
		f.installChart("--set=runtime.default=false")
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: .*was not written by the chart")
		f.NoDirExists(gpu.Path("/opt/nvshim/bin"))
		f.NoError(os.Remove(gpu.Path(hostSettings)))

		f.runTrainer("through-cdi")
		awaitDefault("runc")
		f.apply(pod{name: "with-class", limits: oneGPU}.String() + unmodifiedPod(pod{name: "without-limit"}))
		f.Regexp(`^\d driver$`, f.reportOf("with-class"))
		f.Empty(f.reportOf("without-limit"))
		output, err := f.helm("uninstall", "nvshim", inChart)
		f.Error(err)
		f.Contains(output, `gpu: in use by default/through-cdi, default/with-class\n`)
		f.deletePods()
		// After a refusal, Helm takes the release for one that is being removed, until a rollback.
		f.mustHelm("rollback", "nvshim", "1")

		f.NoError(gpu.Reboot())
		f.await("^true$", "get", "pod", inChart, f.podOn("gpu", "nvshim-installer"), "--output=jsonpath={.status.containerStatuses[?(@.restartCount>0)].ready}")
		f.await("^true$", "get", "pod", inChart, f.podOn("gpu", "nvshim-device-plugin"), "--output=jsonpath={.status.containerStatuses[?(@.restartCount>0)].ready}")
		f.runTrainer("after-reboot")

		f.upgradeChart("--set=runtime.default=true")
		awaitDefault("nvidia")
		f.runTrainer("by-default")
		// That pod's container would start again without its GPU.
		f.upgradeChart("--set=runtime.default=false")
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: these pods have their GPUs from the default runtime: default/by-default: drain")
		// Meanwhile new pods get their GPUs through CDI, and so do not hold the change up.
		f.kubectl("rollout", "status", inChart, "daemonset/nvshim-device-plugin", "--timeout=2m")
		f.runTrainer("meanwhile")
		f.kubectl("delete", "pod", "by-default", "--grace-period=1")
		awaitDefault("runc")
		f.runTrainer("through-cdi-again")

		// The plugin stays with CDI for as long as the installer has not changed the default.
		f.upgradeChart("--set=runtime.default=true,settings.trusted_pods={a/[}")
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: cannot use the chart's value settings")
		f.kubectl("delete", "pods", inChart, "--selector=app.kubernetes.io/name=nvshim-device-plugin")
		f.kubectl("rollout", "status", inChart, "daemonset/nvshim-device-plugin", "--timeout=2m")
		f.runTrainer("stalled")

		f.deletePods()
		f.mustHelm("uninstall", "nvshim")
		f.awaitTraceless(gpu, before)
	})
}

// operatorsHandler is what the toolkit of GPU Operator adds to containerd's config. runc stands in for NVIDIA's runtime.
const operatorsHandler = `
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.nvidia]
  runtime_type = "io.containerd.runc.v2"
  [plugins."io.containerd.cri.v1.runtime".containerd.runtimes.nvidia.options]
    BinaryName = "/usr/local/nvidia/toolkit/nvidia-container-runtime"
`

func TestFleetTakesOverFromGPUOperatorsToolkitAndStepsAside(t *testing.T) {
	onChartFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs}, func(f fleetBed, nodes map[string]*fleet.Node) {
		const toolkit, clientLabel = "/usr/local/nvidia/toolkit/", "nvidia.com/gpu.deploy.client="
		gpu := nodes["gpu"]
		f.NoError(shell.WriteFile(gpu.Path(toolkit+"nvidia-container-runtime"), "#!/bin/sh\nexec runc \"$@\"\n", 0o755))
		f.NoError(shell.WriteFile(gpu.Path(toolkit+".config/nvidia-container-runtime/config.toml"), "supported-driver-capabilities = 'compute,utility'\n", 0o644))
		f.NoError(os.WriteFile(gpu.Path(mainConfig), []byte(f.must(gpu, "cat", mainConfig)+operatorsHandler), 0o644))
		f.must(gpu, "systemctl", "restart", "containerd")
		// The operator's driver container loads the modules, and its controller sets the label.
		f.must(gpu, "nvidia-modprobe", "--unified-memory")
		f.kubectl("label", "node", "gpu", clientLabel+"true")
		f.apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: nvidia}\n" + pod{name: "exporter", namespace: "kube-system"}.String())
		f.reportOf("--namespace=kube-system", "exporter")
		// This leaves the container as NVIDIA's hook would.
		f.must(gpu, "sh", "-ec", `pid=$(pgrep -f '^sleep 1000'); mknod /proc/$pid/root/dev/nvidia0 c 195 0
			bundle=$(dirname $(grep -lx $pid /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/init.pid))
			sed -i '1s|^{|{"hooks":{"prestart":[{"path":"/usr/bin/nvidia-container-runtime-hook"}]},|' $bundle/config.json`)
		before, daemon := f.configsOf(gpu), f.containerdOf(gpu)

		f.installChart()
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: containerd has a handler named nvidia already: .*runtime.replaceToolkit=true")
		f.upgradeChart("--values="+chart+"/values-gpu-operator.yaml", "--set=installer.dryRun=true")
		f.awaitCondition("gpu", "NvshimReady", "^False DryRun: ")
		f.await(`(?s)\n\+ +runtime_path = "/opt/nvshim/bin/.*pod kube-system/exporter.*trusted_pods.*"kube-system/exporter"`, "logs", inChart, "daemonset/nvshim-installer")
		f.Equal(before, f.configsOf(gpu))
		f.Equal(daemon, f.containerdOf(gpu))
		f.kubectl("delete", "pod", "--namespace=kube-system", "exporter", "--grace-period=1")

		f.upgradeChart("--set=installer.dryRun=false")
		f.apply(pod{name: "trainer", limits: oneGPU}.String())
		f.Regexp(`^\d driver$`, f.reportOf("trainer"))
		f.Regexp(`(?m)^allowed_capabilities = \[.compute., .utility.\]`, f.must(gpu, "cat", hostSettings))
		f.deletePods()

		// The operator changes this label before it unloads the driver, and waits for the pods that select on it.
		f.kubectl("label", "node", "gpu", "--overwrite", clientLabel+"paused-for-driver-upgrade")
		f.awaitCondition("gpu", "GPUsHealthy", "^Unknown PluginNotRunning")
		f.eventually("nothing of ours has the driver loaded", func() bool {
			return f.must(gpu, "sh", "-c", "grep -ls libnvidia-ml /proc/[0-9]*/maps || true") == ""
		})
		f.kubectl("label", "node", "gpu", "--overwrite", clientLabel+"true")
		f.awaitCondition("gpu", "GPUsHealthy", "^True ")

		f.mustHelm("uninstall", "nvshim")
		f.awaitTraceless(gpu, before)
		f.kubectl("get", "runtimeclass", "nvidia")
	})
}
