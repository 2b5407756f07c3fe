package dra

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/claim"
)

func TestDevicesAreDescribedAsNVIDIAsDriverDoes(t *testing.T) {
	inv := &inventory.Inventory{Driver: driver.Driver{Version: "615.71.09"}, CUDAVersion: "13.4"}
	gpu := &device.GPU{UUID: "GPU-a", Model: "NVIDIA L40S", Brand: "nvidiartx", Arch: "8.9", MemoryBytes: 5, AddressingMode: "HMM"}
	versions := map[string]string{"driverVersion": "615.71.9", "cudaDriverVersion": "13.4.0", "cudaComputeCapability": "8.9.0"}
	require.Equal(t, claim.Device{
		Name: "gpu-3", MemoryBytes: 5, Versions: versions,
		Texts: map[string]string{"type": "gpu", "uuid": "GPU-a", "productName": "NVIDIA L40S", "brand": "NvidiaRTX", "architecture": "Ada Lovelace", "addressingMode": "HMM"},
	}, describe(device.Device{GPU: gpu}, 3, inv))

	mig := &device.MIGDevice{
		UUID: "MIG-b", Profile: "2g.10gb+me", MemoryBytes: 2, Multiprocessors: 28, Engines: map[string]int{"copy": 2, "jpeg": 1},
		Placement: &device.Placement{ProfileID: 14, Start: 4, Size: 2},
	}
	require.Equal(t, claim.Device{
		Name: "gpu-0-mig-2g10gb-me-14-4", MemoryBytes: 2, Versions: map[string]string{},
		Texts: map[string]string{"type": "mig", "uuid": "MIG-b", "parentUUID": "GPU-a", "profile": "2g.10gb+me"},
		Counts: map[string]int{
			"multiprocessors": 28, "copyEngines": 2, "decoders": 0, "encoders": 0, "jpegEngines": 1, "ofaEngines": 0, "memorySlice4": 1, "memorySlice5": 1,
		},
	}, describe(device.Device{GPU: &device.GPU{UUID: "GPU-a"}, MIG: mig}, 0, &inventory.Inventory{}))
}

func TestGPUsKeepTheirNumbers(t *testing.T) {
	a, b, gone := uuidOf("GPU", 0), uuidOf("GPU", 1), uuidOf("GPU", 9)
	holdsGone := []claim.Record{{Holdings: []claim.Holding{{GPU: gone}}}}
	for _, c := range []struct {
		name           string
		stored, wanted map[string]int
		records        []claim.Record
	}{
		{"new GPUs get their minors", nil, map[string]int{a: 0, b: 1}, nil},
		{"known ones ignore their minors", map[string]int{a: 1, b: 0}, map[string]int{a: 1, b: 0}, nil},
		{"an absent one is remembered", map[string]int{gone: 5}, map[string]int{a: 0, b: 1, gone: 5}, nil},
		{"a replacement takes over the number", map[string]int{gone: 0}, map[string]int{a: 0, b: 1}, nil},
		{"unless a claim names it", map[string]int{gone: 0}, map[string]int{a: 2, b: 1, gone: 0}, holdsGone},
	} {
		t.Run(c.name, func(t *testing.T) {
			require.Equal(t, c.wanted, assignNumbers(c.stored, gpusWithMinors(0, 1), c.records))
		})
	}
}

func TestDamagedNumbersOfferNothing(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0))
	fixture.File(t, string(b.config.Records)+"/"+numbersFile, `{"format": 2}`)
	require.Empty(t, b.offered())
	require.ErrorContains(t, b.try("a", whole("gpu-0")), "drain the node, and remove the file")
}

func TestWhatADevicePluginHasIsNotOffered(t *testing.T) {
	first, second, mig := "gpu-0:none", "gpu-1-mig-1g2gb-19-0:none", "gpu-1-mig-1g2gb-19-1:none"
	for _, c := range []struct {
		name                  string
		offered, held, wanted []string
	}{
		{"other hardware takes nothing", nil, nil, []string{first, second, mig}},
		{"a GPU", []string{uuidOf("GPU", 0)}, nil, []string{second, mig}},
		{"a replica", []string{uuidOf("GPU", 0) + "::3"}, nil, []string{second, mig}},
		{"a MIG device", []string{uuidOf("MIG", 0)}, nil, []string{first, mig}},
		{"a GPU with its MIG devices", []string{uuidOf("GPU", 1)}, nil, []string{first}},
		{"an id that could be any GPU", []string{"nvidia0"}, nil, nil},
		{"a GPU that a pod still holds", nil, []string{uuidOf("GPU", 0)}, []string{second, mig}},
	} {
		t.Run(c.name, func(t *testing.T) {
			gpus := gpusWithMinors(0, 1)
			gpus[1] = withMIG(gpus[1], 0, 1)
			b := newBed(t, claim.Options{}, gpus)
			b.pluginHas(c.offered, c.held)
			require.Equal(t, c.wanted, b.offered())
		})
	}
}

func TestPrepareSeesAPluginBeforeTheOfferDoes(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0))
	b.pluginHas(nil, []string{uuidOf("GPU", 0)})
	require.ErrorContains(t, b.try("a", whole("gpu-0")), "a pod holds it through a device plugin")
	require.True(t, b.Update(b.observed).AwaitsPluginPods)
	b.observed.Ended = map[kubelet.Unit]bool{{Resource: "nvidia.com/gpu", ID: uuidOf("GPU", 0)}: true}
	require.Equal(t, []string{"gpu-0:none"}, b.offered())
	require.NoError(t, b.try("a", whole("gpu-0")))
}

func TestAnExcludedGPUIsNeitherOfferedNorPrepared(t *testing.T) {
	gpus := gpusWithMinors(0, 1)
	gpus[1] = withMIG(gpus[1], 0)
	b := newBed(t, claim.Options{}, gpus)
	b.observed.Excluded = map[string]bool{gpus[1].UUID: true}
	require.Equal(t, []string{"gpu-0:none"}, b.offered())
	require.ErrorContains(t, b.try("a", whole("gpu-1-mig-1g2gb-19-0")), "has been excluded")
}

func TestMIGIsSharedOnlyForScheduling(t *testing.T) {
	gpus := gpusWithMinors(0, 1)
	gpus[1] = withMIG(gpus[1], 0)
	require.Equal(t, []string{"gpu-0:enforced", "gpu-1-mig-1g2gb-19-0:none"}, newBed(t, claim.Options{Sharing: true}, gpus).offered())
	require.Equal(t, []string{"gpu-0:enforced", "gpu-1-mig-1g2gb-19-0:scheduling-only"}, newBed(t, claim.Options{Sharing: true, SchedulingOnly: true}, gpus).offered())
}
