//go:build integration && engines

package integration

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

var (
	podmanFolder = flag.String("podman", "", "folder that conda-forge's Podman is installed in")
	podmansCrun  = flag.String("podman-crun", "", "folder with the bin/crun that Podman uses")
)

// podmanConfigFile has to be named in a variable, because conda-forge's Podman looks under its own prefix.
const podmanConfigFile = "/etc/containers/containers.conf"

// podmanConfig suits a sandbox, which has no systemd, no network and perhaps no cgroup controllers.
const podmanConfig = `[containers]
netns = "none"
pids_limit = 0
default_ulimits = []
seccomp_profile = "%[1]s/share/containers/seccomp.json"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
conmon_path = ["%[1]s/bin/conmon"]
helper_binaries_dir = ["%[1]s/lib/podman"]
[engine.runtimes]
runc = ["/usr/local/bin/runc"]
crun = ["/usr/local/bin/crun"]
nvshim-runc = ["/usr/bin/nvshim-runc", "/usr/local/bin/nvshim-runc"]
`

// onPodmanHost runs test on a GPU host that has Podman, runc and crun.
func onPodmanHost(t *testing.T, cgroupV2 bool, test func(h *host)) {
	t.Helper()
	config := sandbox.Config{CgroupV2: cgroupV2, Shared: []string{*podmanFolder, *podmansCrun}}
	onHost(t, hostConfig{sandbox: config}, func(h *host) {
		const crun = "/usr/local/bin/crun"
		h.NoError(errors.Join(
			shell.Link("/usr/local/bin/podman", *podmanFolder+"/bin/podman"),
			shell.Link(crun, *podmansCrun+"/bin/crun"), simgpu.WrapRunc(crun),
			os.RemoveAll("/etc/containers"),
			os.Setenv("CONTAINERS_CONF", podmanConfigFile),
			os.Setenv("PODMAN_IGNORE_CGROUPSV1_WARNING", "1"),
			sandbox.Mount("tmpfs", "/var/lib/containers", "tmpfs", 0, "mode=700")))
		h.write(podmanConfigFile, fmt.Sprintf(podmanConfig, *podmanFolder))
		h.write("/etc/containers/policy.json", `{"default": [{"type": "insecureAcceptAnything"}]}`)
		h.must("tar", "-cf", imageArchive, "-C", debianRoot, ".")
		test(h)
	})
}

const imageArchive = "/tmp/debian.tar"

// podmanRun returns `podman run` on the given OCI runtime, with the flags that ask for GPUs.
func podmanRun(runtime string, flags ...string) []string {
	return slices.Concat([]string{"podman", "run", "--rm", "--runtime", runtime}, flags)
}

func TestEnginePodmanAsRoot(t *testing.T) {
	onPodmanHost(t, false, func(h *host) {
		root := h.root()
		root.must("podman", "import", imageArchive, debianImage)
		for _, runtime := range []string{"runc", "crun"} {
			h.configure(fmt.Sprintf("runtimes = [%q]", runtime))
			h.runCase("nvshim-runc gives a GPU and denies the others under "+runtime, func() {
				run := podmanRun(node.Wrapper, gpus("0"), "--cap-add=MKNOD")
				h.Equal(firstGPUWorks(simgpu.Version)+"195:3: denied (EPERM)\n", root.inContainer(run, useFirstGPU+"; check mknod 195:3"))
				h.Contains(root.refusedBy(podmanRun(node.Wrapper, gpus("9"))), `unknown GPU "9"`)
			})
		}
		h.Regexp("^warn Podman: there is no CDI file .* => run nvshim install --cdi\n$", h.diagnose())
		h.installCDI()
		h.runCase("doctor checks what can keep Podman from the CDI file", func() {
			h.Regexp("ok +Podman ", h.must("nvshim", "doctor"))
			for _, c := range []struct{ path, content, finding string }{
				{"/etc/containers/containers.conf.d/a.conf", "[engine]\ncdi_spec_dirs = ['/etc/cdi']", "cdi_spec_dirs leaves out"},
				{"/etc/containers/oci/hooks.d/a.json", `{"hook": {"path": "/usr/bin/nvidia-container-runtime-hook"}}`, "a.json can run NVIDIA's toolkit"},
				{"/run/systemd/system", "systemd is running", "lasts only until the next boot => run systemctl enable"},
			} {
				restore := h.replace(c.path, c.content)
				h.Regexp("warn Podman: .*"+c.finding, h.diagnose())
				restore()
			}
		})
		for _, runtime := range []string{"runc", "crun"} {
			h.runCase("the CDI file serves --device and --gpus under "+runtime, func() {
				run := podmanRun(runtime, "--device", "nvidia.com/gpu=0", "--cap-add=MKNOD")
				h.Equal(firstGPUWorks(simgpu.Version)+"195:3: denied (EPERM)\n", root.inContainer(run, useFirstGPU+"; check mknod 195:3"))
				h.Equal(allGPUNodes, root.inContainer(podmanRun(runtime, "--gpus", "all"), listGPUNodes))
			})
		}
		h.runCase("a number in --gpus is an index", func() {
			h.Equal("nvidia0\n", root.inContainer(podmanRun("runc", "--gpus", "2"), listGPUNodes))
		})
		h.runCase("ps and explain find the container", func() { h.inspectsPodmansContainer(root) })
	})
}

func (h *host) inspectsPodmansContainer(owner account) {
	id := strings.TrimSpace(owner.must("podman", "run", "--detach", "--runtime", "nvshim-runc", gpus("0"), debianImage, "check", "pause"))
	defer owner.must("podman", "rm", "--force", "--time=0", id)
	owner.must("podman", "restart", "--time=0", id)
	h.Regexp(simgpu.GPUs()[0].UUID+" .*"+id[:12], owner.must("nvshim", "ps"))
	explanation := owner.must("nvshim", "explain", id[:12])
	h.Contains(explanation, "the container got this when it was created")
	h.NotContains(explanation, "Warnings:")
	h.Equal(firstGPUWorks(simgpu.ModuleVersion()), owner.must("podman", "exec", id, "sh", "-c", useFirstGPU))
	if owner.credential != nil {
		h.NotContains(h.root().with(owner.env...).must("nvshim", "ps"), id[:12], "root has read a user's bundle")
	}
}

func TestEnginePodmanRootless(t *testing.T) {
	onPodmanHost(t, true, func(h *host) {
		alice := h.addAlice(*podmanFolder, *podmansCrun).with("CONTAINERS_CONF=" + podmanConfigFile)
		alice.must("podman", "import", imageArchive, debianImage)
		wrapper := podmanRun(node.Wrapper, gpus("0"))
		const alicesCDI = aliceRuntimeDir + "/cdi"
		h.followsTheHost(alice, wrapper, podmanRun("runc", "--cdi-spec-dir", alicesCDI, "--device", "nvidia.com/gpu=0"))

		h.installCDI()
		for _, runtime := range []string{"runc", "crun"} {
			h.configure(fmt.Sprintf("runtimes = [%q]", runtime))
			h.runCase("root's CDI file and nvshim-runc work under "+runtime, func() {
				h.Equal(allGPUNodes, alice.inContainer(podmanRun(runtime, "--gpus", "all"), listGPUNodes))
				for _, run := range [][]string{wrapper, podmanRun(runtime, "--device", "nvidia.com/gpu=0")} {
					h.Equal(firstGPUWorks(newVersion), alice.inContainer(run, useFirstGPU))
				}
			})
		}
		h.configure("")
		// conda-forge's crun is built without the calls that it needs for devices in a user namespace.
		h.runCase("she can keep her own id in the container", func() {
			for _, run := range [][]string{wrapper, podmanRun("runc", "--device", "nvidia.com/gpu=0")} {
				h.Equal(firstGPUWorks(newVersion), alice.inContainer(append(run, "--userns=keep-id"), useFirstGPU))
			}
		})
		h.runCase("the groups of DRM nodes stay out of her container", func() {
			h.NoError(simgpu.LoadDRM(renderGroup))
			h.Equal("renderD128\nGroups:\t \n", alice.inContainer(append(wrapper, env("NVIDIA_DRIVER_CAPABILITIES=all")),
				`cd /dev/dri; echo render*; while IFS= read -r line; do case $line in Groups*) echo "$line"; esac; done </proc/self/status`))
		})
		h.runCase("ps and explain find her container", func() { h.inspectsPodmansContainer(alice) })

		throughCDI := podmanRun("crun", "--device", "nvidia.com/gpu=0")
		h.obeysTheNodesMode(alice, wrapper, throughCDI)
		h.runCase("her ACL does not serve another user of the container", func() {
			h.Contains(alice.refusedBy(append(wrapper, "--user=1000")), "the container's user 1000 may not open /dev/nvidia")
			h.Equal(firstGPUWorks(newVersion), alice.inContainer(append(wrapper, "--userns=keep-id"), useFirstGPU))
		})
		h.makeNodes(gpuGroup, 0o660)
		h.configure(`runtimes = ["crun"]`)
		h.runCase("crun can keep her group", func() {
			for _, run := range [][]string{wrapper, throughCDI} {
				h.Equal(firstGPUWorks(newVersion), alice.inContainer(append(run, "--group-add=keep-groups"), useFirstGPU))
			}
		})
		h.runCase("runc cannot keep her group", func() {
			h.configure("")
			for _, run := range [][]string{wrapper, podmanRun("runc", "--device", "nvidia.com/gpu=0")} {
				h.Contains(alice.refusedBy(append(run, "--group-add=keep-groups")), "runc cannot keep groups")
			}
		})

		// Podman leaves a process behind that keeps the user's namespaces alive.
		pause, err := strconv.Atoi(h.read(aliceRuntimeDir + "/libpod/tmp/pause.pid"))
		h.NoError(err)
		h.NoError(syscall.Kill(pause, syscall.SIGKILL))
	})
}
