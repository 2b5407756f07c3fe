package deviceplugin

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
)

// limitedOffer shares two GPUs of 16 GiB, on a host that can limit their memory until change is applied to the second.
func limitedOffer(t *testing.T, sharing Sharing, change func(*device.GPU)) *offer {
	t.Helper()
	root := t.TempDir()
	fixture.File(t, root+"/sys/fs/cgroup/cgroup.controllers", "dmem\n")
	fixture.File(t, root+"/proc/driver/nvidia/params", "")
	all := gpus(2)
	for i := range all {
		all[i].MemoryBytes, all[i].Persistent = 16<<30, new(true)
	}
	change(&all[1])
	state := stateOf(all)
	state.Inventory.LimitsMemory = true
	sharing.Name, sharing.Rename = GPUResource, GPUResource+".shared"
	config := Config{MIGStrategy: MIGSingle, ListStrategies: []string{ListInEnv}, Sharing: []Sharing{sharing}}
	return allocator{config: config, kernel: kernel.Root(root)}.offer(state)
}

func TestWhichDevicesAreOfferedAsReplicasWithMemory(t *testing.T) {
	const first, both = "GPU-a::0-8192 GPU-a::1-8192", "GPU-a::0-8192 GPU-a::1-8192 GPU-b::0-8192 GPU-b::1-8192"
	forgetful := func(gpu *device.GPU) { gpu.Persistent = new(false) }
	small := func(gpu *device.GPU) { gpu.MemoryBytes = 15 << 30 }
	split := func(bytes uint64) func(*device.GPU) {
		return func(gpu *device.GPU) {
			gpu.MIGEnabled, gpu.MIG = true, []device.MIGDevice{{UUID: "MIG-a", MemoryBytes: bytes}}
		}
	}
	for _, c := range []struct {
		claim, fallback               string
		change                        func(*device.GPU)
		shared, whole, label, refusal string
	}{
		{claim: "replicas may fill a GPU", change: func(*device.GPU) {}, shared: both, label: "enforced"},
		{claim: "they may not overfill it", fallback: FallbackSchedulingOnly, change: small, shared: first, label: "enforced", refusal: "set memory to 7680Mi or less"},
		{claim: "nor a MIG device", fallback: FallbackSchedulingOnly, change: split(4 << 30), shared: first, label: "enforced", refusal: "its 4096 MiB are less"},
		{claim: "a limit must be enforceable", change: forgetful, shared: first, label: "enforced", refusal: "GPU 1 is not in persistence mode"},
		{claim: "that of a MIG device is not", change: split(16 << 30), shared: first, label: "enforced", refusal: "GPU 1 is in MIG mode"},
		{claim: "the GPU can stay whole", fallback: FallbackWhole, change: forgetful, shared: first, whole: "GPU-b", label: "enforced"},
		{claim: "or do without the limit", fallback: FallbackSchedulingOnly, change: forgetful, shared: both, label: "scheduling-only"},
	} {
		t.Run(c.claim, func(t *testing.T) {
			o := limitedOffer(t, Sharing{Replicas: 2, Memory: 8 << 30, Fallback: c.fallback}, c.change)
			require.Equal(t, []string{c.shared, c.whole}, []string{o.summary()["gpu.shared"], o.summary()["gpu"]})
			require.Subset(t, labelsOf(o, MIGSingle, ""), labels{"gpu.memory-limit": c.label, "gpu.replica-memory": "8192"})
			if c.refusal == "" {
				require.Empty(t, o.refusals)
			} else {
				require.ErrorContains(t, errors.Join(o.refusals...), c.refusal)
			}
		})
	}
}

func TestAnAnswerAddsUpTheReplicasThatHaveALimit(t *testing.T) {
	o := limitedOffer(t, Sharing{Replicas: 4, Memory: 1 << 30, Fallback: FallbackSchedulingOnly}, func(gpu *device.GPU) { gpu.Persistent = nil })
	answer, err := o.allocator.allocate(o, GPUResource+".shared", []string{"GPU-a::0-1024", "GPU-b::0-1024", "GPU-a::3-1024"})
	require.NoError(t, err)
	require.Equal(t, map[string]string{"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b", "NVSHIM_ALLOCATED_MEMORY": "GPU-a=2048"}, answer.GetEnvs())

	answer, err = o.allocator.allocate(o, GPUResource+".shared", []string{"GPU-b::0-1024"})
	require.NoError(t, err)
	require.Equal(t, map[string]string{"NVIDIA_VISIBLE_DEVICES": "GPU-b"}, answer.GetEnvs())
	require.Empty(t, answer.GetMounts())
}

func TestReplicasWithMemoryComeFromAsFewGPUsAsPossible(t *testing.T) {
	o := limitedOffer(t, Sharing{Replicas: 4, Memory: 1 << 20}, func(*device.GPU) {})
	ids := func(short string) (ids []string) {
		for id := range strings.FieldsSeq(short) {
			ids = append(ids, fmt.Sprintf("GPU-%c::%c-1", id[0], id[1]))
		}
		return ids
	}
	for _, c := range []struct {
		required, expected string
		pack               bool
	}{
		{expected: "b0 b1"},
		{expected: "a2 a3", pack: true},
		{expected: "b0 b1 b2", pack: true},
		{expected: "b0 b1 b2 a2"},
		{required: "a3", expected: "a3 a2"},
	} {
		expected := ids(c.expected)
		require.Equal(t, expected, o.prefer(GPUResource+".shared", ids("a2 a3 b0 b1 b2"), ids(c.required), len(expected), c.pack))
	}
}

func TestAGPUWaitsForThePodsThatHaveAnotherMemory(t *testing.T) {
	o := limitedOffer(t, Sharing{Replicas: 4, Memory: 4 << 30}, func(*device.GPU) {})
	o.withhold(heldIDs{kubelet.Unit{Resource: GPUResource + ".shared", ID: "GPU-a::0-8192"}: true})
	for _, u := range o.resources[GPUResource+".shared"] {
		require.Equal(t, u.UUID() == "GPU-b", u.healthy, u.id)
	}
}

func TestTheLongestListWithMemoryFitsKubeletsMessage(t *testing.T) {
	// As many replicas as this have room only on a GPU of more than a TiB.
	longest := unit{Device: device.Device{GPU: &device.GPU{UUID: fmt.Sprint("GPU-", strings.Repeat("f", 36)), NUMANode: new(1023)}}, memory: 100 << 20}
	longest.id = longest.replicaID(MaxUnits)
	require.LessOrEqual(t, proto.Size(listOf(slices.Repeat([]unit{longest}, MaxUnits))), 4<<20)
}
