package draserver

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/deviceattribute"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"nvshim/internal/claim"
)

const (
	// maxDevices is the API server's limit for a slice in which a device has a taint.
	maxDevices     = 64
	memoryCapacity = "memory"
	// sharesAttribute tells a claim whether its share of the device's memory would be enforced.
	sharesAttribute = "memoryShares"
)

// poolOf puts the devices into as few slices as it can.
func poolOf(devices []claim.Device, f features, sysfs deviceattribute.MachineModifier) resourceslice.Pool {
	var all []resourceapi.Device
	anyShared := false
	for _, d := range devices {
		if !f.shares {
			d.Shares = claim.NoShares
		}
		if d.Fault == "" || f.taints {
			all, anyShared = append(all, deviceOf(d, sysfs)), anyShared || d.Shares != claim.NoShares
		}
	}
	// A request cannot get more whole devices than a single slice has, so such a slice needs no padding.
	isPadded := f.confusesDevices && (anyShared || len(all) > maxDevices)
	size := maxDevices
	if isPadded {
		size -= paddingCount
	}
	var pool resourceslice.Pool
	for chunk := range slices.Chunk(all, size) {
		if isPadded {
			chunk = append(paddingFor(chunk), chunk...)
		}
		pool.Slices = append(pool.Slices, resourceslice.Slice{Devices: chunk})
	}
	return pool
}

func deviceOf(d claim.Device, sysfs deviceattribute.MachineModifier) resourceapi.Device {
	device := resourceapi.Device{Name: d.Name, Attributes: attributesOf(d, sysfs), Capacity: capacitiesOf(d), Taints: taintsOf(d)}
	if d.Shares != claim.NoShares {
		device.AllowMultipleAllocations = new(true)
	}
	return device
}

func attributesOf(d claim.Device, sysfs deviceattribute.MachineModifier) map[resourceapi.QualifiedName]resourceapi.DeviceAttribute {
	attributes := map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{sharesAttribute: {StringValue: new(string(d.Shares))}}
	for name, text := range d.Texts {
		attributes[resourceapi.QualifiedName(name)] = resourceapi.DeviceAttribute{StringValue: &text}
	}
	for name, version := range d.Versions {
		attributes[resourceapi.QualifiedName(name)] = resourceapi.DeviceAttribute{VersionValue: &version}
	}
	// A virtual machine may not show where a GPU is attached. The attribute is left out then.
	if busID, err := deviceattribute.GetPCIBusIDAttribute(d.BusID); err == nil {
		attributes[busID.Name] = busID.Value
	}
	if root, err := deviceattribute.GetPCIeRootAttributeByPCIBusID(d.BusID, sysfs); err == nil {
		attributes[root.Name] = root.Value
	}
	if d.NUMANode != nil {
		attributes[deviceattribute.StandardDeviceAttributeNUMANode] = resourceapi.DeviceAttribute{IntValue: new(int64(*d.NUMANode))}
	}
	return attributes
}

func capacitiesOf(d claim.Device) map[resourceapi.QualifiedName]resourceapi.DeviceCapacity {
	const mebibyte = 1 << 20
	bytes := func(n uint64) *resource.Quantity { return resource.NewQuantity(int64(n), resource.BinarySI) }
	isShared := d.Shares != claim.NoShares
	capacities := map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{}
	switch {
	case isShared:
		// A claim that names no amount gets the whole device. The API server demands a whole number of steps.
		// The scheduler wants room even for admin access, which therefore has to be able to ask for none.
		whole := d.MemoryBytes / mebibyte * mebibyte
		capacities[memoryCapacity] = resourceapi.DeviceCapacity{Value: *bytes(whole), RequestPolicy: &resourceapi.CapacityRequestPolicy{
			Default: bytes(whole), ValidRange: &resourceapi.CapacityRequestPolicyRange{Min: bytes(0), Step: bytes(mebibyte)},
		}}
	case d.MemoryBytes > 0:
		capacities[memoryCapacity] = resourceapi.DeviceCapacity{Value: *bytes(d.MemoryBytes)}
	}
	for name, count := range d.Counts {
		capacity := resourceapi.DeviceCapacity{Value: *resource.NewQuantity(int64(count), resource.DecimalSI)}
		if isShared {
			// Without a policy, the first share would use up all of this capacity.
			none := resource.NewQuantity(0, resource.DecimalSI)
			capacity.RequestPolicy = &resourceapi.CapacityRequestPolicy{Default: none, ValidRange: &resourceapi.CapacityRequestPolicyRange{Min: none}}
		}
		capacities[resourceapi.QualifiedName(name)] = capacity
	}
	return capacities
}

// taintsOf uses the keys of NVIDIA's driver where they fit.
func taintsOf(d claim.Device) []resourceapi.DeviceTaint {
	taint := resourceapi.DeviceTaint{Key: claim.Driver + "/unhealthy", Effect: resourceapi.DeviceTaintEffectNoSchedule}
	switch {
	case d.Fault == "":
		return nil
	case d.Xid != "":
		taint.Key, taint.Value = claim.Driver+"/xid", d.Xid
	case d.IsLost:
		taint.Key = claim.Driver + "/gpu-lost"
	}
	return []resourceapi.DeviceTaint{taint}
}
