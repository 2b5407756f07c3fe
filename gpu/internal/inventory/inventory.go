// Package inventory keeps what the last probe learnt about the host's GPUs and
// driver, and knows when that has stopped being true.
//
// Initialising NVML can take seconds, or hang in the kernel, so it happens in
// a child process and its result is stored. Beside the result lie the cheap
// facts that it depends on. Every reader compares those with the host, and
// probes again if one differs, so nobody ever has to refresh anything.
package inventory

import (
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
)

// Format is the version of the stored inventory and of the messages exchanged
// with the probe. A stored inventory of another format is probed anew.
const Format = 1

// Inventory is the result of a probe.
type Inventory struct {
	Format int `json:"format"`
	// Begun is when the probe began, in nanoseconds since boot.
	Begun  int64         `json:"begun"`
	Facts  Facts         `json:"facts"`
	Driver driver.Driver `json:"driver"`
	// CUDAVersion is the newest CUDA that the driver runs, or "" if unknown.
	CUDAVersion string `json:"cudaVersion,omitempty"`
	// LimitsMemory is set if the driver has the call that limits a cgroup's GPU memory.
	LimitsMemory bool `json:"limitsMemory,omitempty"`
	// GPUs are in index order.
	GPUs []device.GPU `json:"gpus"`
	// Warnings say what the probe could not do, each as "cause: remedy".
	Warnings []string `json:"warnings,omitempty"`
	// Remedies maps the text of a warning to the remedy with which that text ends.
	Remedies map[string]string `json:"remedies,omitempty"`
}

// Renumbered reports whether NVML has dropped a GPU, so that indices may have moved.
func (inv *Inventory) Renumbered() bool {
	return slices.ContainsFunc(inv.GPUs, func(gpu device.GPU) bool { return gpu.Unlisted })
}

// complete reports whether every GPU that the kernel has, and that nobody has excluded,
// answered. Only such an inventory is kept for as long as its facts hold.
func (inv *Inventory) complete() bool {
	return len(inv.GPUs) > 0 && !slices.ContainsFunc(inv.GPUs, func(gpu device.GPU) bool { return gpu.Fault != "" })
}
