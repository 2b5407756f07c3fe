package simgpu

import (
	"embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"nvshim/integration/internal/shell"
)

//go:embed csrc
var sources embed.FS

//go:embed csrc/cuda.c
var cudaSource string

// compile builds the files of csrc that match pattern, together with machine.c, which
// simulates the hardware.
func compile(output, pattern string, flags ...string) error {
	return shell.BuildOnce(output, append([]string{pattern}, flags...), func() error { return unpackAndCompile(output, pattern, flags) })
}

func unpackAndCompile(output, pattern string, flags []string) error {
	dir, err := os.MkdirTemp("", "simgpu")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := os.CopyFS(dir, sources); err != nil {
		return err
	}
	files, err := filepath.Glob(filepath.Join(dir, "csrc", pattern))
	return errors.Join(err, shell.Compile(output, `#include "machine.c"`, slices.Concat([]string{"-Werror", "-pthread", "-I", dir + "/csrc"}, files, flags)...))
}

// WrapRunc puts a wrapper in the place of the runc at path. The wrapper shows each
// container the simulated driver's files in /proc and /sys, as a real kernel would.
func WrapRunc(path string) error {
	wrapped := path + ".real"
	return errors.Join(os.Rename(path, wrapped), compile(path, "runcwrapper.c", fmt.Sprintf("-DRUNC=%q", wrapped)))
}
