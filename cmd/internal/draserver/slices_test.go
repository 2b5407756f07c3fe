package draserver

import (
	"io/fs"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
	"k8s.io/dynamic-resource-allocation/deviceattribute"

	"nvshim/internal/claim"
)

func TestDevicesAreDividedIntoSlices(t *testing.T) {
	devices := []claim.Device{
		{Name: "a", GPUName: "a", Shares: claim.NoShares, Fault: "Xid 79", Xid: "79"},
		{Name: "b", GPUName: "b", Shares: claim.NoShares, Fault: "it is gone", IsLost: true},
		{Name: "c1", GPUName: "c", Shares: claim.SchedulingOnly, Fault: "bad settings"},
		{Name: "c2", GPUName: "c", Shares: claim.SchedulingOnly},
		{Name: "c3", GPUName: "c", Shares: claim.SchedulingOnly},
	}
	summary := func(f features) (all [][]string) {
		for _, slice := range poolOf(devices, f, deviceattribute.WithFS(fstest.MapFS{})).Slices {
			var names []string
			for _, d := range slice.Devices {
				name := d.Name + " " + *d.Attributes[sharesAttribute].StringValue
				for _, taint := range d.Taints {
					name += " " + taint.Key + "=" + taint.Value
				}
				names = append(names, name)
			}
			all = append(all, names)
		}
		return all
	}
	require.Equal(t, [][]string{
		{"a none gpu.nvidia.com/xid=79"}, {"b none gpu.nvidia.com/gpu-lost="}, {"c1 scheduling-only gpu.nvidia.com/unhealthy="},
		{"c2 scheduling-only"}, {"c3 scheduling-only"},
	}, summary(features{taints: true, shares: true}))
	require.Equal(t, [][]string{{"c2 none", "c3 none"}}, summary(features{}))
}

func TestADeviceHasTheStandardAttributes(t *testing.T) {
	sysfs := fstest.MapFS{"bus/pci/devices/0000:65:00.0": {Mode: fs.ModeSymlink, Data: []byte("../../../devices/pci0000:64/0000:64:00.0/0000:65:00.0")}}
	attributes := attributesOf(claim.Device{BusID: "0000:65:00.0", NUMANode: new(1)}, deviceattribute.WithFS(sysfs))
	require.Equal(t, "0000:65:00.0", *attributes["resource.kubernetes.io/pciBusID"].StringValue)
	require.Equal(t, "pci0000:64", *attributes["resource.kubernetes.io/pcieRoot"].StringValue)
	require.EqualValues(t, 1, *attributes["resource.kubernetes.io/numaNode"].IntValue)
}

func TestSharedMemoryIsAWholeNumberOfSteps(t *testing.T) {
	memory := capacitiesOf(claim.Device{MemoryBytes: 5<<20 + 1, Shares: claim.Enforced})[memoryCapacity]
	require.Equal(t, []string{"5Mi", "5Mi"}, []string{memory.Value.String(), memory.RequestPolicy.Default.String()})
}
