//go:build integration

package integration

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	views      = "/var/lib/containerd-shim-nvidia"
	newVersion = "550.999.02"
)

func (h *host) smi(devices string) string {
	h.Helper()
	return h.run(gpus(devices), debianImage, "smi", "nvidia-smi")
}

func TestListShowsTheGPUsAndTheDriver(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.Equal(`Driver:  550.990.07 (CUDA 12.4)
Files:   4, mounted together from /var/lib/containerd-shim-nvidia/v1/550.990.07/1

INDEX  UUID                                      MODEL          MEMORY     BUS ID        NUMA  NODE
0      GPU-00000000-5151-4000-8000-0000000000a0  Simulated GPU  16384 MiB  0000:1a:00.0  0     /dev/nvidia2
1      GPU-11111111-5151-4000-8000-0000000000b1  Simulated GPU  16384 MiB  0000:3b:00.0  0     /dev/nvidia3
2      GPU-22222222-5151-4000-8000-0000000000c2  Simulated GPU  16384 MiB  0000:86:00.0  0     /dev/nvidia0
3      GPU-33333333-5151-4000-8000-0000000000d3  Simulated GPU  16384 MiB  0000:af:00.0  0     /dev/nvidia1

LINKS  0     1     2     3
0      -     PIX   NV2   NODE
1      PIX   -     NODE  NV2
2      NV2   NODE  -     PIX
3      NODE  NV2   PIX   -
`, h.must("nvshim", "list"))
		h.must("nvshim", "list")
		h.Equal(1, simgpu.Inits())

		h.NoError(simgpu.FailingCall("nvmlDeviceGetMemoryInfo").Set(simgpu.NotSupported))
		h.Regexp(`Simulated GPU +unknown +0000:1a:00.0`, h.must("nvshim", "probe"))
		h.Equal(2, simgpu.Inits())
	})
}

func TestTheTestBedHidesADriverThatTheMachineHas(t *testing.T) {
	inSandbox(t, sandbox.Config{}, func() {
		const realVersion = "535.183.01"
		require.NoError(t, errors.Join(
			programs.Install(),
			simgpu.InstallDriver(realVersion, simgpu.LibraryDir()),
			shell.WriteFile("/usr/bin/nvidia-debugdump", "real", 0o755),
			simgpu.HideDriver(),
			simgpu.Boot()))
		listing, err := shell.Run("nvshim", "list")
		require.NoError(t, err)
		require.Contains(t, listing, "Files:   4,")
		require.NoFileExists(t, simgpu.LibraryDir()+"/libnvidia-ml.so."+realVersion)
	})
}

func TestADriverWithoutCUDAIsPointedOut(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(os.Remove(simgpu.LibraryDir() + "/libcuda.so." + simgpu.Version))
		h.Contains(h.must("nvshim", "list"), "Warning: libcuda.so.550.990.07 was not found")
		h.smi("0")
		h.eventuallyLogged("CUDA will not work in the container")
	})
}

func TestASecondStartRunsNoProbeAndNoLdconfig(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.smi("0")
		h.Equal(1, simgpu.Inits())

		// Use mounts, because replacing the files would change their folders' times and cause a
		// probe.
		h.write("/tmp/tripwire", "#!/bin/sh\necho $0 >>/tmp/tripped\nexit 1\n")
		for _, program := range []string{node.Nvshim, "/sbin/ldconfig", "/usr/bin/nvidia-modprobe"} {
			h.NoError(sandbox.Mount("/tmp/tripwire", program, "", unix.MS_BIND, ""))
		}
		h.Contains(h.smi("1"), simgpu.GPUs()[1].UUID)
		h.NoFileExists("/tmp/tripped")
		h.Equal(1, simgpu.Inits())
	})
}

func TestTheInventoryNoticesWhatChanged(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.smi("0")
		for _, change := range []struct {
			name string
			make func()
		}{
			{"module reloaded", func() {
				h.NoError(simgpu.LoadModule(simgpu.Version))
				h.NoError(simgpu.LoadUVM(simgpu.UVMMajor))
			}},
			{"GPU unbound", func() { h.NoError(os.RemoveAll("/proc/driver/nvidia/gpus/0000:af:00.0")) }},
			{"MIG instance made", func() { h.write("/proc/driver/nvidia/capabilities/gpu1/mig/gi1/access", "") }},
			{"library added", func() {
				h.compileLibrary(simgpu.LibraryDir()+"/libnvcuvid.so."+simgpu.Version, "libnvcuvid.so.1")
			}},
			{"settings changed", func() { h.configure(`search_paths = ["/opt/driver"]`) }},
			{"view removed", func() { h.NoError(os.RemoveAll(views)) }},
			{"inventory damaged", func() { h.write("/run/containerd-shim-nvidia/inventory.json", `{"format":`) }},
		} {
			before := simgpu.Inits()
			change.make()
			h.smi("0")
			h.smi("0")
			h.Equal(before+1, simgpu.Inits(), change.name)
		}
		h.Contains(h.run(gpus("0"), debianImage, "c", "check", "load", "libnvcuvid.so.1"), "/usr/lib/nvidia-host/lib/")
	})
}

func TestABurstOfStartsSharesOneProbe(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.InitDelay.Set(600_000))
		errs := make([]error, 10)
		var starts sync.WaitGroup
		for i := range errs {
			starts.Go(func() { _, errs[i] = ctrRun(gpus("0"), debianImage, fmt.Sprint("gpu", i), "nvidia-smi") })
		}
		h.awaitProbeWaiters(len(errs))
		h.Equal("not held up\n", h.run(debianImage, "plain", "sh", "-c", "echo not held up"))

		h.NoError(simgpu.InitDelay.Clear())
		starts.Wait()
		h.Equal(make([]error, len(errs)), errs)
		h.Equal(1, simgpu.Inits())
	})
}

func TestContainersStartThroughADriverUpgrade(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const old = "Simulated nvidia-smi 550.990.07, driver 550.990.07\n"
		running := h.start(task{id: "running", spec: withGPUs("0")})

		h.NoError(simgpu.InstallDriver(newVersion, simgpu.LibraryDir()))
		h.Contains(h.smi("0"), old, "both versions on disk")
		h.NoError(simgpu.RemoveDriver(simgpu.Version, simgpu.LibraryDir()))
		h.Contains(h.smi("0"), old, "only the new version on disk")
		h.Contains(h.exec(running, "nvidia-smi"), old)
		h.removeContainers()

		h.NoError(simgpu.LoadModule(newVersion))
		h.Contains(h.smi("0"), "Simulated nvidia-smi 550.999.02, driver 550.999.02\n")
		h.Equal(newVersion+"\n", h.must("ls", views+"/v1"))
	})
}

func TestFilesAreMountedOneByOneWhereNoViewCanBeBuilt(t *testing.T) {
	for _, c := range []struct {
		reason string
		flags  uintptr
	}{{"different mounts", 0}, {"noexec", unix.MS_NOEXEC}} {
		t.Run(c.reason, func(t *testing.T) {
			onGPUHost(t, func(h *host) {
				h.NoError(sandbox.Mount("tmpfs", views, "tmpfs", c.flags, ""))
				h.Regexp("mounted one by one because .*"+c.reason, h.must("nvshim", "list"))

				root := h.copyOfDebian()
				output := h.run(gpus("0"), "--rootfs", root, "c", "/bin/sh", "-c", loadDriver+"; /usr/bin/nvidia-smi; (: >/usr/lib/nvidia-host/new) 2>&1; true")
				h.Contains(output, driverLoaded)
				h.Contains(output, simgpu.GPUs()[0].UUID)
				h.Contains(output, "Read-only file system")
				h.Empty(h.must("find", root, views, "-type", "f", "(", "-empty", "-o", "-name", "libcuda*", ")"), "placeholders or copies")

				h.Equal(driverLoaded, h.exec(h.start(h.inUserNamespace(task{id: "userns", spec: withGPUs("0")})), loadDriver))
			})
		})
	}
}

func TestADriverInAnUnusualFolderIsFound(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.RemoveDriver(simgpu.Version, simgpu.LibraryDir()))
		h.NoError(simgpu.InstallDriver(simgpu.Version, "/opt/driver/lib"))
		h.Contains(h.refused(gpus("0"), debianImage, "c", "true"), "say where they are in the driver_root or search_paths setting")

		h.configure(`search_paths = ["/opt/driver/lib"]`)
		h.Contains(h.smi("0"), simgpu.GPUs()[0].UUID)

		h.configure("")
		h.NoError(os.RemoveAll(views))
		h.addToLinkerCache("/opt/driver/lib")
		h.Contains(h.smi("0"), simgpu.GPUs()[0].UUID, "through the host's linker cache")
	})
}

func TestALostGPUCostsOnlyItself(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.LostGPU.Set(1))
		// The driver has nothing to say about a GPU that it cannot wake.
		h.write("/proc/driver/nvidia/gpus/0000:3b:00.0/information", "")
		h.Contains(h.smi("2"), simgpu.GPUs()[2].UUID)
		h.Equal(3, strings.Count(h.smi("all"), "UUID"))
		h.Contains(h.refused(gpus("1"), debianImage, "c", "true"), "GPU 1 is not usable (GPU is lost): request another GPU")
		h.Regexp(`1 +unusable: GPU is lost`, h.must("nvshim", "list"))

		h.NoError(errors.Join(simgpu.LostGPU.Clear(), simgpu.LoadModule(simgpu.Version)))
		h.Contains(h.smi("1"), simgpu.GPUs()[1].UUID)
	})
}

func TestTheProbesWarningsReachTheLogAndDoctor(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(errors.Join(simgpu.LoadUVM(simgpu.UVMMajor), os.MkdirAll("/dev/nvidia-uvm-tools/in-the-way", 0o755)))
		h.write("/usr/bin/nvidia-modprobe", "#!/bin/sh\necho no such module\n")
		const modeset, nodes = "cannot load nvidia-modeset, which Vulkan and displays need (no such module)", "cannot create the GPUs' device nodes"
		h.sh("true", gpus("0"))
		h.eventuallyLogged(modeset)
		h.eventuallyLogged(nodes)
		const fixes = "load it on the host; also remove what is in their place"
		h.Regexp("warn probe: "+regexp.QuoteMeta(modeset)+"; also "+nodes+".* => "+fixes, h.diagnose())

		h.NoError(simgpu.Crash.Set(1))
		h.Regexp(regexp.QuoteMeta(modeset)+`.* ended without a result, saying "SIGSEGV`, h.nvshimFails(1, "probe"))
	})
}

func TestUVMNodesAreForEveryoneWhateverTheModulesMode(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.LoadModule(simgpu.Version, "DeviceFileMode: 432", "DeviceFileGID: 44"))
		const modes, expected = "cd /dev; stat -c '%n %a %g' nvidiactl nvidia-uvm*", "nvidiactl 660 44\nnvidia-uvm 666 0\nnvidia-uvm-tools 666 0\n"
		h.Equal(expected, h.sh(modes, gpus("0")))
		h.Equal(expected, h.must("sh", "-c", modes))
	})
}

func TestNvshimIsFoundOnPathWhenNotBesideTheShim(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(shell.Copy("/tmp/nvshim", node.Nvshim))
		h.NoError(os.Remove(node.Nvshim))
		h.Contains(h.refused(gpus("0"), debianImage, "c", "true"), "nvshim was not found: install it beside the shim or on containerd's PATH")
		h.NoError(shell.Copy("/usr/bin/nvshim", "/tmp/nvshim"))
		h.Contains(h.smi("0"), simgpu.GPUs()[0].UUID)
	})
}
