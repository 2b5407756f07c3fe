package monitor

import (
	"cmp"
	"slices"
	"strings"

	"nvshim/gpu"
	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
)

// State is what the monitor knows at one moment. Nothing that it refers to is changed later.
type State struct {
	// Inventory is the result of the last probe that succeeded, or nil if none has.
	Inventory *inventory.Inventory
	// Settings are those that the Inventory was probed with.
	Settings gpu.Settings
	// GPUs are in index order. Those that no longer answer are listed as they were last seen.
	GPUs []device.GPU
	// Faults holds the reason for each stored fault, by the UUID of a GPU or MIG device.
	Faults map[string]string
	// Err says why no device at all can take new work, or is nil.
	Err error
}

// WhyUnhealthy returns "" if the device can take new work.
func (s State) WhyUnhealthy(d device.Device) string {
	reason := cmp.Or(s.Faults[d.GPU.UUID], s.Faults[d.UUID()])
	if reason == "" && s.Err != nil {
		return s.Err.Error()
	}
	return reason
}

// Unidentified returns the GPUs that have never answered, and so have no UUID.
func (s State) Unidentified() []device.GPU {
	if s.Inventory == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(s.Inventory.GPUs), func(g device.GPU) bool {
		return g.Fault == "" || slices.ContainsFunc(s.GPUs, func(known device.GPU) bool { return known.BusID == g.BusID })
	})
}

// WithUsualIndices returns all GPUs, numbered as if NVML had dropped none. An operator writes
// those indices into a config file, and they must not move to another GPU.
func (s State) WithUsualIndices() []device.GPU {
	all := slices.Concat(s.GPUs, s.Unidentified())
	if s.Inventory == nil || !s.Inventory.Renumbered() {
		return all
	}
	slices.SortFunc(all, func(a, b device.GPU) int { return strings.Compare(a.BusID, b.BusID) })
	for i := range all {
		all[i].Index = i
	}
	return all
}
