package request

import (
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	gpuA = "GPU-aaaaaaaa-0000-0000-0000-000000000000"
	gpuB = "GPU-bbbbbbbb-0000-0000-0000-000000000000"
)

func TestWhatAnAllocationHolds(t *testing.T) {
	const resource = "nvidia.com/gpu"
	for _, c := range []struct {
		name       string
		answers    []Answer
		ids, uuids []string
		byCDI      bool
	}{
		{
			name:    "kubelet's ids count, and not the indices in the answer",
			answers: []Answer{{Resource: resource, DeviceIDs: []string{gpuB, gpuA}, Env: []string{devices + "5,6"}}},
			ids:     []string{gpuA, gpuB}, uuids: []string{gpuA, gpuB},
		},
		{
			name:    "two replicas are one device",
			answers: []Answer{{Resource: resource + ".shared", DeviceIDs: []string{gpuA + "::3", gpuA + "::7"}}},
			ids:     []string{gpuA}, uuids: []string{gpuA},
		},
		{
			name:    "an answer in CDI names alone is an allocation",
			answers: []Answer{{Resource: "example.com/gpu", DeviceIDs: []string{gpuA}, CDIDevices: []string{"k8s.device-plugin.nvidia.com/gpu=0"}}},
			ids:     []string{gpuA}, uuids: []string{gpuA}, byCDI: true,
		},
		{
			name:    "a plugin that makes up its ids is taken by its answer",
			answers: []Answer{{Resource: "example.com/share", DeviceIDs: []string{"share-17"}, Env: []string{devices + gpuB}}},
			ids:     []string{gpuB}, uuids: []string{gpuB},
		},
		{
			name: "a second plugin's index comes beside the UUIDs",
			answers: []Answer{
				{Resource: resource, DeviceIDs: []string{gpuA}},
				{Resource: "example.com/share", DeviceIDs: []string{"share-17"}, Env: []string{devices + "3"}},
			},
			ids: []string{gpuA, "3"}, uuids: []string{gpuA},
		},
		{
			name:    "another vendor's device is no GPU, even if its id looks like one",
			answers: []Answer{{Resource: "example.com/npu", DeviceIDs: []string{gpuA}, CDIDevices: []string{"example.com/npu=0"}}},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			a := NewAllocation(c.answers)
			require.Equal(t, c.ids, a.IDs)
			require.Equal(t, c.uuids, a.UUIDs)
			require.Equal(t, c.byCDI, a.ByCDI)
		})
	}
}

func TestWhatAPluginAddedIsNotThePodsRequest(t *testing.T) {
	answer := Answer{
		Env: []string{devices + "1", IMEXVariable + "=0"}, Mounts: mountsOf("/dev/null", "1"),
		Annotations: map[string]string{"cdi.k8s.io/plugin": "nvidia.com/gpu=1"},
	}
	spec := specWith(answer.Env...)
	spec.Mounts, spec.Annotations = answer.Mounts, answer.Annotations
	own := func() Sources {
		sources, err := Read(spec, nil)
		require.NoError(t, err)
		return sources.Without(NewAllocation([]Answer{answer}))
	}
	require.False(t, own().Asks())
	require.Empty(t, own().Variable.Channels)

	spec.Process.Env, spec.Mounts = []string{devices + "1,2"}, mountsOf("/dev/null", "1", "3")
	require.Equal(t, []string{"1", "2"}, own().Variable.IDs)
	require.Equal(t, []string{"3"}, own().Mounts.IDs)
}
