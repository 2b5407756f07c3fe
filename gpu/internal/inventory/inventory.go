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

	"nvshim/gpu/internal/driver"
)

// Format is the version of the stored inventory and of the messages exchanged
// with the probe. A stored inventory of another format is probed anew.
const Format = 1

// Inventory is the result of a probe.
type Inventory struct {
	Format int           `json:"format"`
	Facts  Facts         `json:"facts"`
	Driver driver.Driver `json:"driver"`
	// CUDAVersion is the newest CUDA that the driver runs, or "" if unknown.
	CUDAVersion string `json:"cudaVersion,omitempty"`
	// GPUs are in index order.
	GPUs []GPU `json:"gpus"`
}

// GPU is one physical GPU.
type GPU struct {
	// Index is NVML's, the one that nvidia-smi shows.
	Index int    `json:"index"`
	UUID  string `json:"uuid"`
	// Minor is the N of /dev/nvidiaN. It need not equal Index.
	Minor int `json:"minor"`
	// BusID, Model and MemoryBytes are zero where NVML does not tell.
	BusID       string `json:"busID,omitempty"`
	Model       string `json:"model,omitempty"`
	MemoryBytes uint64 `json:"memoryBytes,omitempty"`
	// Fault says why NVML could not identify the GPU. If it is set, only Index
	// is meaningful.
	Fault string `json:"fault,omitempty"`
}

// complete reports whether the inventory is worth keeping. No cheap fact shows
// that a faulty GPU has recovered, so only another probe can.
func (inv *Inventory) complete() bool {
	return len(inv.GPUs) > 0 && !slices.ContainsFunc(inv.GPUs, func(gpu GPU) bool { return gpu.Fault != "" })
}
