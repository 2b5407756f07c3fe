package grant

import (
	"fmt"
	"iter"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
)

// Limit is what a container may use of one GPU's memory.
type Limit struct {
	UUID string `json:"uuid"`
	request.MemoryLimits
}

// limitMemory fills in g.Limits. It leaves persistence mode to the hook, because that mode can
// change without outdating the inventory.
func (g *Grant) limitMemory(req request.Request, inv *inventory.Inventory) error {
	for _, gpu := range g.GPUs {
		limits, limited := req.LimitsOn(gpu.UUID)
		if !limited {
			continue
		}
		if err := CheckDriverLimits(gpu, inv); err != nil {
			return CannotLimitMemory(err)
		}
		if err := CheckSize(limits, fmt.Sprint("GPU ", gpu.Index), gpu.MemoryBytes); err != nil {
			return CannotLimitMemory(err)
		}
		g.Limits = append(g.Limits, Limit{UUID: gpu.UUID, MemoryLimits: limits})
	}
	return nil
}

// GPUsByLimits yields the UUIDs of each run of GPUs that have the same limits.
func (g *Grant) GPUsByLimits() iter.Seq2[request.MemoryLimits, []string] {
	return func(yield func(request.MemoryLimits, []string) bool) {
		var uuids []string
		for i, limit := range g.Limits {
			uuids = append(uuids, limit.UUID)
			if i+1 < len(g.Limits) && g.Limits[i+1].MemoryLimits == limit.MemoryLimits {
				continue
			}
			if !yield(limit.MemoryLimits, uuids) {
				return
			}
			uuids = nil
		}
	}
}

// CheckDriverLimits returns a problem if the driver has no memory limits for the GPU.
func CheckDriverLimits(gpu device.GPU, inv *inventory.Inventory) error {
	switch {
	case !inv.LimitsMemory:
		return problem.Causef("NVIDIA driver %s has no memory limits", inv.Driver.Version).Remedyf("upgrade to driver 615 or later")
	case gpu.MIGEnabled:
		return InMIGMode(fmt.Sprint("GPU ", gpu.Index))
	}
	return nil
}

// CheckSize returns a problem if a limit exceeds the memory of the named GPU. total is 0 if that is unknown.
func CheckSize(limits request.MemoryLimits, gpu string, total uint64) error {
	largest := limits.Hard
	if largest == request.Unlimited {
		largest = limits.Soft
	}
	if total > 0 && largest > total {
		return problem.Causef("%s has %d MiB, less than %d", gpu, total>>20, largest>>20).Remedyf("lower the limit")
	}
	return nil
}

// InMIGMode returns the problem of the named GPU, whose MIG mode is on.
func InMIGMode(gpu string) error {
	return problem.Causef("%s is in MIG mode, which has no memory limits", gpu).Remedyf("use a MIG device of the right size without a limit")
}

// NotPersistent returns the problem of the named GPU, whose persistence mode is not on.
func NotPersistent(gpu string) error {
	return problem.Causef("%s is not in persistence mode, so the driver would forget a memory limit whenever the GPU is idle", gpu).
		Remedyf("run systemctl enable --now nvidia-persistenced, or nvidia-smi -pm 1")
}

// CannotLimitMemory returns the error with which a container fails if its limit cannot be enforced.
func CannotLimitMemory(reason error) error {
	return fmt.Errorf("cannot limit the GPU memory, because %w", reason)
}
