package pipeline

import (
	"fmt"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/inventory"
)

// CheckLimits returns nil if this host can enforce a hard limit on the GPU's memory, and otherwise a
// problem that says why not. It reads three small files, which a pod can read too.
//
// Persistence mode is taken from gpu, so the answer is only as recent as the probe.
func (p Pipeline) CheckLimits(gpu device.GPU, inv *inventory.Inventory) error {
	if err := grant.CheckDriverLimits(gpu, inv); err != nil {
		return err
	}
	if _, err := p.Root.MemoryController(); err != nil {
		return err
	}
	if gpu.Persistent == nil || !*gpu.Persistent {
		return grant.NotPersistent(fmt.Sprint("GPU ", gpu.Index))
	}
	return nil
}
