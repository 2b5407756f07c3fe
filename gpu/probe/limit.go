package probe

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/nvml"
	"nvshim/internal/problem"
)

// LimitVerb is the command of nvshim that must lead to MemoryLimits.Apply. Its
// flags are --nvml, --soft and --hard, and its arguments the UUIDs.
const LimitVerb = hookargs.LimitVerb

// MemoryLimits is the job of the hook that limits a container's GPU memory.
type MemoryLimits struct {
	// NVML is the library's path.
	NVML       string
	UUIDs      []string
	Soft, Hard uint64 // bytes
}

// Apply takes the container's state, as runc sends it. The limits end with the
// container's cgroup.
func (l MemoryLimits) Apply(stdin io.Reader) error {
	var state specs.State
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return fmt.Errorf("read the container's state from stdin: %w", err)
	}
	cgroup, err := kernel.Host.CgroupV2(state.Pid)
	if err == nil {
		err = nvml.LimitMemory(l.NVML, l.UUIDs, cgroup, l.Soft, l.Hard)
	}
	if err != nil {
		return problem.Causef("cannot limit the GPU memory (%w)", err).
			Remedyf("unset NVIDIA_GPU_MEMORY_REQUEST and NVIDIA_GPU_MEMORY_LIMIT, or use a GPU that supports them")
	}
	return nil
}
