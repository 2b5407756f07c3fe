//go:build integration && kubernetes && driver

package integration

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// These tests run NVIDIA's own libraries and tools. The kernel module and the GPUs under
// them are simulated.

var (
	driverFolders = flag.String("drivers", "", "folders with Debian's NVIDIA driver packages unpacked, separated by spaces")
	compatFolders = flag.String("cuda-compat", "", "folders with forward-compatibility libraries, separated by spaces")
)

// forEachDriver runs a subtest with the configuration of a host that has each driver.
func forEachDriver(t *testing.T, test func(t *testing.T, config hostConfig)) {
	t.Helper()
	t.Parallel()
	folders := strings.Fields(*driverFolders)
	require.GreaterOrEqual(t, len(folders), 2, "use make test-driver")
	for _, folder := range folders {
		config := hostConfig{nvidia: simgpu.Packages(folder), sandbox: sandbox.Config{Shared: strings.Fields(*driverFolders + " " + *compatFolders)}}
		t.Run(filepath.Base(folder), func(t *testing.T) { test(t, config) })
	}
}

func onEachDriver(t *testing.T, test func(h *host)) {
	t.Helper()
	forEachDriver(t, func(t *testing.T, config hostConfig) { onHost(t, config, test) })
}

func TestScenariosOnNVIDIAsDriver(t *testing.T) {
	forEachDriver(t, func(t *testing.T, config hostConfig) {
		t.Parallel()
		for _, s := range scenarios() {
			t.Run(s.claim, func(t *testing.T) { onHost(t, config, s.run) })
		}
	})
}

func TestTheMainJobRunsOnNVIDIAsDriver(t *testing.T) {
	onEachDriver(t, func(h *host) {
		table := h.must("ctr", "run", "--rm", "--runtime", node.Runtime, "--env", "NVIDIA_VISIBLE_DEVICES=0", debianImage, "demo", "nvidia-smi")
		h.Log("\n" + table)
		h.Regexp(`NVIDIA-SMI `+simgpu.ModuleVersion()+` +Driver Version: `+simgpu.ModuleVersion()+` +CUDA Version: 12\.\d`, table)
		h.Regexp(`\| +0 +Simulated GPU +On +\| +00000000:1A:00.0 .*\n.* 1024MiB / +16384MiB`, table)
		h.Equal(1, strings.Count(table, "Simulated GPU"))
		h.NotContains(table, "ERR!")
		// The stand-in has no thermometer, and must not pretend to.
		h.Equal("[N/A]\n", h.sh("nvidia-smi --query-gpu=temperature.gpu --format=csv,noheader", gpus("0")))
		h.Contains(simgpu.Unsupported(), "control 0x")
	})
}

func TestEveryLibraryLoadsByNameOnNVIDIAsDriver(t *testing.T) {
	onEachDriver(t, func(h *host) {
		running := h.start(task{id: "c", spec: withGPUs("0")})
		injected := strings.Fields(h.exec(running, "ls /usr/lib/nvidia-host/lib"))
		for _, folder := range []string{simgpu.LibraryDir(), simgpu.LibraryDir() + "/nvidia/current"} {
			packaged, _ := filepath.Glob(folder + "/lib*.so." + simgpu.ModuleVersion())
			for _, library := range packaged {
				h.Contains(injected, filepath.Base(library))
			}
		}
		loaded := 0
		for line := range strings.Lines(h.exec(running, "/usr/sbin/ldconfig -p")) {
			if !strings.Contains(line, "=> /usr/lib/nvidia-host/") {
				continue
			}
			// These need X11, libdrm or another of the distribution's libraries, which the image lacks.
			name := strings.Fields(line)[0]
			if output := h.exec(running, "check load "+name+"; true"); !regexp.MustCompile(`^lib(X11|Xext|EGL|drm|gbm|wayland-\w+)\.so\.\d: cannot open`).MatchString(output) {
				h.Contains(output, name+" => /usr/lib/nvidia-host/lib/")
				loaded++
			}
		}
		h.Greater(loaded, 15)
		h.Contains(h.exec(running, "cat /etc/vulkan/icd.d/nvidia_icd.json /etc/OpenCL/vendors/nvidia.icd"), `"library_path":"libGLX_nvidia.so.0"`)
	})
}

func TestContainersStartThroughAnUpgradeOnNVIDIAsDriver(t *testing.T) {
	forEachDriver(t, func(t *testing.T, config hostConfig) {
		onHost(t, config, func(h *host) {
			other := simgpu.Packages(slices.DeleteFunc(strings.Fields(*driverFolders), func(folder string) bool { return folder == string(config.nvidia) })[0])
			next, err := other.Version()
			h.NoError(err)
			loaded := "NVIDIA-SMI " + simgpu.ModuleVersion()
			running := h.start(task{id: "running", spec: withGPUs("0")})

			h.NoError(other.Install())
			h.Contains(h.smi("0"), loaded, "both versions on disk")
			h.NoError(config.nvidia.Remove())
			output, _ := shell.Run("nvidia-smi")
			h.Contains(output, "Driver/library version mismatch", "the host's own nvidia-smi no longer works")
			h.Contains(h.smi("0"), loaded, "only the new version on disk")
			h.Contains(h.exec(running, "nvidia-smi"), loaded)
			h.Regexp("warn libraries: .* has libraries of "+next+" => reboot", h.diagnose())
			kubelet, p := h.startWatchingPlugin()
			kubelet.awaitHealth(gpuResource, "HHHH")
			p.stop()
			h.removeContainers()

			h.NoError(simgpu.LoadModule(next))
			h.Contains(h.smi("0"), "NVIDIA-SMI "+next)
			h.Equal(next+"\n", h.must("ls", views+"/v1"))
		})
	})
}

func TestCompatLibrariesAreChosenByTheirNoteOnNVIDIAsDriver(t *testing.T) {
	onEachDriver(t, func(h *host) {
		branch, _, _ := strings.Cut(simgpu.ModuleVersion(), ".")
		// NVIDIA supports 550 under CUDA 12.9, whose libcuda is 575, but not under 13.2.
		for i, c := range []struct{ branches, cuda string }{{"535 550", "12.9"}, {"535", "13.2"}} {
			root := h.copyOfDebian()
			h.must("mkdir", "-p", root+"/usr/local/cuda")
			h.must("cp", "-a", strings.Fields(*compatFolders)[i], root+"/usr/local/cuda/compat")
			h.NoError(image.Ldconfig(root))
			output := h.run(gpus("0"), "--rootfs", root, "c", "/bin/sh", "-c", "/usr/bin/check load libcuda.so.1; /usr/bin/nvidia-smi")
			if strings.Contains(c.branches, branch) {
				h.Contains(output, "libcuda.so.1 => /usr/local/cuda/compat/")
				h.Contains(output, "CUDA Version: "+c.cuda)
			} else {
				h.Contains(output, "libcuda.so.1 => /usr/lib/nvidia-host/lib/")
				h.eventuallyLogged("runs only on the drivers [535 570 580 590 595]")
			}
		}
	})
}

func TestTheHardwareCheckIsRehearsedOnNVIDIAsDriver(t *testing.T) {
	forEachDriver(t, func(t *testing.T, config hostConfig) {
		onCloudVM(t, config, func(h *host) {
			h.mountCloudDriver(cloudPrefix, func() {
				h.must("sh", "-ec", `cd $0; mkdir lib64 bin share
					rm $1/lib*nvidia*.so.? $1/libcuda.so.1 $1/libnvcuvid.so.1 /usr/bin/nvidia-smi /usr/bin/nvidia-debugdump
					mv $1/nvidia/current/* $1/libnvidia-* lib64; mv /usr/lib/nvidia/current/nvidia-smi bin; mv /usr/share/vulkan share
					ldconfig`, cloudPrefix, simgpu.LibraryDir())
			})
			h.NoError(os.Mkdir("/sys/module/nvidia_modeset", 0o755))
			h.must(gputestFolder+"/gputest", "-pack")
			o := h.gputest()
			h.rehearsed(o)
			h.judgedLimits(o, capture.Skip, "has no memory limits: upgrade to driver 615")
			h.Contains(o.ProbeCalls, capture.Call{Symbol: "nvmlDeviceGetRemappedRows", Code: simgpu.NotSupported})
			h.replayCapture(o.Capture)
		})
	})
}

func TestAPodRunsOnNVIDIAsDriver(t *testing.T) {
	forEachDriver(t, func(t *testing.T, config hostConfig) {
		onCluster(t, config, func(k kube) {
			k.NoError(simgpu.Partition(7, slice4g, slice2g))
			k.apply(k.must("helm", "template", "nvshim", "../contrib/helm/nvshim-device-plugin", "--namespace=kube-system",
				"--set=runtimeClass.create=false,config.flags.migStrategy=mixed,args={--probe-interval=1h}"))
			k.awaitAllocatable("gpu", 7)
			k.create(pod{name: "whole", limits: oneGPU, container: setsAll}, pod{name: "slice", limits: "nvidia.com/mig-2g.4gb: 1"}, pod{name: "no-limit"})
			k.Regexp(`^\d driver$`, k.reportOf("whole"))
			k.Len(uuidsIn(k.kubectl("exec", "whole", "--", "nvidia-smi", "-L")), 1)
			k.Equal("5 driver", k.reportOf("slice"))
			k.Equal(append(uuidsAt(7), slice2g.UUID), uuidsIn(k.kubectl("exec", "slice", "--", "nvidia-smi", "-L")))
			k.Empty(k.reportOf("no-limit"))
			k.deletePods()

			// The plugin's pod has no privileges, and still has to let go of a GPU.
			k.NoError(simgpu.RaiseXid(0, 95))
			k.NoError(simgpu.RaiseXid(1, 95))
			k.awaitAllocatable("gpu", 5)
			k.awaitUnheld(0)
			k.must("nvidia-smi", "-r", "-i", "0")
			k.awaitAllocatable("gpu", 6)
			k.Contains(k.kubectl("exec", "--namespace=kube-system", "daemonset/nvshim-device-plugin", "--", "nvshim", "health", "clear", "1"), "is no longer kept out")
			k.awaitAllocatable("gpu", 7)
			k.NotContains(k.kubectl("logs", "--namespace=kube-system", "daemonset/nvshim-device-plugin"), "cannot")
		})
	})
}
