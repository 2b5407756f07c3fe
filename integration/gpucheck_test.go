//go:build integration

package integration

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/gpucheck"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	gputestFolder = "/tmp/gputest"
	gputestOutput = "/tmp/results"
	cloudHostName = "rehearsal-host-7"
)

// standInPython has no PyTorch and multiplies nothing. It names a folder as
// PyTorch's, and shows in place of a product what it can see.
const standInPython = `#!/bin/sh
case $3 in
*find_spec*) printf '%s\n' "$0" /opt/venv;;
*) echo "stand-in for Python, with the nodes" /dev/nvidia[0-9]; exit 1
esac
`

// onCloudVM runs test on a host with cgroup v2 only and with gputest unpacked.
func onCloudVM(t *testing.T, config hostConfig, test func(h *host)) {
	t.Helper()
	config.sandbox.CgroupV2 = true
	onHost(t, config, func(h *host) {
		h.NoError(unix.Sethostname([]byte(cloudHostName)))
		for name, folder := range map[string]string{
			"gputest": "../bin", "nvshim": programs.Product, filepath.Base(node.Shim): programs.Product,
			"containerd": programs.Containerd, "ctr": programs.Containerd, "runc": programs.Runc,
		} {
			h.NoError(shell.Copy(filepath.Join(gputestFolder, name), filepath.Join(folder, name)))
		}
		h.NoError(simgpu.WrapRunc(gputestFolder + "/runc"))
		test(h)
	})
}

func (h *host) installCloudDriver(root string) {
	h.Helper()
	h.mountCloudDriver(root, func() { h.NoError(inPrefix(root).Install(simgpu.Version)) })
}

// mountCloudDriver gives the host one GPU. Its driver, which fill puts under root, is on a
// read-only mount that only LD_LIBRARY_PATH leads to, and nothing can load a module.
func (h *host) mountCloudDriver(root string, fill func()) {
	h.Helper()
	h.NoError(sandbox.Mount("tmpfs", root, "tmpfs", 0, "mode=755"))
	fill()
	h.NoError(sandbox.Mount("", root, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	h.NoError(errors.Join(os.RemoveAll("/usr/bin/nvidia-modprobe"), simgpu.Plug(1), simgpu.LoadUVM(simgpu.UVMMajor)))
	gpu := simgpu.GPUs()[0]
	h.NoError(errors.Join(simgpu.MakeNode("/dev/nvidiactl", simgpu.Major, 255, 0, 0o666), simgpu.MakeNode(gpu.Node(), simgpu.Major, gpu.Minor, 0, 0o666)))
	h.NoError(os.Setenv("LD_LIBRARY_PATH", root+"/lib64"))

	h.NoError(sandbox.Mount("tmpfs", "/opt/venv", "tmpfs", 0, "mode=755"))
	h.write("/opt/venv/bin/python3", standInPython)
	h.NoError(os.Setenv("PATH", "/opt/venv/bin:"+os.Getenv("PATH")))
}

// outcome is what a run of gputest left.
type outcome struct {
	*capture.Capture
	status int
	report string
}

func (h *host) gputest(args ...string) outcome {
	h.Helper()
	cmd := exec.Command(gputestFolder+"/gputest", append([]string{"--output", gputestOutput}, args...)...)
	printed, _ := cmd.Output()
	o := outcome{status: cmd.ProcessState.ExitCode(), report: h.read(gputestOutput + "/" + gpucheck.ReportFile)}
	h.Cleanup(func() {
		if h.Failed() {
			h.Log(o.report)
		}
	})
	h.Equal(o.report, string(printed))
	var err error
	o.Capture, err = capture.Read(gputestOutput + "/" + gpucheck.CaptureFile)
	h.NoError(err)
	return o
}

func (o outcome) step(claim string) capture.Step {
	for _, step := range o.Steps {
		if step.Claim == claim {
			return step
		}
	}
	return capture.Step{}
}

// rehearsed checks a whole run. All that computes must fail, and all else must pass. The
// caller checks the steps about memory limits.
func (h *host) rehearsed(o outcome, mayFail ...string) {
	h.Helper()
	h.Equal(1, o.status)
	for _, step := range o.Steps {
		switch {
		case slices.Contains(mayFail, step.Claim):
		case strings.HasPrefix(step.Claim, "memory limit: "):
		case strings.Contains(step.Claim, "CUDA adds"):
			h.Equal(capture.Fail, step.Verdict, step.Claim)
			h.Regexp("cuInit failed with CUDA error|undefined symbol: cuModuleLoadData", step.Detail, step.Claim)
		case strings.Contains(step.Claim, "PyTorch multiplies"):
			h.Equal(capture.Fail, step.Verdict, step.Claim)
			h.Contains(step.Detail, "stand-in for Python, with the nodes /dev/nvidia2", step.Claim)
		default:
			h.Equal(capture.Pass, step.Verdict, step.Claim)
		}
	}
	for _, way := range []string{"view", "per-file mounts"} {
		for _, claim := range []string{"GPU 0, " + way, way + ", non-root", way + ", read-only", way + ", CDI"} {
			h.Contains(o.report, "PASS "+claim+": nvidia-smi shows it alone\n")
		}
		h.Contains(o.report, "PASS "+way+": the injected libraries load by name\n")
	}
	h.Contains(o.report, "FAIL PyTorch multiplies matrices in a container")
	h.Contains(o.report, "The GPUs were SIMULATED")
	h.NotContains(o.report, simgpu.GPUs()[0].UUID)
	h.Contains(o.ProbeCalls, capture.Call{Symbol: "nvmlInit_v2"})
	h.Contains(o.WatcherCalls, capture.Call{Symbol: "nvmlInit_v2"})
	h.Contains(string(o.Entries[capture.ContainerdLogEntry]), "successfully booted")
}

// judgedLimits checks the steps about memory limits.
func (h *host) judgedLimits(o outcome, verdict capture.Verdict, detail string) {
	h.Helper()
	for _, claim := range []string{"memory limit: a container cannot allocate past the limit", "memory limit: the limit outlives the hook"} {
		h.Equal(verdict, o.step(claim).Verdict, claim)
		h.Contains(o.step(claim).Detail, detail, claim)
	}
}

func TestTheHardwareCheckRunsInItsSandboxOnACloudVM(t *testing.T) {
	onCloudVM(t, hostConfig{noDriver: true}, func(h *host) {
		h.installCloudDriver(cloudPrefix)
		h.must(gputestFolder+"/gputest", "-pack")
		h.NoError(os.Mkdir("/proc/driver/nvidia/empty", 0o555))
		gpu := simgpu.GPUs()[0]
		hazard := "/proc/driver/nvidia/gpus/" + gpu.BusID() + "/exercise_error_forwarding"
		h.write(hazard, "")
		h.NoError(errors.Join(simgpu.SetControllers(simgpu.Misc), simgpu.CUDAAllocates.Set(1)))

		o := h.gputest()
		h.rehearsed(o)
		h.judgedLimits(o, capture.Pass, "a container allocated 2048 MiB")
		h.NoDirExists("/var/lib/containerd-shim-nvidia")
		h.NoFileExists("/dev/nvidia-uvm")

		h.True(o.Host.Simulated)
		for _, snapshot := range []capture.Snapshot{o.Before, o.After} {
			for _, path := range []string{"/proc/driver/nvidia/version", "/proc/devices", "/sys/bus/pci/devices/" + gpu.BusID() + "/numa_node"} {
				h.Equal(h.read(path), snapshot.Files[path])
			}
			h.NotContains(snapshot.Files, hazard)
			h.Contains(snapshot.Folders, "/proc/driver/nvidia/empty")
			h.Contains(snapshot.Nodes, capture.Node{Path: gpu.Node(), Major: simgpu.Major, Minor: uint32(gpu.Minor), Access: capture.Access{Mode: 0o666}})
		}
		files := map[string]capture.File{}
		for _, file := range o.DriverFiles {
			files[strings.TrimPrefix(file.Path, cloudPrefix)] = file
		}
		cuda := files["/lib64/libcuda.so."+simgpu.Version]
		h.Equal(capture.File{
			Path: cuda.Path, Type: capture.Regular, Access: capture.Access{Mode: 0o755}, Size: int64(len(h.read(cuda.Path))),
			SONAME: "libcuda.so.1", ELFClass: 64, Mount: cloudPrefix, ReadOnly: true,
		}, cuda)
		h.Equal(filepath.Base(cuda.Path), files["/lib64/libcuda.so.1"].Target)
		h.Contains(files["/share/vulkan/icd.d/nvidia_icd.json"].Content, "libGLX_nvidia.so.0")
		h.Equal(gpu.UUID, o.Listing.GPUs[0].UUID)

		var nonRoot, readOnly, edited bool
		for name, content := range o.Entries {
			if filepath.Base(name) == "config.json" {
				var spec specs.Spec
				h.NoError(json.Unmarshal(content, &spec))
				nonRoot, readOnly, edited = nonRoot || spec.Process.User.UID != 0, readOnly || spec.Root.Readonly, edited || spec.Hooks != nil
			}
		}
		h.True(nonRoot && readOnly && edited, "the capture has the specs as runc got them")
	})
}

func TestTheHardwareCheckRunsWithoutItsSandboxBesideAContainerd(t *testing.T) {
	onCloudVM(t, hostConfig{noDriver: true}, func(h *host) {
		// The product does not look here, so the check has to tell it.
		h.installCloudDriver("/srv/accelerator")
		h.NoError(os.Setenv("PATH", os.Getenv("PATH")+":/srv/accelerator/bin"))
		h.must(gputestFolder+"/gputest", "-pack")
		config := h.read("/etc/containerd/config.toml")
		// This ctr acts as on a kernel without overlayfs.
		h.write(gputestFolder+"/ctr", "#!/bin/sh\ncase $* in *overlayfs*) exit 1; esac\nexec "+programs.Containerd+"/ctr \"$@\"\n")
		h.NoError(errors.Join(simgpu.SetControllers(simgpu.DMem), simgpu.CUDAAllocates.Set(1), simgpu.UnenforcedLimits.Set(0)))

		o := h.gputest("--no-sandbox")
		h.judgedLimits(o, capture.Fail, "512 MiB past the limit")
		const byItself = "nvshim finds the driver and the GPUs by itself"
		h.rehearsed(o, byItself)
		h.Equal(capture.Fail, o.step(byItself).Verdict)
		h.Contains(o.report, "for throw-away machines")
		h.Contains(o.report, "snapshotter: native")
		h.Equal(config, h.read("/etc/containerd/config.toml"))
		h.NoFileExists("/etc/containerd-shim-nvidia/config.toml")
		h.NotContains(h.read("/proc/self/mountinfo"), "gputest")
		h.run(debianImage, "still-served", "true")
	})
}

func TestTheHardwareCheckCapturesAHostWithoutAGPU(t *testing.T) {
	onCloudVM(t, hostConfig{noDriver: true}, func(h *host) {
		o := h.gputest()
		h.Equal(3, o.status)
		h.Contains(o.report, "no NVIDIA GPU")
		h.Equal(h.read("/proc/devices"), o.Before.Files["/proc/devices"])
		h.Contains(o.Entries, "machine/proc/self/mountinfo")
	})
}

func TestTheHardwareCheckSaysWhyItHasNoSandbox(t *testing.T) {
	onCloudVM(t, hostConfig{noDriver: true}, func(h *host) {
		h.installCloudDriver(cloudPrefix)
		h.NoError(sandbox.Mount("", "/sys/fs/cgroup", "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		o := h.gputest()
		h.NoError(sandbox.Mount("", "/sys/fs/cgroup", "", unix.MS_BIND|unix.MS_REMOUNT, ""))
		h.Equal(1, o.status)
		h.Regexp(`FAIL the sandbox is built.*\n.*read-only file system\n.*--no-sandbox`, o.report)
		h.NotEmpty(o.DriverFiles)
	})
}

func TestTheHardwareCheckOutlastsAStepThatHangs(t *testing.T) {
	onCloudVM(t, hostConfig{noDriver: true}, func(h *host) {
		h.write("/usr/local/bin/nvidia-smi", "#!/bin/sh\necho \"$1 on $(uname -n)\"\n[ $1 = -q ] && sleep 600\n")
		o := h.gputest("--step-limit=2s")
		h.Contains(o.report, "FAIL host: nvidia-smi -q answers\n     -q on [hidden]\n")
		hung := o.step("host: nvidia-smi -q answers")
		h.Contains(hung.Detail, "no result within 2s")
		h.Contains(string(o.Entries[hung.Output]), cloudHostName)
		h.NotEmpty(o.After.Files, "later steps ran")

		// A kill in the middle of that step leaves what was captured before it.
		cmd := exec.Command(gputestFolder+"/gputest", "--output", gputestOutput)
		var printed buffer
		cmd.Stdout = &printed
		h.NoError(cmd.Start())
		h.eventuallyPrints(&printed, "the driver's files are listed")
		h.NoError(cmd.Process.Kill())
		h.Error(cmd.Wait())
		partial, err := capture.Read(gputestOutput + "/" + gpucheck.CaptureFile)
		h.NoError(err)
		h.NotEmpty(partial.Before.Files)
		h.Empty(partial.After.Files)

		h.NoError(simgpu.LoadModule(simgpu.Version))
		start := time.Now()
		o = h.gputest("--limit=3s")
		h.Less(time.Since(start), patience)
		h.Equal(1, o.status)
		h.Contains(o.report, "FAIL containers are checked\n     the run was cut short")
	})
}
