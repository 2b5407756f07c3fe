//go:build integration && kubernetes

package integration

import (
	"errors"
	"os"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/fleet"
	"nvshim/integration/internal/image"
	"nvshim/integration/internal/shell"
)

// runTrainer checks that a new pod gets a GPU and the driver.
func (f fleetBed) runTrainer(name string) {
	f.Helper()
	f.apply(unmodifiedPod(pod{name: name, limits: oneGPU}))
	f.Regexp(`^\d driver$`, f.reportOf(name))
}

func TestFleetOutlastsABrokenReleaseAndAnOverwrittenConfig(t *testing.T) {
	onChartFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs}, func(f fleetBed, nodes map[string]*fleet.Node) {
		gpu, root := nodes["gpu"], f.TempDir()
		config := f.must(gpu, "cat", mainConfig)
		f.NoError(errors.Join(os.Chmod(root, 0o755), image.ForDriverClient(root, programs.Product+"/nvshim"),
			shell.WriteFile(root+"/usr/bin/containerd-shim-nvidia-v2", "#!/bin/sh\n[ \"$1\" = -version ]\n", 0o755)))
		f.importImages(f.packImage("localhost/nvshim:broken", root, ocispec.ImageConfig{}))

		f.installChart("--set=image.tag=broken")
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: .*failed to start shim.*has its old config again")
		f.upgradeChart("--set=image.tag=local")
		f.awaitOffer("gpu", 4)
		f.upgradeChart("--set=image.tag=broken")
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: no pod starts under the image's shim .* keeps its old programs")
		f.await("^false$", "get", "pod", inChart, f.podOn("gpu", "nvshim-installer"), "--output=jsonpath={.status.containerStatuses[0].ready}")
		f.kubectl("rollout", "status", inChart, "daemonset/nvshim-device-plugin", "--timeout=2m")
		f.runTrainer("during-upgrade")
		f.mustHelm("rollback", "nvshim", "2")
		f.awaitRollout()
		f.NotContains(f.must(gpu, "sh", "-c", "cat /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json"), "nvshim-trial")

		// Config management writes its own file, and restarts containerd only later.
		daemon := f.containerdOf(gpu)
		f.NoError(os.WriteFile(gpu.Path(mainConfig), []byte(config), 0o644))
		f.eventually("the config has the handler again", func() bool { return strings.Contains(f.must(gpu, "cat", mainConfig), "nvidia") })
		f.Equal(daemon, f.containerdOf(gpu))
		f.must(gpu, "systemctl", "restart", "containerd")
		f.runTrainer("after-restart")

		// The plugin gets the capability that this setting calls for. Without it, the plugin starts
		// again until the node allows it the driver.
		f.upgradeChart("--set=settings.accept_env_when_unprivileged=false")
		f.awaitRollout()
		f.kubectl("patch", "daemonset", inChart, "nvshim-device-plugin", "--type=json", "--field-manager=helm",
			`--patch=[{"op": "remove", "path": "/spec/template/spec/containers/0/securityContext/capabilities/add"}]`)
		f.awaitCondition("gpu", "GPUsHealthy", "^False GPUsNotOffered: the runtime gave this pod no driver")
		f.must(gpu, "sed", "-i", "/accept_env/d", hostSettings)
		f.awaitCondition("gpu", "GPUsHealthy", "^True ")
	})
}

func TestFleetKeepsTheRuntimeForAWaitingPodAndAfterAnAbandonedRemoval(t *testing.T) {
	onChartFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs}, func(f fleetBed, _ map[string]*fleet.Node) {
		uninstallFails := func(args ...string) string {
			output, err := f.helm(append([]string{"uninstall", "nvshim", inChart}, args...)...)
			f.Error(err)
			return output
		}
		f.installChart("--wait")
		f.apply(unmodifiedPod(pod{name: "waiting", limits: oneGPU, spec: "initContainers: [" + containerSpec("first", "", "", "") + "],"}))
		f.reportOf("waiting", "--container=first")
		f.Contains(uninstallFails(), "gpu: in use by default/waiting")
		f.deletePods()
		f.mustHelm("rollback", "nvshim", "1")

		// The job's image arrives only after a rollback.
		f.upgradeChart("--set=image.tag=next,image.pullPolicy=Never")
		uninstallFails("--timeout=3s")
		f.mustHelm("rollback", "nvshim", "1")
		f.awaitRollout()
		f.importImages(programs.Product + "/next/nvshim.tar")
		f.await("called off this removal", "logs", inChart, "job/nvshim-removal")
		f.runTrainer("after-late-job")
		f.deletePods()

		// Helm gives up, as it does on Ctrl-C, while the job goes on.
		uninstallFails("--timeout=100ms")
		f.awaitCondition("gpu", "NvshimReady", "^$")
		f.mustHelm("rollback", "nvshim", "1")
		f.runTrainer("after-rollback")
		f.deletePods()

		f.upgradeChart("--set=installer.hostFolder=/srv/nvshim")
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: .*another installation")
		f.Contains(uninstallFails(), "give installer.hostFolder its earlier value")
	})
}
