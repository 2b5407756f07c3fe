// Package device describes GPUs and MIG devices, and knows every way to spell their ids.
// It does no I/O.
package device

import (
	"fmt"
	"slices"
	"strconv"
)

// Device is a whole GPU, or one MIG device of a GPU.
type Device struct {
	GPU *GPU
	// MIG is nil for a whole GPU.
	MIG *MIGDevice
}

// All returns each GPU that answers, followed by its MIG devices. The result points into gpus.
func All(gpus []GPU) []Device {
	var all []Device
	for i := range gpus {
		gpu := &gpus[i]
		if gpu.Fault != "" {
			continue
		}
		all = append(all, Device{GPU: gpu})
		for j := range gpu.MIG {
			all = append(all, Device{GPU: gpu, MIG: &gpu.MIG[j]})
		}
	}
	return all
}

// BehindNodes returns the devices that a GPU's node gives access to, together with the nodes of
// the given MIG capabilities: the GPU, then each MIG device whose two capabilities are among
// them. It returns nil if no GPU that answers has that minor.
func BehindNodes(minor uint32, capabilityMinors []uint32, gpus []GPU) []Device {
	missing := func(minor uint32) bool { return !slices.Contains(capabilityMinors, minor) }
	var found []Device
	for _, d := range All(gpus) {
		open := d.MIG == nil || (len(d.MIG.CapabilityMinors) == 2 && !slices.ContainsFunc(d.MIG.CapabilityMinors, missing))
		if d.GPU.Minor == int(minor) && open {
			found = append(found, d)
		}
	}
	return found
}

// UUID returns the only name of the device that stays the same across reboots.
func (d Device) UUID() string {
	if d.MIG != nil {
		return d.MIG.UUID
	}
	return d.GPU.UUID
}

// Index returns "0" for the first GPU, and "0:1" for that GPU's second MIG device.
func (d Device) Index() string {
	if d.MIG != nil {
		return fmt.Sprint(d.GPU.Index, ":", d.MIG.Index)
	}
	return strconv.Itoa(d.GPU.Index)
}

// NodePath returns the path of the node of the GPU with the given minor.
func NodePath(minor int) string {
	return fmt.Sprint("/dev/nvidia", minor)
}
