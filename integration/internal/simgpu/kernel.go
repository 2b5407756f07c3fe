// Package simgpu makes a sandbox look like a host with NVIDIA GPUs.
//
// The package supplies the files that the kernel module would publish, and one of two
// drivers: a simulated NVML, or NVIDIA's libraries and tools on top of a simulated kernel
// module. No GPU is behind the device nodes, but the kernel's device cgroup is real. Opening
// a node fails with ENXIO if the cgroup allows the access, and with EPERM if it does not.
package simgpu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

const (
	// Version is the simulated driver's version. NVIDIA never released this version, so it
	// cannot match the files of a real driver on the machine.
	Version = "550.990.07"

	// Major is the GPUs' major number.
	Major = 195
	// UVMMajor is the major number of nvidia-uvm.
	UVMMajor = 508
	// CapsMajor is the major number of the MIG capability nodes.
	CapsMajor = 507
	imexMajor = 506
	drmMajor  = 505

	// stateDir holds the simulated hardware's state. csrc/machine.h reads it.
	stateDir     = "/proc/driver/simgpu"
	devicesFile  = stateDir + "/devices"
	procDir      = "/proc/driver/nvidia"
	moduleDir    = "/sys/module/nvidia"
	pciDir       = "/sys/bus/pci/devices"
	pciDriverDir = "/sys/bus/pci/drivers/nvidia"
)

var errOutside = errors.New("refusing to simulate GPUs outside the sandbox")

// HideDriver makes the sandbox a host with no NVIDIA driver, whatever the machine has. Call
// it before any other function of this package.
func HideDriver() error {
	if !sandbox.Inside() {
		return errOutside
	}
	return errors.Join(
		removeMachinesDriver(),
		os.RemoveAll("/etc/containerd-shim-nvidia"),
		os.RemoveAll("/etc/nvidia-container-runtime"),
		os.RemoveAll("/etc/cdi"),
		removeFolder("/var/lib/kubelet"),
		HideModule(),
	)
}

// removeFolder removes a folder, or its content if it is a mount point.
func removeFolder(path string) error {
	if err := os.RemoveAll(path); !errors.Is(err, unix.EBUSY) {
		return err
	}
	return nil
}

// HideModule is the part of HideDriver that a reboot undoes. It covers what the machine's
// kernel says about modules and devices, and leaves the disk alone.
func HideModule() error {
	if !sandbox.Inside() {
		return errOutside
	}
	return errors.Join(
		sandbox.Mount("tmpfs", "/proc/driver", "tmpfs", 0, "mode=555"),
		os.Mkdir(stateDir, 0o755),
		writeGPUs(usualGPUs(4)),
		writeDevices(""),
		sandbox.Mount(devicesFile, "/proc/devices", "", unix.MS_BIND, ""),
		sandbox.Mount("tmpfs", "/sys/module", "tmpfs", 0, "mode=755"),
		sandbox.Mount("tmpfs", "/sys/bus", "tmpfs", 0, "mode=755"),
	)
}

// ShowPCIDevices puts the GPUs on the PCI bus, where a kernel lists them even without a driver.
func ShowPCIDevices() error {
	var errs []error
	for i, gpu := range GPUs() {
		device := pciDir + "/" + gpu.BusID()
		errs = append(errs,
			shell.WriteFile(device+"/vendor", "0x10de\n", 0o444),
			shell.WriteFile(device+"/class", "0x030200\n", 0o444),
			shell.WriteFile(device+"/numa_node", fmt.Sprintln(i/4), 0o444),
			shell.WriteFile(device+"/config", "", 0o444),
			shell.WriteFile(device+"/reset", "", 0o200))
	}
	return errors.Join(errs...)
}

// writeDevices writes the simulated /proc/devices. The file is bind-mounted, so it must be
// written in place and not replaced.
func writeDevices(nvidiaLines string) error {
	return os.WriteFile(devicesFile, []byte("Character devices:\n  1 mem\n"+nvidiaLines+"\nBlock devices:\n259 blkext\n"), 0o644)
}

var moduleLines = fmt.Sprintf("195 nvidia\n195 nvidiactl\n%d nvidia-caps-imex-channels\n%d nvidia-caps\n", imexMajor, CapsMajor)

const defaultParams = "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\nImexChannelCount: 2048\nRegistryDwords: \"\"\n"

// LoadModule loads, or reloads, the nvidia module. As after a boot, nvidia-uvm
// is not loaded and no device node is made. params are lines such as
// "DeviceFileMode: 432", which replace the defaults.
func LoadModule(version string, params ...string) error {
	text := defaultParams
	for _, param := range params {
		name, _, _ := strings.Cut(param, ":")
		text = regexp.MustCompile("(?m)^"+name+":.*").ReplaceAllLiteralString(text, param)
	}
	errs := []error{
		ShowPCIDevices(),
		os.RemoveAll(moduleDir),
		shell.WriteFile(moduleDir+"/version", version+"\n", 0o444),
		shell.WriteFile(moduleDir+"/initstate", "live\n", 0o444),
		writeDevices(moduleLines),
		shell.WriteFile(procDir+"/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  "+version+"  Tue Mar  5 22:23:56 UTC 2024\nGCC version:  gcc version 12.2.0\n", 0o444),
		shell.WriteFile(procDir+"/params", text, 0o444),
		writeMIGFiles(),
		forgetMemory(),
		shell.WriteFile(pciDriverDir+"/bind", "", 0o200),
		shell.WriteFile(pciDriverDir+"/unbind", "", 0o200),
	}
	for i, gpu := range GPUs() {
		device := pciDir + "/" + gpu.BusID()
		excluded := map[bool]string{true: "Yes", false: "No"}[excludedGPU.value() == i]
		information := fmt.Sprintf("Model: \t\t %s\nGPU UUID: \t %s\nBus Location: \t %s\nDevice Minor: \t %d\nGPU Excluded:\t %s\n", gpu.Model, gpu.UUID, gpu.BusID(), gpu.Minor, excluded)
		errs = append(errs,
			shell.Link(device+"/driver", "../../drivers/nvidia"),
			shell.WriteFile(procDir+"/gpus/"+gpu.BusID()+"/information", information, 0o444))
	}
	return errors.Join(errs...)
}

// ModuleVersion returns the version of the loaded module, or "" if the module is not loaded.
func ModuleVersion() string {
	version, _ := os.ReadFile(moduleDir + "/version")
	return strings.TrimSpace(string(version))
}

// LoadUVM loads, or reloads, nvidia-uvm with the given major number.
func LoadUVM(major int) error {
	return writeDevices(fmt.Sprintf("%s%d nvidia-uvm\n", moduleLines, major))
}

// LoadDRM loads nvidia-drm, and creates the device nodes as udev would. The GPU with index N
// gets card(N+1) and renderD(128+N), which belong to the given group.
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
