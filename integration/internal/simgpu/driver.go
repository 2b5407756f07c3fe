package simgpu

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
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

// InstallDriver lays a driver's files out as NVIDIA's installer does, replacing
// the links and tools of any other version.
func InstallDriver(version, libraryDir string) error {
	var table strings.Builder
	for _, gpu := range GPUs() {
		fmt.Fprintf(&table, "{%q,%d,%d},", gpu.UUID, gpu.Minor, gpu.Bus)
	}
	defines := []string{fmt.Sprintf("-DVERSION=%q", version), fmt.Sprintf("-DCONTROL=%q", controlDir), "-DCUDA_VERSION=12040", "-DGPUS=" + table.String()}
	library := func(stem, source string) error {
		file, soname := stem+".so."+version, stem+".so.1"
		return errors.Join(
			shell.Compile(filepath.Join(libraryDir, file), source, append(defines, "-shared", "-fPIC", "-Wl,-soname,"+soname)...),
			shell.Link(filepath.Join(libraryDir, soname), file))
	}
	modprobe := fmt.Sprintf("#!/bin/sh\n[ \"$1\" = --unified-memory ] || exit 1\nloaded=$(sed 's/^195 nvidiactl$/&\\n%d nvidia-uvm/' %s)\necho \"$loaded\" >%[2]s\n", UVMMajor, devicesFile)
	return errors.Join(
		library("libnvidia-ml", nvmlSource),
		// It answers CUDA_ERROR_NO_DEVICE: there is nothing to compute on.
		library("libcuda", "int cuInit(unsigned flags) { return 100; }"),
		shell.Compile("/usr/bin/nvidia-smi", smiSource, append(defines, "-ldl")...),
		shell.WriteFile("/usr/bin/nvidia-modprobe", modprobe, 0o755),
		shell.WriteFile("/lib/firmware/nvidia/"+version+"/gsp_ga10x.bin", "simulated firmware "+version+"\n", 0o644),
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
	var patterns []string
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
		patterns = append(patterns, dir+"/libcuda.so*", dir+"/libnvidia-ml.so*")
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
