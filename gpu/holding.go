package gpu

import (
	"cmp"
	"slices"
	"sync"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/ocispec"
)

// Pod identifies a container of a pod.
type Pod = ocispec.Pod

// Holding is what a container can open, whether this runtime gave it or not.
type Holding struct {
	Devices []Device `json:"devices"`
	// Privileged containers can open every GPU, whatever Devices says.
	Privileged bool `json:"privileged,omitempty"`
	Pod        *Pod `json:"pod,omitempty"`
}

// HoldingOf reads a bundle. It calls inventory only if the container can open a GPU that the
// bundle has no record of, such as one from CDI. inventory may return nil.
func HoldingOf(dir string, inventory func() *Inventory) (Holding, error) {
	b, err := readBundle(dir)
	if err != nil {
		return Holding{}, err
	}
	var record Explanation
	if _, edited := b.spec.ImagePlan(); edited {
		// Without the record, the device rules still tell.
		record, _ = readRecord(dir)
	}
	pod, _ := b.spec.Pod()
	return Holding{Devices: record.openDevices(&b.spec, inventory), Privileged: b.spec.AllowsAllDevices(), Pod: pod}, nil
}

// openDevices returns e.Devices, followed by any other device that the spec lets the container
// open. For a privileged container, it adds only the GPUs that the spec names.
func (e Explanation) openDevices(spec *ocispec.Spec, inventory func() *Inventory) []Device {
	named, capabilities := spec.GPUNodes()
	minors := spec.OpenGPUs()
	if spec.AllowsAllDevices() {
		minors = slices.DeleteFunc(minors, func(minor uint32) bool { return !slices.Contains(named, minor) })
	}
	isRecorded := func(path string) bool {
		return slices.ContainsFunc(e.Nodes, func(node Node) bool { return node.Path == path })
	}
	hasOtherMIG := slices.ContainsFunc(capabilities, func(minor uint32) bool { return !isRecorded(ocispec.CapabilityPath(minor)) })
	gpus := sync.OnceValue(func() []GPU { return cmp.Or(inventory(), &Inventory{}).GPUs })

	devices := e.Devices
	for _, minor := range minors {
		path := device.NodePath(int(minor))
		if isRecorded(path) && !hasOtherMIG {
			continue
		}
		found := listDevices(device.BehindNodes(minor, capabilities, gpus()))
		if found == nil && slices.Contains(named, minor) {
			found = []Device{{Index: path}}
		}
		devices = append(devices, slices.DeleteFunc(found, func(d Device) bool { return slices.Contains(devices, d) })...)
	}
	return devices
}
