package grant

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request"
)

var (
	whole = device.GPU{Index: 0, UUID: "GPU-aa1", Minor: 2, BusID: "0000:3b:00.0"}
	lost  = device.GPU{Index: 1, Fault: "GPU is lost"}
	split = device.GPU{Index: 2, UUID: "GPU-aa2", Minor: 0, BusID: "0001:af:00.0", MIGEnabled: true, MIG: []device.MIGDevice{
		{Index: 0, UUID: "MIG-b1", GPUInstance: 3}, {Index: 1, UUID: "MIG-c2", GPUInstance: 5, ComputeInstance: 1},
	}}
)

// decide returns the UUIDs of what is granted, GPUs and MIG devices alike.
func decide(req request.Request, gpus ...device.GPU) ([]string, error) {
	req.Source = "X"
	grant, err := Decide(req, &inventory.Inventory{GPUs: gpus}, Policy{})
	var uuids []string
	for _, gpu := range grant.GPUs {
		uuids = append(uuids, gpu.UUID)
		for _, mig := range gpu.MIG {
			uuids = append(uuids, mig.UUID)
		}
	}
	return uuids, err
}

func ids(list string) request.Request {
	return request.Request{IDs: strings.Fields(list)}
}

func TestEachSpellingNamesOneDevice(t *testing.T) {
	for _, c := range []struct{ name, spellings, granted string }{
		{"a GPU by index, UUID or address", "0 00 gpu0 GPU-aa1 gpu-AA1 0000:3b:00.0 00000000:3B:00.0 0:3b:0", "GPU-aa1"},
		{"a GPU in MIG mode comes without its MIG devices", "2 1:af:00.0", "GPU-aa2"},
		{"a MIG device comes with its GPU", "2:1 02:01 mig2:1 MIG-c2 mig-C MIG-GPU-aa2/5/1", "GPU-aa2 MIG-c2"},
	} {
		t.Run(c.name, func(t *testing.T) {
			for _, list := range append(strings.Fields(c.spellings), c.spellings) {
				granted, err := decide(ids(list), whole, lost, split)
				require.NoError(t, err, list)
				require.Equal(t, strings.Fields(c.granted), granted, list)
			}
		})
	}
}

func TestOneBadIDRefusesTheWholeRequest(t *testing.T) {
	for _, c := range []struct{ name, ids, message string }{
		{"the error lists the choices", "3", `unknown GPU "3" in X: use "all", "none", or an index or UUID from 0 (GPU-aa1), 2 (GPU-aa2), 2:0 (MIG-b1), 2:1 (MIG-c2)`},
		{"a prefix must be unique", "GPU-aa", `ambiguous GPU "GPU-aa" in X: write more of GPU-aa1 or GPU-aa2`},
		{"the id is quoted", "0\n1", `unknown GPU "0\n1"`},
		{"a lost GPU is not usable", "1 1:0", "GPU 1 is not usable (GPU is lost)"},
		{"a near miss names no GPU", "GPU- aa1 GPU-aa11 +0 0x0 af:00.0 0000:3b:00.1 0000:af:00.0", "unknown"},
		{"a near miss names no MIG device", "MIG- 0:0 2: 2:2 MIG-GPU-aa2/5/0", "unknown"},
	} {
		t.Run(c.name, func(t *testing.T) {
			for id := range strings.SplitSeq(c.ids, " ") {
				granted, err := decide(request.Request{IDs: []string{"0", id}}, whole, lost, split)
				require.ErrorContains(t, err, c.message, id)
				require.Empty(t, granted)
			}
		})
	}
}

func TestAllIsEveryUsableDeviceAndNeedsOne(t *testing.T) {
	granted, err := decide(request.Request{All: true}, whole, lost, split)
	require.NoError(t, err)
	require.Equal(t, []string{"GPU-aa1", "GPU-aa2", "MIG-b1", "MIG-c2"}, granted)
	_, err = decide(request.Request{All: true}, lost)
	require.ErrorContains(t, err, "no usable one")
}

func TestAGrantIsExactlyWhatWasNamed(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		var gpus []device.GPU
		var req request.Request
		var named []string
		name := func(granted []string, spellings ...string) {
			if random.IntN(3) == 0 {
				req.IDs, named = append(req.IDs, spellings[random.IntN(len(spellings))]), append(named, granted...)
			}
		}
		for index, minor := range random.Perm(1 + random.IntN(12)) {
			gpu := device.GPU{Index: index, Minor: minor, UUID: fmt.Sprintf("GPU-%016x", random.Uint64()), BusID: fmt.Sprintf("0000:%02x:00.0", 7*minor)}
			name([]string{gpu.UUID}, fmt.Sprint(index), strings.ToUpper(gpu.UUID), gpu.UUID[:16], "0000"+gpu.BusID)
			for i := range random.IntN(3) {
				mig := device.MIGDevice{Index: i, GPUInstance: i, UUID: fmt.Sprintf("MIG-%016x", random.Uint64())}
				gpu.MIG = append(gpu.MIG, mig)
				name([]string{gpu.UUID, mig.UUID}, fmt.Sprint(index, ":", i), mig.UUID, mig.UUID[:16])
			}
			gpus = append(gpus, gpu)
		}
		random.Shuffle(len(req.IDs), func(i, j int) { req.IDs[i], req.IDs[j] = req.IDs[j], req.IDs[i] })

		granted, err := decide(req, gpus...)
		require.NoError(t, err)
		slices.Sort(named)
		require.ElementsMatch(t, slices.Compact(named), granted, req.IDs)
	}
}

func TestAnAllocationCountsBeforeTheNodesInTheSpec(t *testing.T) {
	live := split
	live.MIG = []device.MIGDevice{{UUID: "MIG-a", CapabilityMinors: []uint32{21, 22}}, {Index: 1, UUID: "MIG-b", CapabilityMinors: []uint32{30, 31}}}
	for _, c := range []struct {
		name, allocated, granted, failure string
		minor                             uint32
	}{
		{name: "without UUIDs, the nodes name the devices", granted: "GPU-aa2 MIG-a"},
		{name: "a node of no GPU fails", minor: 7, failure: "/dev/nvidia7 of X is not a usable GPU"},
		{name: "another MIG device's nodes give way", allocated: "MIG-b", granted: "GPU-aa2 MIG-b"},
		{name: "another GPU's node gives way", allocated: "GPU-aa1", granted: "GPU-aa1"},
		{name: "a device that is gone fails", allocated: "MIG-c", failure: "no longer a usable device"},
	} {
		t.Run(c.name, func(t *testing.T) {
			granted, err := decide(request.Request{Allocated: strings.Fields(c.allocated), Minors: []uint32{c.minor}, CapabilityMinors: []uint32{21, 22}}, whole, live)
			if c.failure != "" {
				require.ErrorContains(t, err, c.failure)
				return
			}
			require.NoError(t, err)
			require.Equal(t, strings.Fields(c.granted), granted)
		})
	}
}
