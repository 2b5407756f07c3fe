//go:build integration && kubernetes

package integration

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"nvshim/integration/internal/fleet"
	"nvshim/integration/internal/shell"
)

const switchJournal = "/var/lib/containerd-shim-nvidia/switch.json"

// hostSidesOf returns the processes that systemd runs for the installer, from either folder.
func hostSidesOf(n *fleet.Node) []int {
	return slices.Concat(n.Pids("/opt/nvshim/.staged-"), n.Pids(hostNvshim+" node serve"))
}

// killInstallerWhen kills both the installer's pod and its side on the host, as soon as reached holds.
func (f fleetBed) killInstallerWhen(n *fleet.Node, step string, reached func() bool) {
	f.Helper()
	for deadline := time.Now().Add(3 * patience); !reached(); time.Sleep(100 * time.Microsecond) {
		f.True(time.Now().Before(deadline), "waited in vain for the step %q", step)
	}
	hostSides := hostSidesOf(n)
	victims := slices.Concat(hostSides, n.Pids("nvshim node run"))
	f.NotEmpty(victims, step)
	for _, pid := range victims {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
	f.Logf("killed the installer at %q, with %d processes on the host", step, len(hostSides))
}

// addToContainerdsStart gives containerd's unit a shell command that runs before each start.
func (f fleetBed) addToContainerdsStart(n *fleet.Node, command string) {
	f.Helper()
	f.NoError(shell.WriteFile(n.Path("/run/systemd/system/containerd.service.d/test.conf"), "[Service]\nExecStartPre=/bin/sh -c '"+command+"'\n", 0o644))
	f.must(n, "systemctl", "daemon-reload")
}

func TestFleetInstallerResumesWhenKilledAtEachStep(t *testing.T) {
	onChartFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs}, func(f fleetBed, nodes map[string]*fleet.Node) {
		gpu := nodes["gpu"]
		before := f.configsOf(gpu)
		exists := func(pattern string) func() bool {
			return func() bool { found, _ := filepath.Glob(gpu.Path(pattern)); return len(found) > 0 }
		}
		not := func(holds func() bool) func() bool { return func() bool { return !holds() } }
		hasHandler := func() bool {
			config, _ := os.ReadFile(gpu.Path(mainConfig))
			dropIn, _ := os.ReadFile(gpu.Path("/etc/containerd/conf.d/99-nvshim.toml"))
			return strings.Contains(string(config)+string(dropIn), "nvidia")
		}
		// containerd stays down for a moment at each restart, so that the installer can be killed in it.
		f.addToContainerdsStart(gpu, "touch /run/starting; sleep 0.5; rm /run/starting")
		f.kubectl("label", "node", "gpu", "nvshim/enabled=false")
		f.installChart("--wait")
		f.Equal(before, f.configsOf(gpu))

		type step struct {
			name    string
			reached func() bool
		}
		for _, c := range []struct{ install, remove step }{
			{step{"copying", exists("/opt/nvshim/.staged-*/*")}, step{"plugin stopped", func() bool { return len(gpu.Pids("nvshim device-plugin --config-file")) == 0 }}},
			{step{"programs in place", exists(hostNvshim)}, step{"journal written", exists(switchJournal)}},
			{step{"settings written", exists(hostSettings)}, step{"config restored", not(hasHandler)}},
			{step{"journal written", exists(switchJournal)}, step{"containerd down", exists("/run/starting")}},
			{step{"config edited", hasHandler}, step{"settings deleted", not(exists(hostSettings))}},
			{step{"containerd down", exists("/run/starting")}, step{"programs deleted", not(exists(hostNvshim))}},
			{step{"plugin's config written", exists("/var/lib/containerd-shim-nvidia/plugin-config/*")}, step{"request sent", exists("/run/nvshim-installer/*.json")}},
		} {
			setEnabled := func(value string) {
				go func() { _, _ = shell.Run("kubectl", "label", "--overwrite", "node", "gpu", "nvshim/enabled="+value) }()
			}
			setEnabled("true")
			f.killInstallerWhen(gpu, "install: "+c.install.name, c.install.reached)
			f.awaitCondition("gpu", "NvshimReady", "^True Installed: ")
			f.apply(unmodifiedPod(pod{name: "trainer", limits: oneGPU}))
			f.Regexp(`^\d driver$`, f.reportOf("trainer"), c.install.name)
			f.NoFileExists(gpu.Path(switchJournal))
			f.kubectl("delete", "pod", "trainer")

			setEnabled("false")
			f.killInstallerWhen(gpu, "remove: "+c.remove.name, c.remove.reached)
			f.awaitCondition("gpu", "NvshimReady", "^$")
			f.awaitTraceless(gpu, before)
			f.awaitRollout()
		}
	})
}

func TestFleetPutsBackAConfigThatContainerdRejects(t *testing.T) {
	onChartFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs}, func(f fleetBed, nodes map[string]*fleet.Node) {
		gpu := nodes["gpu"]
		before, config := f.configsOf(gpu), f.must(gpu, "cat", mainConfig)
		retry := func() { f.kubectl("delete", "pods", inChart, "--selector=app.kubernetes.io/name=nvshim-installer") }
		f.apply(unmodifiedPod(pod{name: "bystander"}))
		f.reportOf("bystander")
		daemon, bystander := f.containerdOf(gpu), gpu.Pids("sleep 1000")

		// containerd would not even read what somebody has left in its config, so it must not be restarted.
		f.NoError(os.WriteFile(gpu.Path(mainConfig), []byte(config+"[plugins\n"), 0o644))
		f.installChart("--set=installer.restartTimeout=20s")
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: .*not valid TOML")
		f.NoError(os.WriteFile(gpu.Path(mainConfig), []byte(config), 0o644))
		f.Equal(daemon, f.containerdOf(gpu))

		// The installer has containerd check each config, so no real one is known that fails only at the
		// start. The unit stands in for a containerd that finds fault with ours.
		f.addToContainerdsStart(gpu, "! grep -rq nvidia /etc/containerd")
		retry()
		f.awaitCondition("gpu", "NvshimReady", "^False Failed: containerd did not come back healthy .* has its old config again")
		f.await("Warning +NvshimFailed .*old config again", "describe", "node", "gpu")
		f.Equal(config, f.must(gpu, "cat", mainConfig))
		f.await("^alive\n$", "exec", "bystander", "--", "sh", "-c", "echo alive")
		f.NotContains(f.kubectl("get", "node", "gpu", "--show-labels"), "nvshim/ready")
		f.await("^false$", "get", "pod", inChart, f.podOn("gpu", "nvshim-installer"), "--output=jsonpath={.status.containerStatuses[0].ready}")

		// Neither the installer's retries nor a restart of its container take containerd down again.
		daemon = f.containerdOf(gpu)
		f.killInstallerWhen(gpu, "idle", func() bool { return true })
		f.await("^1true$", "get", "pod", inChart, f.podOn("gpu", "nvshim-installer"), "--output=jsonpath={.status.containerStatuses[0].restartCount}{.status.containerStatuses[0].started}")
		time.Sleep(7 * time.Second)
		f.Equal(daemon, f.containerdOf(gpu))

		// The config comes back even if the pod dies while containerd is down, and so cannot start again.
		f.addToContainerdsStart(gpu, "! grep -rq nvidia /etc/containerd || ! pkill -KILL -f \"^nvshim node run\"")
		retry()
		f.eventually("containerd has restarted", func() bool { now := f.containerdOf(gpu); return now != "0" && now != daemon })
		f.await("^alive\n$", "exec", "bystander", "--", "sh", "-c", "echo alive")
		f.Equal(config, f.must(gpu, "cat", mainConfig))

		f.addToContainerdsStart(gpu, "true")
		retry()
		f.awaitOffer("gpu", 4)
		f.mustHelm("uninstall", "nvshim")
		f.awaitTraceless(gpu, before)
		f.Equal(bystander, gpu.Pids("sleep 1000"))
	})
}
