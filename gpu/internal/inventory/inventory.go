// Package inventory stores what the last probe found out about the host's GPUs and driver, and
// detects when that is out of date.
//
// Initialising NVML can take seconds, or hang in the kernel. So a child process, the probe, does
// it, and the result is stored. The result includes the facts about the host that it depends on,
// which are cheap to read. Every reader compares those facts with the host and probes again if
// one differs, so the operator never has to refresh anything.
package inventory

import (
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
)

// Format is the version of the stored inventory and of the messages exchanged with the probe. A
// stored inventory of another format is ignored, and a new probe runs.
const Format = 1

// Inventory is the result of a probe.
type Inventory struct {
	Format int `json:"format"`
	// Begun is when the probe began, in nanoseconds since boot.
	Begun  int64         `json:"begun"`
	Facts  Facts         `json:"facts"`
	Driver driver.Driver `json:"driver"`
	// CUDAVersion is the newest CUDA version that the driver supports, or "" if that is unknown.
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

// complete reports whether NVML identified every GPU that the kernel has, except those that the
// operator has excluded. A complete inventory is used for as long as its facts hold, and a
// partial one only for PartialLife.
func (inv *Inventory) complete() bool {
	return len(inv.GPUs) > 0 && !slices.ContainsFunc(inv.GPUs, func(gpu device.GPU) bool { return gpu.Fault != "" })
}
