package simgpu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/shell"
)

// LibraryDir is where Boot installs the libraries.
func LibraryDir() string {
	return "/usr/lib/" + shell.Triplet()
}

// Boot turns a host without a driver into a GPU host that has just booted.
func Boot() error {
	return errors.Join(InstallDriver(Version, LibraryDir()), LoadModule(Version))
}

// InstallDriver installs the core files of a simulated driver where NVIDIA's installer would
// put them. It replaces the links and tools of any other version. The symbols listed in
// without are left out of the driver's NVML.
func InstallDriver(version, libraryDir string, without ...string) error {
	return Layout{Libraries: libraryDir, Tools: "/usr/bin", Firmware: "/lib/firmware"}.installCore(version, without)
}

func (l Layout) installCore(version string, without []string) error {
	nvml, cuda := "libnvidia-ml.so."+version, "libcuda.so."+version
	return errors.Join(
		compileNVML(l.path(l.Libraries, nvml), version, without...),
		shell.Link(l.path(l.Libraries, "libnvidia-ml.so.1"), nvml),
		compileCUDA(l.path(l.Libraries, cuda)),
		shell.Link(l.path(l.Libraries, "libcuda.so.1"), cuda),
		compileSMI(l.path(l.Tools, "nvidia-smi"), version, l.ToolFlags...),
		installModprobe(modprobePath),
		shell.WriteFile(l.path(l.Firmware, "nvidia", version, "gsp_ga10x.bin"), "simulated firmware "+version+"\n", 0o644),
	)
}

func compileNVML(path, version string, without ...string) error {
	flags := []string{fmt.Sprintf("-DVERSION=%q", version), "-DCUDA_VERSION=12040", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1"}
	for _, symbol := range without {
		flags = append(flags, fmt.Sprintf("-D%s=not_%[1]s", symbol))
	}
	return compile(path, "nvml/*.c", flags...)
}

func compileCUDA(path string) error {
	return shell.Compile(path, cudaSource, fmt.Sprintf("-DALLOCATES_IF_PRESENT=%q", CUDAAllocates.path()), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-ldl")
}

func compileSMI(path, version string, flags ...string) error {
	return compile(path, "smi.c", append([]string{fmt.Sprintf("-DVERSION=%q", version), "-ldl"}, flags...)...)
}

const modprobePath = "/usr/bin/nvidia-modprobe"

// installModprobe installs an nvidia-modprobe that loads simulated modules.
func installModprobe(path string) error {
	return shell.WriteFile(path, fmt.Sprintf(`#!/bin/sh
case $1 in
--modeset) mkdir /sys/module/nvidia_modeset;;
--unified-memory)
	loaded=$(sed 's/^195 nvidiactl$/&\n%d nvidia-uvm/' %s)
	echo "$loaded" >%[2]s;;
*) exit 1
esac
`, UVMMajor, devicesFile), 0o755)
}

// RemoveDriver removes the versioned files of a driver, as an upgrade does.
func RemoveDriver(version, libraryDir string) error {
	files, err := filepath.Glob(filepath.Join(libraryDir, "*.so."+version))
	for _, file := range append(files, "/lib/firmware/nvidia/"+version) {
		err = errors.Join(err, os.RemoveAll(file))
	}
	return err
}

// removeMachinesDriver removes the files of a real driver from the sandbox's overlay. It
// removes modprobe too, because a test must never load a module into the machine's kernel.
func removeMachinesDriver() error {
	patterns := []string{"/usr/local/nvidia", "/usr/share/nvidia", "/usr/lib*/xorg", "/usr/lib/nvidia", "/usr/lib/*/nvidia/xorg", "/usr/lib/*/libnvidia-*.so*", "/usr/share/vulkan", "/etc/vulkan"}
	for dir := range strings.SplitSeq(os.Getenv("PATH")+":/usr/bin:/usr/lib/nvidia/current", ":") {
		patterns = append(patterns, dir+"/modprobe", dir+"/nvidia-*")
	}
	libraryDirs := []string{LibraryDir(), LibraryDir() + "/nvidia/current", "/usr/lib64", "/usr/lib"}
	cache, err := shell.Run("ldconfig", "-p")
	for _, match := range regexp.MustCompile(`(?m)=> (.*/lib(cuda|nvidia-ml)\.so.*)$`).FindAllStringSubmatch(cache, -1) {
		if file, err := filepath.EvalSymlinks(match[1]); err == nil {
			libraryDirs = append(libraryDirs, filepath.Dir(file))
		}
	}
	for _, dir := range libraryDirs {
		patterns = append(patterns, dir+"/libcuda.so*", dir+"/libnvidia-*.so*", dir+"/libGLX_nvidia.so*")
	}
	for _, pattern := range patterns {
		files, _ := filepath.Glob(pattern)
		for _, file := range files {
			// A folder on PATH that the sandbox shares with the machine is read-only, so
			// ignore EROFS.
			if removeErr := os.RemoveAll(file); !errors.Is(removeErr, unix.EROFS) {
				err = errors.Join(err, removeErr)
			}
		}
	}
	return err
}
