package gpu

import (
	"fmt"
	"slices"

	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/request"
)

// Pod identifies a container of a pod.
type Pod = request.Pod

// Holding is what a container can open, however it came by it.
type Holding struct {
	Devices []Device `json:"devices"`
	// Privileged containers can open every GPU, whatever Devices says.
	Privileged bool `json:"privileged,omitempty"`
	Pod        *Pod `json:"pod,omitempty"`
}

// HoldingOf reads a bundle. inventory is called only for GPUs that the bundle has no
// record of, as those from CDI, and may return nil.
func HoldingOf(dir string, inventory func() *Inventory) (Holding, error) {
	b, err := readBundle(dir)
	if err != nil {
		return Holding{}, err
	}
	holding := Holding{Pod: b.spec.Pod(), Privileged: b.spec.AllowsAllDevices()}
	if _, edited := b.imagePlan(); edited {
		record, err := readRecord(dir)
		if holding.Devices = record.Devices; err == nil {
			return holding, nil
		}
	}
	minors, capabilities := b.spec.AllowedNodes()
	if len(minors) == 0 {
		return holding, nil
	}
	slices.Sort(minors)
	inv := inventory()
	for _, minor := range slices.Compact(minors) {
		devices := []Device{{Index: fmt.Sprint("/dev/nvidia", minor)}}
		if inv != nil {
			if granted, err := grant.Decide(request.Request{Minors: []uint32{minor}, CapabilityMinors: capabilities}, inv, grant.Policy{}); err == nil {
				devices = devicesOf(granted)
			}
		}
		holding.Devices = append(holding.Devices, devices...)
	}
	return holding, nil
}
