package diagnose

import (
	"testing"

	"github.com/stretchr/testify/require"
	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"nvshim/gpu"
	"nvshim/gpu/internal/device"
)

func TestACDIDeviceMustListTheNodeOfTheGPUThatItNames(t *testing.T) {
	gpus := []gpu.GPU{
		{Index: 0, UUID: "GPU-a", Minor: 2},
		{Index: 1, UUID: "GPU-b", Minor: 0, MIG: []device.MIGDevice{{Index: 3, UUID: "MIG-c"}}},
	}
	for _, c := range []struct {
		name    string
		ids     []string
		node    string
		gpus    []gpu.GPU
		current bool
	}{
		{"each name of a GPU fits its node", []string{"0", "gpu0", "GPU-a"}, "/dev/nvidia2", gpus, true},
		{"each name of a MIG device fits its GPU's node", []string{"1:3", "mig1:3", "MIG-c"}, "/dev/nvidia0", gpus, true},
		{"no name fits another GPU's node", []string{"0", "gpu0", "GPU-a"}, "/dev/nvidia0", gpus, false},
		{"a device that is gone is stale", []string{"2", "1:0", "MIG-d"}, "/dev/nvidia0", gpus, false},
		{"all is not compared", []string{"all"}, "/dev/nvidia7", gpus, true},
		{"any entry may be that of a GPU with a fault", []string{"GPU-d"}, "/dev/nvidia7", []gpu.GPU{{Fault: "lost"}}, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			edits := cdispec.ContainerEdits{DeviceNodes: []*cdispec.DeviceNode{{Path: c.node}}}
			for _, id := range c.ids {
				require.Equal(t, c.current, isCurrent(cdispec.Device{Name: id, ContainerEdits: edits}, c.gpus), id)
			}
		})
	}
}
