package simgpu

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/shell"
)

var (
	//go:embed csrc/nvml.c
	nvmlSource string
	//go:embed csrc/smi.c
	smiSource string
)

// LibraryDir is where Boot installs the libraries.
func LibraryDir() string {
	return "/usr/lib/" + shell.Triplet()
}

// Boot turns a host without a driver into a GPU host that has just booted.
func Boot() error {
	return errors.Join(InstallDriver(Version, LibraryDir()), LoadModule(Version))
}

// InstallDriver lays the core of a driver out as NVIDIA's installer does,
// replacing the links and tools of any other version. Its NVML lacks the symbols
// named in without.
func InstallDriver(version, libraryDir string, without ...string) error {
	return Layout{Libraries: libraryDir, Tools: "/usr/bin", Firmware: "/lib/firmware"}.installCore(version, without)
}

func (l Layout) installCore(version string, without []string) error {
	var table strings.Builder
	for _, gpu := range possibleGPUs() {
		fmt.Fprintf(&table, "{%q,%d,%d},", gpu.UUID, gpu.Minor, gpu.Bus)
	}
	defines := []string{fmt.Sprintf("-DVERSION=%q", version), fmt.Sprintf("-DCONTROL=%q", controlDir), "-DCUDA_VERSION=12040", "-DGPUS=" + table.String()}
	for _, symbol := range without {
		defines = append(defines, fmt.Sprintf("-D%s=not_%[1]s", symbol))
	}
	library := func(stem, source string) error {
		file, soname := stem+".so."+version, stem+".so.1"
		return errors.Join(
			shell.Compile(l.path(l.Libraries, file), source, append(defines, "-shared", "-fPIC", "-Wl,-soname,"+soname)...),
			shell.Link(l.path(l.Libraries, soname), file))
	}
	modprobe := fmt.Sprintf(`#!/bin/sh
case $1 in
--modeset) mkdir /sys/module/nvidia_modeset;;
--unified-memory)
	loaded=$(sed 's/^195 nvidiactl$/&\n%d nvidia-uvm/' %s)
	echo "$loaded" >%[2]s;;
*) exit 1
esac
`, UVMMajor, devicesFile)
	return errors.Join(
		library("libnvidia-ml", nvmlSource),
		// It answers CUDA_ERROR_NO_DEVICE: there is nothing to compute on.
		library("libcuda", "int cuInit(unsigned flags) { return 100; }"),
		shell.Compile(l.path(l.Tools, "nvidia-smi"), smiSource, slices.Concat(defines, l.ToolFlags, []string{"-ldl"})...),
		shell.WriteFile("/usr/bin/nvidia-modprobe", modprobe, 0o755),
		shell.WriteFile(l.path(l.Firmware, "nvidia", version, "gsp_ga10x.bin"), "simulated firmware "+version+"\n", 0o644),
	)
}

// RemoveDriver removes the versioned files of a driver, as an upgrade does.
func RemoveDriver(version, libraryDir string) error {
	files, err := filepath.Glob(filepath.Join(libraryDir, "*.so."+version))
	for _, file := range append(files, "/lib/firmware/nvidia/"+version) {
		err = errors.Join(err, os.RemoveAll(file))
	}
	return err
}

// removeMachinesDriver takes a real driver's files out of the sandbox's overlay.
// modprobe goes too: nothing in a test may load a module into the machine's kernel.
func removeMachinesDriver() error {
	patterns := []string{"/usr/share/nvidia", "/usr/lib*/xorg", "/usr/lib/nvidia", "/usr/lib/*/nvidia/xorg", "/usr/lib/*/libnvidia-*.so*", "/usr/share/vulkan", "/etc/vulkan"}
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
			// A shared folder on PATH is read-only.
			if removeErr := os.RemoveAll(file); !errors.Is(removeErr, unix.EROFS) {
				err = errors.Join(err, removeErr)
			}
		}
	}
	return err
}
