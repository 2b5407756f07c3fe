//go:build integration

package integration

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

const (
	managementDevice = "management.nvidia.com/gpu=all"
	// notCreated is part of every message about a node that the operator withholds.
	notCreated = ", and the driver is set not to create device nodes"
)

// forbidCreatingNodes mounts other parameters over the module's, as is done in a node of a
// cluster in containers. The module stays loaded.
func (h *host) forbidCreatingNodes() {
	h.Helper()
	const params, cover = "/proc/driver/nvidia/params", "/tmp/params"
	h.write(cover, strings.Replace(h.read(params), "ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0", 1))
	h.NoError(sandbox.Mount(cover, params, "", unix.MS_BIND, ""))
}

func (h *host) removedGPUStaysAway() {
	h.must("nvshim", "probe")
	h.forbidCreatingNodes()
	// The GPUs 0 and 2 have the minors 2 and 0.
	h.must("rm", "/dev/nvidia0", "/dev/nvidia2", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
	remaining := "nvidia-uvm nvidia-uvm-tools nvidia1 nvidia3 nvidiactl\n"
	// The probe has made this node if the driver has graphics libraries.
	if _, err := os.Stat("/dev/nvidia-modeset"); err == nil {
		remaining = "nvidia-modeset " + remaining
	}

	h.Equal(uuidsAt(1, 3), h.seenBy(gpus("all")))
	h.isKept()
	h.Equal(uuidsAt(3), h.seenBy(gpus("1")), "the indices are those of nvidia-smi on the host")
	h.Equal(remaining+"195:2: denied (EPERM)\n", h.sh(listNodes+"; check mknod 195:2", gpus("all")))
	h.Equal(remaining, h.sh(listNodes, onStockShim("--runc-binary=nvshim-runc", gpus("all"))...))
	h.Equal("nvidia1 nvidia3\n", h.sh(listGPUNodes, gpus(managementDevice), sysAdmin))
	for _, id := range []string{"3", simgpu.GPUs()[0].UUID, simgpu.GPUs()[2].BusID()} {
		h.Contains(h.refusal(gpus(id)), "the host lacks /dev/nvidia2, /dev/nvidia0"+notCreated)
	}
	h.Contains(h.must("nvshim", "doctor"), "2, all answering, and 2 excluded")
	h.generateCDI(cdiFile)
	h.Equal(remaining, h.sh(listNodes, onStockShim(cdiDevice("all"))...))

	kubelet := h.startKubelet()
	plugin := h.startPlugin()
	kubelet.awaitHealth(gpuResource, "HH")
	_, err := kubelet.allocate(gpuResource, simgpu.GPUs()[3].UUID)
	h.NoError(err)
	plugin.stop()
	h.Equal("nvidia1 nvidia3\n", h.must("sh", "-c", listGPUNodes))

	h.NoError(simgpu.MakeNode("/dev/nvidia2", simgpu.Major, 2, 0, 0o666))
	h.Equal(uuidsAt(0, 1, 3), h.seenBy(gpus("all")), "a GPU returns with its node")
}

func TestOnlyUVMNodesAreCreatedIfTheDriverForbidsIt(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(simgpu.LoadModule(simgpu.Version, "ModifyDeviceFiles: 0"))
		h.Contains(h.refusal(gpus("all")), "the host lacks /dev/nvidiactl"+notCreated)
		h.NoError(simgpu.MakeNode("/dev/nvidiactl", simgpu.Major, 255, 0, 0o666))
		h.must("nvshim", "probe")
		h.Contains(h.refusal(gpus("all")), "no usable one (the host lacks /dev/nvidia2, /dev/nvidia3, /dev/nvidia0, /dev/nvidia1"+notCreated)
		h.Contains(h.diagnose(), "fail GPUs: the host lacks /dev/nvidia2")

		h.NoError(simgpu.MakeNode("/dev/nvidia2", simgpu.Major, 2, 0, 0o666))
		const nodes = "nvidia-uvm nvidia-uvm-tools nvidia2 nvidiactl\n"
		h.Equal(nodes, h.sh(listNodes, gpus("all")))
		h.eventuallyLogged("the host lacks /dev/nvidia-modeset" + notCreated)
		h.Contains(h.refusal(gpus("0"), env("NVIDIA_IMEX_CHANNELS=7")), "the host lacks /dev/nvidia-caps-imex-channels/channel7"+notCreated)
		h.Equal(nodes, h.must("sh", "-c", listNodes))
		h.FileExists("/dev/char/195:2")

		// Each capability has a switch of its own.
		h.NoError(simgpu.Partition(0, slice4g, slice2g))
		h.NoError(errors.Join(
			simgpu.ForbidCreatingCapability(fmt.Sprintf("gpu2/mig/gi%d/access", slice4g.GPUInstance)),
			simgpu.ForbidCreatingCapability("mig/monitor")))
		withheld, _ := slice4g.Minors(simgpu.GPUs()[0])
		outer, inner := slice2g.Minors(simgpu.GPUs()[0])
		const listCapabilities = "cd /dev/nvidia-caps; echo *"
		capabilities := fmt.Sprintf("nvidia-cap%d nvidia-cap%d\n", outer, inner)
		h.Equal(capabilities, h.sh(listCapabilities, gpus("all")))
		h.Equal(capabilities, h.sh(listCapabilities, gpus(managementDevice), sysAdmin))
		h.Contains(h.refusal(gpus(slice4g.UUID)), fmt.Sprint("/dev/nvidia-caps/nvidia-cap", withheld, notCreated))
		h.Equal(capabilities, h.must("sh", "-c", listCapabilities))
	})
}

// SELinux policies label a node by the name that it is created with.
func TestANodeIsCreatedUnderItsOwnName(t *testing.T) {
	onGPUHost(t, func(h *host) {
		group, err := unix.FanotifyInit(unix.FAN_REPORT_DFID_NAME|unix.FAN_NONBLOCK|unix.FAN_CLOEXEC, unix.O_RDONLY)
		h.NoError(err)
		events := os.NewFile(uintptr(group), "fanotify")
		defer events.Close()
		h.NoError(unix.FanotifyMark(group, unix.FAN_MARK_ADD|unix.FAN_MARK_FILESYSTEM, unix.FAN_CREATE, unix.AT_FDCWD, "/dev"))
		h.must("nvshim", "probe")

		created := make([]byte, 1<<16)
		_, err = events.Read(created)
		h.NoError(err)
		for name := range strings.FieldsSeq(h.must("sh", "-c", listNodes)) {
			h.True(bytes.Contains(created, []byte(name+"\x00")), name)
		}
	})
}
