package nvml

import (
	"errors"
	"fmt"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/request"
)

func (l library) hasLimits() bool {
	return l.has("nvmlDeviceSetMemoryLimits_v1", "nvmlDeviceGetMemoryLimits_v1")
}

// Limiter reads and sets the memory limits of cgroups.
type Limiter struct {
	lib library
}

// ErrNoLimits means that the driver is older than its memory limits.
var ErrNoLimits = errors.New("the NVIDIA driver has no memory limits")

// NewLimiter loads the NVML at the given path. The caller must call Close.
func NewLimiter(libraryPath string) (Limiter, error) {
	lib, err := start(libraryPath)
	if err != nil {
		return Limiter{}, err
	}
	if !lib.hasLimits() {
		_ = lib.Shutdown()
		return Limiter{}, ErrNoLimits
	}
	return Limiter{lib: lib}, nil
}

// Close lets go of the GPUs.
func (l Limiter) Close() {
	_ = l.lib.Shutdown()
}

// LimitedGPU is a GPU as it is at this moment.
type LimitedGPU struct {
	Persistent, MIGEnabled bool
	// MemoryBytes is the GPU's whole memory.
	MemoryBytes uint64

	handle gonvml.Device
}

// GPU looks up a GPU by its UUID.
func (l Limiter) GPU(uuid string) (LimitedGPU, error) {
	handle, ret := l.lib.DeviceGetHandleByUUID(uuid)
	if ret != gonvml.SUCCESS {
		return LimitedGPU{}, ret
	}
	memory, ret := handle.GetMemoryInfo()
	if ret != gonvml.SUCCESS {
		return LimitedGPU{}, ret
	}
	persistence, ret := handle.GetPersistenceMode()
	if ret != gonvml.SUCCESS && ret != gonvml.ERROR_NOT_SUPPORTED {
		return LimitedGPU{}, ret
	}
	gpu := LimitedGPU{Persistent: ret == gonvml.SUCCESS && persistence == gonvml.FEATURE_ENABLED, MemoryBytes: memory.Total, handle: handle}
	mig, _, ret := handle.GetMigMode()
	if ret != gonvml.SUCCESS && ret != gonvml.ERROR_NOT_SUPPORTED {
		return LimitedGPU{}, ret
	}
	gpu.MIGEnabled = ret == gonvml.SUCCESS && mig == gonvml.DEVICE_MIG_ENABLE
	return gpu, nil
}

// Set gives limits to the cgroup whose folder is given.
func (g LimitedGPU) Set(cgroup string, limits request.MemoryLimits) error {
	if ret := g.handle.SetMemoryLimits_v1(cgroup, limits.Soft, limits.Hard); ret != gonvml.SUCCESS {
		return fmt.Errorf("set the limit of %s: %w", cgroup, ret)
	}
	return nil
}

// Get returns a cgroup's limits, and the bytes that count against them. Under the misc controller,
// the answer is that for the nearest cgroup that has limits, and an error if none has.
func (g LimitedGPU) Get(cgroup string) (limits request.MemoryLimits, used uint64, err error) {
	answer, ret := g.handle.GetMemoryLimits_v1(cgroup)
	if ret != gonvml.SUCCESS {
		return request.MemoryLimits{}, 0, fmt.Errorf("read the limit of %s: %w", cgroup, ret)
	}
	return request.MemoryLimits{Soft: answer.SoftLimit, Hard: answer.HardLimit}, answer.CurrentUsed, nil
}
