package simgpu

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

// BootCapture turns a host without a driver into the one that gputest has captured. It
// reproduces the kernel's files and the device nodes. It also reproduces the names, links,
// owners, modes and SONAMEs of the driver's files. The simulated NVML and nvidia-smi
// describe the captured GPUs, and the other libraries and programs are stubs.
func BootCapture(c *capture.Capture) error {
	// Prefer the later snapshot. The kernel's files hold more information once NVML has
	// initialised the GPUs.
	kernel := c.After
	if len(kernel.Files) == 0 {
		kernel = c.Before
	}
	version := regexp.MustCompile(` (\d+(\.\d+)+) `).FindStringSubmatch(kernel.Files[procDir+"/version"])
	gpus, err := capturedGPUs(c, kernel)
	if err != nil || version == nil {
		return cmp.Or(err, errors.New("the capture has no loaded driver"))
	}
	errs := []error{writeGPUs(gpus), LoadModule(version[1])}
	for i, gpu := range c.GPUs {
		if gpu.MIGEnabled {
			errs = append(errs, Partition(i, capturedSlices(c, gpu.UUID)...))
		}
	}
	return errors.Join(append(errs, showKernel(kernel), makeNodes(c.Before.Nodes), installCaptured(c.DriverFiles, version[1]))...)
}

func capturedGPUs(c *capture.Capture, kernel capture.Snapshot) ([]GPU, error) {
	if len(c.GPUs) == 0 {
		return nil, errors.New("the capture has no GPU that nvidia-smi listed")
	}
	var gpus []GPU
	for _, gpu := range c.GPUs {
		// nvidia-smi gives the PCI domain eight digits, and the kernel four.
		address := strings.TrimPrefix(strings.ToLower(gpu.BusID), "0000")
		match := regexp.MustCompile(`Device Minor:\s*(\d+)`).FindStringSubmatch(kernel.Files[procDir+"/gpus/"+address+"/information"])
		if match == nil {
			return nil, fmt.Errorf("the capture does not contain the minor number of %s", address)
		}
		minor, _ := strconv.Atoi(match[1])
		gpus = append(gpus, GPU{UUID: gpu.UUID, Model: gpu.Name, Arch: cmp.Or(gpu.ComputeCapability, "0.0"), Minor: minor, MemoryMiB: int(gpu.MemoryMiB), address: address})
	}
	return gpus, nil
}

func capturedSlices(c *capture.Capture, uuid string) []Slice {
	var found []Slice
	for _, gpu := range c.Listing.GPUs {
		for _, mig := range gpu.MIG {
			if gpu.UUID == uuid {
				_, variant, _ := strings.Cut(mig.Profile, "gb")
				found = append(found, Slice{UUID: mig.UUID, GPUInstance: mig.GPUInstance, Size: mig.GPUSlices, Variant: variant})
			}
		}
	}
	return found
}

// showKernel replaces the simulated files by the captured ones.
func showKernel(kernel capture.Snapshot) error {
	errs := []error{os.RemoveAll(procDir), os.RemoveAll(procDir + "-caps"), os.WriteFile(devicesFile, []byte(kernel.Files["/proc/devices"]), 0o644)}
	simulated := func(path string) bool { return strings.HasPrefix(path, procDir) || strings.HasPrefix(path, pciDir) }
	for _, folder := range kernel.Folders {
		if simulated(folder) {
			errs = append(errs, os.MkdirAll(folder, 0o555))
		}
	}
	for path, content := range kernel.Files {
		if simulated(path) {
			errs = append(errs, shell.WriteFile(path, content, 0o444))
		}
	}
	if strings.Contains(kernel.Files["/proc/modules"], "nvidia_modeset ") {
		errs = append(errs, os.Mkdir("/sys/module/nvidia_modeset", 0o755))
	}
	return errors.Join(errs...)
}

func makeNodes(nodes []capture.Node) error {
	var errs []error
	for _, n := range nodes {
		errs = append(errs, MakeNode(n.Path, int(n.Major), int(n.Minor), int(n.GID), fs.FileMode(n.Mode).Perm()), os.Chown(n.Path, int(n.UID), int(n.GID)))
	}
	return errors.Join(errs...)
}

func installCaptured(files []capture.File, version string) error {
	// The sandbox needs the system's own mounts as they are, so only the driver's are imitated.
	readOnly := map[string]bool{}
	for _, f := range files {
		if strings.Contains(f.Mount, "nvidia") {
			readOnly[f.Mount] = f.ReadOnly
		}
	}
	var errs []error
	for _, mount := range slices.Sorted(maps.Keys(readOnly)) {
		errs = append(errs, sandbox.Mount("tmpfs", mount, "tmpfs", 0, "mode=755"))
	}
	stubs := map[int]stub{}
	var cached strings.Builder
	for _, f := range files {
		errs = append(errs, installCapturedFile(f, version, stubs))
		if f.InLinkerCache {
			fmt.Fprintln(&cached, filepath.Dir(f.Path))
		}
	}
	errs = append(errs, shell.WriteFile("/etc/ld.so.conf.d/captured.conf", cached.String(), 0o644))
	// With -X, ldconfig adds no link that the host lacked.
	_, err := shell.Run("ldconfig", "-X")
	for mount := range readOnly {
		if readOnly[mount] {
			errs = append(errs, sandbox.Mount("", mount, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		}
	}
	return errors.Join(append(errs, err)...)
}

// installCapturedFile creates one of the driver's files. stubs caches one compiled stub
// library for each ELF class.
func installCapturedFile(f capture.File, version string, stubs map[int]stub) (err error) {
	switch name := filepath.Base(f.Path); {
	case f.Type == capture.Link:
		return shell.Link(f.Path, f.Target)
	case f.Type == capture.Folder:
		err = os.MkdirAll(f.Path, 0o755)
	case name == "libnvidia-ml.so."+version && f.ELFClass == 64:
		err = compileNVML(f.Path, version)
	case name == "nvidia-smi":
		err = compileSMI(f.Path, version)
	case name == "nvidia-modprobe":
		err = installModprobe(f.Path)
	case f.ELFClass != 0 && strings.Contains(name, ".so"):
		if stubs[f.ELFClass] == "" {
			stubs[f.ELFClass], err = newStub(map[int][]string{32: {"-m32"}}[f.ELFClass]...)
		}
		err = errors.Join(err, stubs[f.ELFClass].write(f.Path, f.SONAME))
	default:
		err = shell.WriteFile(f.Path, cmp.Or(f.Content, "a stub of "+version+"\n"), 0o644)
	}
	return errors.Join(err, os.Chown(f.Path, int(f.UID), int(f.GID)), os.Chmod(f.Path, fs.FileMode(f.Mode).Perm()))
}
