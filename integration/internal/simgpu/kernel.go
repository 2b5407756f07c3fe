// Package simgpu makes a sandbox look like a host with NVIDIA GPUs.
//
// It supplies what the kernel module would publish, and a driver whose NVML
// describes the GPUs. No GPU is behind the device nodes, but the kernel's device
// cgroup is real: open fails with ENXIO where it is allowed, and with EPERM where
// it is not.
package simgpu

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

const (
	// Version is one that NVIDIA never released, so that it cannot match the
	// files of a real driver on the machine.
	Version = "550.990.07"

	// Major is the GPUs' major number.
	Major = 195
	// UVMMajor is the one that nvidia-uvm gets.
	UVMMajor = 508

	controlDir  = "/run/simgpu"
	devicesFile = controlDir + "/devices"
	procDir     = "/proc/driver/nvidia"
	moduleDir   = "/sys/module/nvidia"
)

// GPU is a simulated GPU.
type GPU struct {
	UUID       string
	Minor, Bus int
}

// Node returns the path of the GPU's device node.
func (g GPU) Node() string {
	return "/dev/nvidia" + strconv.Itoa(g.Minor)
}

// GPUs returns the host's GPUs in index order. No index equals its minor.
func GPUs() []GPU {
	return []GPU{
		{UUID: "GPU-00000000-5151-4000-8000-0000000000a0", Minor: 2, Bus: 0x1a},
		{UUID: "GPU-11111111-5151-4000-8000-0000000000b1", Minor: 3, Bus: 0x3b},
		{UUID: "GPU-22222222-5151-4000-8000-0000000000c2", Minor: 0, Bus: 0x86},
		{UUID: "GPU-33333333-5151-4000-8000-0000000000d3", Minor: 1, Bus: 0xaf},
	}
}

// HideDriver makes the sandbox a host with no NVIDIA driver, whatever the
// machine has. It must precede the other functions.
func HideDriver() error {
	if !sandbox.Inside() {
		return errors.New("refusing to simulate GPUs outside the sandbox")
	}
	return errors.Join(
		removeMachinesDriver(),
		os.RemoveAll("/etc/containerd-shim-nvidia"),
		os.MkdirAll(controlDir, 0o755),
		writeDevices(""),
		sandbox.Mount(devicesFile, "/proc/devices", "", unix.MS_BIND, ""),
		sandbox.Mount("tmpfs", "/proc/driver", "tmpfs", 0, "mode=555"),
		sandbox.Mount("tmpfs", "/sys/module", "tmpfs", 0, "mode=755"),
	)
}

// writeDevices writes in place, since the file is mounted.
func writeDevices(nvidiaLines string) error {
	return os.WriteFile(devicesFile, []byte("Character devices:\n  1 mem\n"+nvidiaLines+"\nBlock devices:\n259 blkext\n"), 0o644)
}

const moduleLines = "195 nvidia\n195 nvidiactl\n"

// LoadModule loads, or reloads, the nvidia module. As after a boot, nvidia-uvm
// is not loaded and no device node is made.
func LoadModule(version string) error {
	errs := []error{
		os.RemoveAll(moduleDir),
		os.Mkdir(moduleDir, 0o755),
		writeDevices(moduleLines),
		shell.WriteFile(procDir+"/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  "+version+"  Tue Mar  5 22:23:56 UTC 2024\nGCC version:  gcc version 12.2.0\n", 0o444),
		shell.WriteFile(procDir+"/params", "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\nRegistryDwords: \"\"\n", 0o444),
	}
	for _, gpu := range GPUs() {
		bus := fmt.Sprintf("0000:%02x:00.0", gpu.Bus)
		information := fmt.Sprintf("Model: \t\t Simulated GPU\nGPU UUID: \t %s\nBus Location: \t %s\nDevice Minor: \t %d\nGPU Excluded:\t No\n", gpu.UUID, bus, gpu.Minor)
		errs = append(errs, shell.WriteFile(procDir+"/gpus/"+bus+"/information", information, 0o444))
	}
	return errors.Join(errs...)
}

// LoadUVM loads, or reloads, nvidia-uvm with the given major number.
func LoadUVM(major int) error {
	return writeDevices(fmt.Sprintf("%s%d nvidia-uvm\n", moduleLines, major))
}

// Fault is a way in which NVML misbehaves on the host.
type Fault string

// The faults, and what their values mean.
const (
	InitDelay    Fault = "delay_ms"       // milliseconds
	Crash        Fault = "crash"          // 1: a segmentation fault in init
	LostGPU      Fault = "lost"           // an index
	NoMemoryInfo Fault = "no_memory_info" // 1: "not supported"
)

// Set makes the fault occur, in running processes too.
func (f Fault) Set(value int) error {
	return os.WriteFile(controlDir+"/"+string(f), []byte(strconv.Itoa(value)), 0o644)
}

// Clear ends the fault.
func (f Fault) Clear() error {
	return os.Remove(controlDir + "/" + string(f))
}

// Inits counts how often NVML was initialised on the host.
func Inits() int {
	log, _ := os.ReadFile(controlDir + "/inits")
	return len(log)
}
