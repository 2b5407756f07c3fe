//go:build integration

package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

const (
	cgroupRoot  = "/sys/fs/cgroup"
	cannotLimit = "cannot limit the GPU memory"
)

// onLimitingHost runs test on a GPU host with cgroup v2, the given controller and our CDI file.
func onLimitingHost(t *testing.T, controller string, test func(h *host)) {
	t.Helper()
	onHost(t, hostConfig{sandbox: sandbox.Config{CgroupV2: true}}, func(h *host) {
		h.NoError(simgpu.SetControllers(controller))
		h.generateCDI(cdiFile)
		test(h)
	})
}

func onEachController(t *testing.T, test func(h *host, controller string)) {
	t.Helper()
	for _, controller := range []string{simgpu.DMem, simgpu.Misc} {
		t.Run(controller, func(t *testing.T) { onLimitingHost(t, controller, func(h *host) { test(h, controller) }) })
	}
}

func limitOf(mebibytes int) string {
	return env(fmt.Sprint("NVIDIA_GPU_MEMORY_LIMIT=", mebibytes))
}

func withLimit(mebibytes int) oci.SpecOpts {
	return oci.WithEnv([]string{fmt.Sprint("NVIDIA_GPU_MEMORY_LIMIT=", mebibytes)})
}

// around returns a script that tries to allocate one MiB more than the given amount and then that
// amount, and what it prints if that amount is all that is left.
func around(mebibytes int) (script, output string) {
	return fmt.Sprintf("nvidia-smi allocate %d; nvidia-smi allocate %d; true", mebibytes+1, mebibytes),
		fmt.Sprintf("%d MiB: out of memory\n%d MiB: allocated\n", mebibytes+1, mebibytes)
}

// hasLeft checks how much a running container can still allocate on its first GPU.
func (h *host) hasLeft(running containerd.Task, mebibytes int) {
	h.Helper()
	script, expected := around(mebibytes)
	h.Equal(expected, h.exec(running, script))
}

// isLimitedTo checks how much a new container with these flags of ctr can allocate.
func (h *host) isLimitedTo(mebibytes int, flags ...string) {
	h.Helper()
	script, expected := around(mebibytes)
	h.Equal(expected, h.sh(script, flags...))
}

func (h *host) limitsOf(index int, cgroup string) simgpu.Limits {
	h.Helper()
	limits, err := simgpu.LimitsOf(index, cgroupRoot+cgroup)
	h.NoError(err)
	return limits
}

// limitHook returns a hook that runs nvshim with these arguments.
func limitHook(args ...string) specs.Hook {
	const nvshim = "/usr/local/bin/nvshim"
	return specs.Hook{Path: nvshim, Args: append([]string{nvshim, "nvidia-limit-memory", "--nvml=" + simgpu.LibraryDir() + "/libnvidia-ml.so.1"}, args...)}
}

func TestAMemoryLimitHoldsUnderTheShimAndTheWrapper(t *testing.T) {
	onEachController(t, func(h *host, _ string) {
		h.isLimitedTo(2048, gpus("0"), limitOf(2048))
		h.isLimitedTo(16384, gpus("0"))
		h.hasLeft(h.start(task{
			id: "wrapped", runtime: node.StockRuntime, runtimeOptions: &runcoptions.Options{BinaryName: node.Wrapper},
			spec: append(withGPUs("1"), withLimit(512), oci.WithUIDGID(1000, 1000)),
		}), 512)

		h.start(task{id: "two", spec: append(withGPUs("1,2"), withLimit(1024))})
		for index, expected := range []simgpu.Limits{{}, {Hard: 1024}, {Hard: 1024}, {}} {
			h.Equal(expected, h.limitsOf(index, "/default/two"))
		}
		h.Contains(h.must("nvshim", "explain", bundles+"/two"), "1024 MiB hard limit on "+simgpu.GPUs()[2].UUID)
	})
}

func TestTheCDIFileHonoursTheLimitVariables(t *testing.T) {
	onLimitingHost(t, simgpu.Misc, func(h *host) {
		h.isLimitedTo(2048, onStockShim(cdiDevice("1"), limitOf(2048))...)
		h.Equal(simgpu.GPUs()[1].UUID+" /sys/fs/cgroup/default/sh 0 2147483648\n", simgpu.MemoryLimits())
		h.isLimitedTo(1024, cdiDevice("all"), limitOf(1024))

		h.Contains(h.refusal(onStockShim(cdiDevice("0"), env("NVIDIA_GPU_MEMORY_LIMIT=2Gi"))...), "set it to a whole number of MiB")
		h.Contains(h.refusal(onStockShim(cdiDevice("0"), limitOf(99999))...), "GPU 0 has 16384 MiB, less than 99999: lower the limit")
		h.NoError(simgpu.Crash.Set(1))
		h.Contains(h.refusal(onStockShim(cdiDevice("0"), limitOf(512))...), cannotLimit+", because /usr/local/bin/nvshim failed")
		h.NoError(simgpu.Crash.Clear())

		h.NoError(os.Remove("/usr/local/bin/nvshim"))
		h.Contains(h.refusal(onStockShim(cdiDevice("0"), limitOf(512))...), "nvshim was not found")
		h.isLimitedTo(16384, onStockShim(cdiDevice("0"))...)
	})
}

func TestAMemoryLimitNeedsPersistenceModeAtThatMoment(t *testing.T) {
	onLimitingHost(t, simgpu.Misc, func(h *host) {
		running := h.start(task{id: "c", spec: append(withGPUs("0"), withLimit(1024))})
		h.hasLeft(running, 1024)
		h.must("nvidia-smi", "-i", "0", "-pm", "0")
		h.hasLeft(running, 16384)
		h.removeContainers()

		reason := simgpu.GPUs()[0].UUID + " is not in persistence mode"
		h.Contains(h.refusal(gpus("0"), limitOf(1024)), reason)
		h.Contains(h.refusal(onStockShim(cdiDevice("0"), limitOf(1024))...), reason)
		h.isLimitedTo(1024, gpus("1"), limitOf(1024))

		// The inventory now says that the mode is off.
		h.must("nvshim", "probe")
		h.must("nvidia-smi", "-i", "0", "-pm", "1")
		h.isLimitedTo(1024, gpus("0"), limitOf(1024))
		h.isLimitedTo(1024, onStockShim(cdiDevice("0"), limitOf(1024))...)
	})
}

func TestAMemoryLimitNeedsTheControllerOnTheContainersCgroup(t *testing.T) {
	onEachController(t, func(h *host, controller string) {
		h.NoError(simgpu.UndelegatedDepth.Set(2))
		h.Contains(h.refusal(gpus("0"), limitOf(1024)), "cgroup /sys/fs/cgroup/default/refused lacks the "+controller+" controller")
	})
}

func TestASoftLimitStaysOnItsContainer(t *testing.T) {
	onEachController(t, func(h *host, _ string) {
		start := func(id string, opts ...oci.SpecOpts) simgpu.Limits {
			h.start(task{id: id, spec: append(opts, withGPUs("0")[0], oci.WithCgroup("/top/parent/"+id))})
			return h.limitsOf(0, "/top/parent/"+id)
		}
		soft := oci.WithEnv([]string{"NVIDIA_GPU_MEMORY_REQUEST=1024"})
		// A shim of the first release passes the hard limit as the soft one too.
		oldShim := withSpec(func(spec *specs.Spec) {
			spec.Hooks = &specs.Hooks{Prestart: []specs.Hook{limitHook("--soft=536870912", "--hard=536870912", simgpu.GPUs()[0].UUID)}} //nolint:staticcheck // That shim's hook is a prestart hook.
		})
		limits := []simgpu.Limits{start("hard", withLimit(2048)), start("soft", soft), start("both", soft, withLimit(2048)), start("old", oldShim)}
		h.removeContainers()
		h.Zero(h.limitsOf(0, "/top/parent"))
		h.Zero(h.limitsOf(0, "/top"))
		h.Equal([]simgpu.Limits{{Hard: 2048}, {Soft: 1024}, {Soft: 1024, Hard: 2048}, {Soft: 512, Hard: 512}}, limits)

		h.runCase("the limits that an operator gave the parent stay", func() {
			h.must("nvidia-smi", "memory-limits", "--set", "-n", cgroupRoot+"/top/parent", "--soft-limit", "100", "--hard-limit", "8192", "-i", "0")
			h.Equal(simgpu.Limits{Soft: 1024}, start("again", soft))
			h.Equal(simgpu.Limits{Soft: 100, Hard: 8192}, h.limitsOf(0, "/top/parent"))
		})
	})
}

func TestAMemoryLimitThatCannotHoldFailsTheStart(t *testing.T) {
	onLimitingHost(t, simgpu.DMem, func(h *host) {
		refused := func(reason string, flags ...string) {
			h.Helper()
			h.Regexp(reason, h.refusal(append([]string{gpus("0"), limitOf(2048)}, flags...)...))
		}
		doctorSays := func(finding string) {
			h.Helper()
			output, _ := nvshim("doctor")
			h.Regexp("memory limits.* "+finding, output)
		}
		refused("set it to a whole number of MiB", env("NVIDIA_GPU_MEMORY_LIMIT=2Gi"))
		refused(`\(4096 MiB\) exceeds NVIDIA_GPU_MEMORY_LIMIT \(2048 MiB\)`, env("NVIDIA_GPU_MEMORY_REQUEST=4096"))
		refused("GPU 0 has 16384 MiB", limitOf(99999))
		h.NoError(simgpu.Partition(1, slice4g))
		refused("GPU 1 is in MIG mode", gpus("1:0"))
		doctorSays("available on GPU 0, 2, 3, through the dmem controller; but GPU 1 is in MIG mode")

		const set, get = "nvmlDeviceSetMemoryLimits_v1", "nvmlDeviceGetMemoryLimits_v1"
		for _, c := range []struct {
			fault  simgpu.Fault
			value  int
			reason string
		}{
			{simgpu.FailingCall(set), simgpu.NotSupported, cannotLimit + ` \(GPU-.*set the limit of .*Not Supported`},
			{simgpu.FailingCall(get), simgpu.NotSupported, cannotLimit + ` \(GPU-.*read the limit of .*Not Supported`},
			{simgpu.FailingCall("nvmlDeviceGetPersistenceMode"), simgpu.NotSupported, "is not in persistence mode"},
			{simgpu.IgnoresLimits, 0, "reports a soft limit of 0 and a hard limit of 17179869184 bytes .* and not 0 and 2147483648"},
		} {
			h.NoError(c.fault.Set(c.value))
			refused(c.reason)
			h.NoError(c.fault.Clear())
		}

		h.NoError(simgpu.LoadModule(simgpu.Version, `RegistryDwords: "RmMemacctMode=0"`))
		refused("RmMemacctMode=0 turns the driver's memory limits off")
		h.NoError(simgpu.LoadModule(simgpu.Version))
		h.NoError(simgpu.SetControllers())
		refused("neither the dmem nor the misc cgroup controller")
		doctorSays("not available, because the kernel has neither")

		h.must("mount", "-t", "tmpfs", "tmpfs", cgroupRoot)
		output, _ := ctrRun(gpus("0"), limitOf(2048), debianImage, "c", "true")
		h.must("umount", cgroupRoot)
		h.Contains(output, "does not use cgroup v2")

		h.NoError(simgpu.InstallDriver(simgpu.Version, simgpu.LibraryDir(), set))
		refused("NVIDIA driver 550.990.07 has no memory limits: upgrade to driver 615")
		h.Empty(strings.TrimSpace(h.sh("true", gpus("0"))))
	})
}
