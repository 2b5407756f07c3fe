package draserver

import (
	"fmt"

	resourceapi "k8s.io/api/resource/v1"
)

// With DRAConsumableCapacity on, the scheduler of every Kubernetes 1.34 makes a second, wrong check of
// the Nth device that it picks for a request: it looks at the Nth device of that device's slice. See
// allocateDevice in structured/internal/experimental of k8s.io/dynamic-resource-allocation v0.34.
//
//   - If that other device is full, a GPU that has room is passed over.
//   - If the slice has no Nth device, the scheduler panics. So a slice for each GPU would let any
//     claim for two GPUs bring it down.
//
// A request has at most 32 devices. Each slice therefore begins with 32 entries that always pass that
// check, and that no DeviceClass selects.
const paddingCount = resourceapi.AllocationResultsMaxSize

// paddingFor returns entries that have at least as much of each capacity as any of the devices.
func paddingFor(devices []resourceapi.Device) []resourceapi.Device {
	largest := map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{}
	for _, d := range devices {
		for name, capacity := range d.Capacity {
			if known, found := largest[name]; !found || capacity.Value.Cmp(known.Value) > 0 {
				largest[name] = resourceapi.DeviceCapacity{Value: capacity.Value}
			}
		}
	}
	// A class's selector fails for the whole node if a device lacks the attribute that it reads.
	attributes := map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{"type": {StringValue: new("padding")}}
	padding := make([]resourceapi.Device, paddingCount)
	for i := range padding {
		padding[i] = resourceapi.Device{Attributes: attributes, Capacity: largest}
		padding[i].Name = fmt.Sprintf("padding-%d-for-%s", i, devices[0].Name)
	}
	return padding
}
