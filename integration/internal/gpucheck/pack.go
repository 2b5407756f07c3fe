package gpucheck

import (
	"debug/elf"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/shell"
)

const imageName = "localhost/gpucheck:1"

// The files that Pack writes.
const (
	imageFile     = "image.tar"
	vectorAddFile = "vectoradd"
	tracerFile    = "nvmltrace.so"
)

var (
	//go:embed csrc/cuda.h
	cudaSource string
	//go:embed csrc/fill.c
	fillSource string
	//go:embed csrc/vectoradd.c
	vectorAddSource string
	//go:embed csrc/nvmltrace.c
	tracerSource string
)

// Pack adds the image, vectoradd and the NVML tracer to folder, which must already contain
// nvshim. Pack needs gcc, but Run does not.
func Pack(folder string) error {
	return errors.Join(
		PackImage(filepath.Join(folder, imageFile)),
		shell.Compile(filepath.Join(folder, vectorAddFile), cudaSource+vectorAddSource, "-ldl"),
		compileTracer(filepath.Join(folder, tracerFile), filepath.Join(folder, "nvshim")))
}

// PackImage writes the archive of the image that Run needs. It needs gcc.
func PackImage(archive string) error {
	root, err := os.MkdirTemp("", "gpucheck")
	if err != nil {
		return err
	}
	defer os.RemoveAll(root)
	err = errors.Join(os.Chmod(root, 0o755), image.Debian(root),
		shell.Compile(root+"/usr/bin/vectoradd", cudaSource+vectorAddSource, "-ldl"),
		shell.Compile(root+"/usr/bin/fill", cudaSource+fillSource, "-ldl"))
	if err != nil {
		return err
	}
	packed, err := image.Pack(root, oci.ImageConfig{})
	if err != nil {
		return err
	}
	return packed.WriteArchive(archive, imageName)
}

// compileTracer builds a library that wraps each NVML function that program imports.
func compileTracer(library, program string) error {
	file, err := elf.Open(program)
	if err != nil {
		return err
	}
	defer file.Close()
	symbols, err := file.DynamicSymbols()
	if err != nil {
		return fmt.Errorf("read the symbols of %s: %w", program, err)
	}
	var traced strings.Builder
	for _, symbol := range symbols {
		// nvmlErrorString is the only function that returns something other than a code.
		if symbol.Section == elf.SHN_UNDEF && strings.HasPrefix(symbol.Name, "nvml") && symbol.Name != "nvmlErrorString" {
			fmt.Fprintf(&traced, "TRACE(%s)\n", symbol.Name)
		}
	}
	if traced.Len() == 0 {
		return fmt.Errorf("%s imports no NVML function, so its calls cannot be traced", program)
	}
	return shell.Compile(library, tracerSource+traced.String(), "-shared", "-fPIC", "-s", "-ldl")
}
