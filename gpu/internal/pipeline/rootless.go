package pipeline

import (
	"fmt"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/ocispec"
)

// withoutClosedDevices returns the inventory from which an ordinary user's "all" is served. Root's
// probe also lists the devices whose nodes this user may not open. Such a GPU gets the fault that
// the user's own probe would give it, and such a MIG device is dropped with a warning.
func withoutClosedDevices(inv *inventory.Inventory) (open *inventory.Inventory, warnings []string) {
	gpus := slices.Clone(inv.GPUs)
	for i, gpu := range gpus {
		if gpu.Fault != "" {
			continue
		}
		if err := host.CheckAccess(device.NodePath(gpu.Minor)); err != nil {
			gpus[i].Fault = err.Error()
			continue
		}
		gpus[i].MIG = slices.DeleteFunc(slices.Clone(gpu.MIG), func(mig device.MIGDevice) bool {
			var paths []string
			for _, minor := range mig.CapabilityMinors {
				paths = append(paths, ocispec.CapabilityPath(minor))
			}
			err := host.CheckAccess(paths...)
			if err != nil {
				warnings = append(warnings, fmt.Sprintf(`leaving MIG device %d:%d out of "all": %s`, gpu.Index, mig.Index, err))
			}
			return err != nil
		})
	}
	// If no GPU is left, fitToUser refuses the request with one remedy for all the nodes.
	if len(device.All(gpus)) == 0 {
		return inv, nil
	}
	copied := *inv
	copied.GPUs = gpus
	return &copied, warnings
}

// fitToUser fails if an ordinary user cannot use a node that the edits need. It takes the node for
// displays out of the edits if that alone is unusable.
func fitToUser(e *edits.Edits) error {
	if err := host.CheckUsable(e.AllNodes()...); err != nil {
		return err
	}
	e.Nodes = slices.DeleteFunc(e.Nodes, func(node host.Node) bool {
		if node.Path != host.ModesetPath {
			return false
		}
		err := node.CheckUsable()
		if err != nil {
			e.Warnings = append(e.Warnings, "leaving out the node that displays need: "+err.Error())
		}
		return err != nil
	})
	return nil
}
