package probe

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/containerd/cgroups/v3"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/nvml"
	"nvshim/internal/problem"
)

// LimitVerb is the command of nvshim that must call MemoryLimits.Apply. Its flags are --nvml,
// --soft and --hard, and its arguments are the GPUs' UUIDs.
const LimitVerb = hookargs.LimitVerb

// MemoryLimits holds the arguments of the hook that limits a container's GPU memory.
type MemoryLimits struct {
	// NVML is the library's path.
	NVML       string
	UUIDs      []string
	Soft, Hard uint64 // bytes
}

// Apply sets the limits on the container's cgroup. stdin must hold the container's state, as runc
// sends it to a hook. The limits disappear when the cgroup is removed.
func (l MemoryLimits) Apply(stdin io.Reader) error {
	var state specs.State
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return fmt.Errorf("read the container's state from stdin: %w", err)
	}
	cgroup, err := cgroupFolder(state.Pid)
	if err == nil {
		err = nvml.LimitMemory(l.NVML, l.UUIDs, cgroup, l.Soft, l.Hard)
	}
	if err != nil {
		return problem.Causef("cannot limit the GPU memory (%w)", err).
			Remedyf("unset NVIDIA_GPU_MEMORY_REQUEST and NVIDIA_GPU_MEMORY_LIMIT, or use a GPU that supports them")
	}
	return nil
}

// cgroupFolder returns the folder of a process's cgroup in the v2 hierarchy.
func cgroupFolder(pid int) (string, error) {
	_, group, err := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return "", err
	}
	if group == "" {
		return "", errors.New("the container has no cgroup v2")
	}
	return filepath.Join("/sys/fs/cgroup", group), nil
}
