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
	"path/filepath"
	"strconv"
	"strings"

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
	// CapsMajor is that of MIG's capabilities.
	CapsMajor = 507
	imexMajor = 506
	drmMajor  = 505

	controlDir  = "/run/simgpu"
	devicesFile = controlDir + "/devices"
	procDir     = "/proc/driver/nvidia"
	moduleDir   = "/sys/module/nvidia"
	pciDir      = "/sys/bus/pci/devices"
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

// BusID returns the GPU's PCI address.
func (g GPU) BusID() string {
	return fmt.Sprintf("0000:%02x:00.0", g.Bus)
}

// maxGPUs is the most that Plug accepts.
const maxGPUs = 16

// GPUs returns the host's GPUs in index order: four, unless Plug was called. No
// index equals its minor.
func GPUs() []GPU {
	content, _ := os.ReadFile(controlDir + "/count")
	count, err := strconv.Atoi(string(content))
	if err != nil {
		count = 4
	}
	return possibleGPUs()[:count]
}

func possibleGPUs() []GPU {
	gpus := make([]GPU, maxGPUs)
	for i := range gpus {
		gpus[i] = GPU{
			UUID:  fmt.Sprintf("GPU-%s-5151-4000-8000-0000000000%x%x", strings.Repeat(fmt.Sprintf("%x", i), 8), (0xa+i)%16, i),
			Minor: i ^ 2,
			Bus:   []int{0x1a, 0x3b, 0x86, 0xaf}[min(i, 3)] + max(0, i-3),
		}
	}
	return gpus
}

// Plug gives the host this many GPUs, and reloads the module.
func Plug(count int) error {
	return errors.Join(setControl("count", count), os.RemoveAll(procDir), LoadModule(Version))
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
		os.RemoveAll("/etc/nvidia-container-runtime"),
		os.RemoveAll("/etc/cdi"),
		os.RemoveAll("/var/lib/kubelet"),
		os.MkdirAll(controlDir, 0o755),
		setControl("count", 4),
		writeDevices(""),
		sandbox.Mount(devicesFile, "/proc/devices", "", unix.MS_BIND, ""),
		sandbox.Mount("tmpfs", "/proc/driver", "tmpfs", 0, "mode=555"),
		sandbox.Mount("tmpfs", "/sys/module", "tmpfs", 0, "mode=755"),
		sandbox.Mount("tmpfs", "/sys/bus", "tmpfs", 0, "mode=755"),
	)
}

// writeDevices writes in place, since the file is mounted.
func writeDevices(nvidiaLines string) error {
	return os.WriteFile(devicesFile, []byte("Character devices:\n  1 mem\n"+nvidiaLines+"\nBlock devices:\n259 blkext\n"), 0o644)
}

var moduleLines = fmt.Sprintf("195 nvidia\n195 nvidiactl\n%d nvidia-caps-imex-channels\n%d nvidia-caps\n", imexMajor, CapsMajor)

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
	errs = append(errs, writeMIGFiles())
	for i, gpu := range GPUs() {
		bus := gpu.BusID()
		errs = append(errs, shell.WriteFile(pciDir+"/"+bus+"/numa_node", fmt.Sprintln(i/4), 0o444))
		information := fmt.Sprintf("Model: \t\t Simulated GPU\nGPU UUID: \t %s\nBus Location: \t %s\nDevice Minor: \t %d\nGPU Excluded:\t No\n", gpu.UUID, bus, gpu.Minor)
		errs = append(errs, shell.WriteFile(procDir+"/gpus/"+bus+"/information", information, 0o444))
	}
	return errors.Join(errs...)
}

// LoadUVM loads, or reloads, nvidia-uvm with the given major number.
func LoadUVM(major int) error {
	return writeDevices(fmt.Sprintf("%s%d nvidia-uvm\n", moduleLines, major))
}

// LoadDRM loads nvidia-drm, and does what udev then does. The GPU of index N gets
// card(N+1) and renderD(128+N), of the given group.
func LoadDRM(group int) error {
	var errs []error
	for i, gpu := range GPUs() {
		for name, minor := range map[string]int{fmt.Sprint("card", i+1): i + 1, fmt.Sprint("renderD", 128+i): 128 + i} {
			errs = append(errs,
				os.MkdirAll(pciDir+"/"+gpu.BusID()+"/drm/"+name, 0o755),
				MakeNode("/dev/dri/"+name, drmMajor, minor, group, 0o660))
		}
	}
	return errors.Join(errs...)
}

// MakeNode puts a character device at path.
func MakeNode(path string, major, minor, group int, mode os.FileMode) error {
	return errors.Join(
		os.RemoveAll(path),
		os.MkdirAll(filepath.Dir(path), 0o755),
		unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(uint32(major), uint32(minor)))),
		os.Chown(path, 0, group),
		os.Chmod(path, mode))
}
