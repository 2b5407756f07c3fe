package docker

import (
	"path/filepath"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/program"
)

const (
	// NamedRuntime is the runtime that `docker run --runtime nvidia` selects.
	NamedRuntime = "nvidia"
	// GPUsRuntime is the default runtime of a dockerd that cannot serve --gpus through CDI. It runs
	// GPUsWrapperName, which leaves a container alone unless it was run with --gpus. With NamedRuntime
	// as the default, an image's NVIDIA_VISIBLE_DEVICES would be enough to get every GPU.
	GPUsRuntime = "nvshim"
	// GPUsWrapperName is the name under which the shim's binary acts as that runtime.
	GPUsWrapperName = "nvshim-runc-docker"
)

// Settings are the keys of daemon.json that bear on GPUs.
type Settings struct {
	DefaultRuntime string             `json:"default-runtime"`
	Runtimes       map[string]Runtime `json:"runtimes"`
	Features       map[string]bool    `json:"features"`
	// CDIFolders is nil if dockerd reads the usual folders.
	CDIFolders  []string `json:"cdi-spec-dirs"`
	LiveRestore bool     `json:"live-restore"`
	DataRoot    string   `json:"data-root"`
}

// Runtime names either an OCI runtime's program or a containerd runtime type.
type Runtime struct {
	Path string `json:"path"`
	Type string `json:"runtimeType"`
}

// IsOurs reports whether the runtime is one of our wrappers, or our shim.
func (r Runtime) IsOurs() bool {
	name := filepath.Base(r.Path)
	return name == containerd.WrapperName || name == GPUsWrapperName || r.Type == containerd.RuntimeType
}

// IsMissing reports whether the runtime names a program that does not exist.
func (r Runtime) IsMissing() bool {
	return r.Path != "" && program.Find(r.Path) == ""
}
