// Package toolkit recognizes the programs of NVIDIA's container toolkit, which know no pod policy.
package toolkit

import (
	"path/filepath"
	"strings"

	"nvshim/internal/program"
)

// The names by which clients look for the toolkit's programs.
const (
	Runtime = "nvidia-container-runtime"
	Hook    = "nvidia-container-runtime-hook"
	CLI     = "nvidia-container-cli"
	CDIHook = "nvidia-cdi-hook"
)

// IsRuntime reports whether a program's name or path stands for NVIDIA's runtime, in any of its
// variants, such as nvidia-container-runtime.cdi. The program need not be installed.
// `nvshim install --old-names` makes that name a link to our shim, which does not count.
func IsRuntime(name string) bool {
	if name == "" {
		return false
	}
	target, err := filepath.EvalSymlinks(program.Find(name))
	if err == nil && filepath.Base(target) == "containerd-shim-nvidia-v2" {
		return false
	}
	return strings.HasPrefix(filepath.Base(name), Runtime) || strings.HasPrefix(filepath.Base(target), Runtime)
}
