package containerd

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"
)

// The names by which a handler can select our shim or our runc wrapper.
const (
	RuntimeType = "io.containerd.nvidia.v2"
	ShimName    = "containerd-shim-nvidia-v2"
	WrapperName = "nvshim-runc"
)

// RuncType is containerd's own runtime type.
const RuncType = "io.containerd.runc.v2"

// The keys of two settings in a Handler.
const (
	BinaryName    = "options BinaryName"
	SystemdCgroup = "options SystemdCgroup"
)

// Handler holds the settings of one entry in CRI's runtimes table. Its keys are relative
// to that entry.
type Handler Effective

// Text returns a setting that is a string.
func (h Handler) Text(setting string) string {
	return Effective(h).text(setting)
}

// HasOptions reports whether the handler has an options table that is not empty.
func (h Handler) HasOptions() bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(h)), func(setting string) bool { return strings.HasPrefix(setting, "options ") })
}

// HasRuncType reports whether containerd treats the handler as one of its own type, whichever shim it runs.
func (h Handler) HasRuncType() bool {
	return h.Text("runtime_type") == RuncType
}

// RunsOurShim reports whether the handler selects our shim, by its type or by its path.
func (h Handler) RunsOurShim() bool {
	return h.Text("runtime_type") == RuntimeType || filepath.Base(h.Text("runtime_path")) == ShimName
}

// IsOurs reports whether the handler runs our shim or our wrapper.
func (h Handler) IsOurs() bool {
	return h.RunsOurShim() || filepath.Base(h.Text(BinaryName)) == WrapperName
}
