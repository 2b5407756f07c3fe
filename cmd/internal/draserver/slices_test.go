package draserver

import (
	"fmt"
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
	"k8s.io/dynamic-resource-allocation/deviceattribute"

	"nvshim/internal/claim"
)

func TestWhatTheClusterLacksIsLeftOut(t *testing.T) {
	devices := []claim.Device{
		{Name: "a", Shares: claim.NoShares, Fault: "Xid 79", Xid: "79"},
		{Name: "b", Shares: claim.NoShares, Fault: "it is gone", IsLost: true},
		{Name: "c", Shares: claim.SchedulingOnly, Fault: "bad settings"},
		{Name: "d", Shares: claim.Enforced},
	}
	summary := func(f features) (lines []string) {
		for _, d := range poolOf(devices, f, deviceattribute.WithFS(fstest.MapFS{})).Slices[0].Devices {
			line := d.Name + " " + *d.Attributes[sharesAttribute].StringValue
			for _, taint := range d.Taints {
				line += " " + taint.Key + "=" + taint.Value
			}
			lines = append(lines, line)
		}
		return lines
	}
	require.Equal(t, []string{"a none gpu.nvidia.com/xid=79", "b none gpu.nvidia.com/gpu-lost=", "c scheduling-only gpu.nvidia.com/unhealthy=", "d enforced"},
		summary(features{taints: true, shares: true}))
	require.Equal(t, []string{"d none"}, summary(features{}))
}

func TestSlicesArePaddedOnlyWhereTheSchedulerNeedsIt(t *testing.T) {
	for _, c := range []struct {
		name     string
		count    int
		shares   claim.Shares
		confuses bool
		sizes    []int
	}{
		{"no device", 0, claim.NoShares, true, nil},
		{"a sound scheduler", 70, claim.Enforced, false, []int{64, 6}},
		{"whole devices in one slice", 56, claim.NoShares, true, []int{56}},
		{"whole devices in several", 70, claim.NoShares, true, []int{64, 64, 38}},
		{"shared devices", 8, claim.Enforced, true, []int{40}},
	} {
		t.Run(c.name, func(t *testing.T) {
			var devices []claim.Device
			for i := range c.count {
				devices = append(devices, claim.Device{Name: fmt.Sprint("gpu-", i), MemoryBytes: uint64(1+i%3) << 30, Shares: c.shares})
			}
			var sizes []int
			names := map[string]bool{}
			for _, slice := range poolOf(devices, features{shares: true, confusesDevices: c.confuses}, deviceattribute.WithFS(fstest.MapFS{})).Slices {
				sizes = append(sizes, len(slice.Devices))
				for _, d := range slice.Devices {
					require.False(t, names[d.Name], "%s appears twice", d.Name)
					names[d.Name] = true
					if memory := d.Capacity[memoryCapacity].Value; strings.HasPrefix(d.Name, "padding") {
						require.Equal(t, "3Gi", memory.String())
					}
				}
			}
			require.Equal(t, c.sizes, sizes)
		})
	}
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
