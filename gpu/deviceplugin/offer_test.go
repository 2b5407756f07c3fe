package deviceplugin

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
)

// gpus returns GPUs named GPU-a, GPU-b and so on, with NVLinks between neighbours.
func gpus(count int) []device.GPU {
	all := make([]device.GPU, count)
	for i := range all {
		all[i] = device.GPU{Index: i, Minor: i, UUID: fmt.Sprintf("GPU-%c", 'a'+i), Model: "NVIDIA A100 (test)"}
		for j := range count {
			link := device.Link{To: j, PCIe: device.SameSystem}
			if j/4 == i/4 {
				link.PCIe = device.OneSwitch
			}
			if j == i^1 {
				link.NVLinks = 2
			}
			if j != i {
				all[i].Links = append(all[i].Links, link)
			}
		}
	}
	return all
}

func offerOf(config Config, all []device.GPU) *offer {
	return makeOffer(config, &inventory.Inventory{}, all, nil)
}

func (o *offer) ids(resource string) []string {
	var ids []string
	for _, d := range o.resources[resource] {
		ids = append(ids, d.id)
	}
	return ids
}

func shared(replicas int) Config {
	return Config{Sharing: []Sharing{{Name: GPUResource, Rename: GPUResource, Replicas: replicas}}, ListStrategies: []string{ListInEnv}}
}

func TestDevicesAreExcludedNamedAndShared(t *testing.T) {
	all := gpus(5)
	all[0].Model = "Tesla T4"
	all[4].MIGEnabled, all[4].MIG = true, []device.MIGDevice{
		{UUID: "MIG-a", Profile: "1g.5gb"}, {Index: 1, UUID: "MIG-b", Profile: "1g.5gb+me"}, {Index: 2, UUID: "MIG-c", Profile: "1c.2g.10gb"}, {Index: 3, UUID: "MIG-d", Profile: "1g.5gb"},
	}
	o := offerOf(Config{
		MIGStrategy: MIGMixed,
		Exclude:     []string{"1", "4:3", "GPU-elsewhere"},
		GPUNames:    []Naming{{Pattern: "T4", Name: "nvidia.com/t4"}},
		MIGNames:    []Naming{{Pattern: "1g.5gb", Name: "nvidia.com/small"}},
		Sharing:     []Sharing{{Name: GPUResource, Rename: GPUResource + ".shared", Replicas: 2, Count: 1}},
	}, all)
	actual := map[string]string{}
	for resource := range o.resources {
		actual[strings.TrimPrefix(resource, resourcePrefix)] = strings.Join(o.ids(resource), " ")
	}
	require.Equal(t, map[string]string{"t4": "GPU-a", "gpu.shared": "GPU-c::0 GPU-c::1", "gpu": "GPU-d", "small": "MIG-a", "mig-1g.5gb.me": "MIG-b"}, actual)
	require.Len(t, o.warnings, 2)
	require.Equal(t, "NVIDIA-A100-test-SHARED", labelsOf(offerOf(shared(2), gpus(1)), MIGNone, "")["gpu.product"])
}

func TestWholeGPUsArePreferredByLinksThenByPCIe(t *testing.T) {
	o := offerOf(Config{}, gpus(8))
	for _, c := range []struct {
		available, required string
		size                int
		expected            string
	}{
		{"a b c e f", "", 1, "c"},
		{"a c d e", "", 2, "c d"},
		{"a c e", "", 2, "a c"},
		{"a b c d e f", "e", 2, "e f"},
		{"a b e f g h", "", 4, "e f g h"},
		{"a unknown", "", 2, "a"},
	} {
		ids := func(letters string) []string {
			return strings.Fields(strings.ReplaceAll(" "+letters, " ", " GPU-"))[:len(strings.Fields(letters))]
		}
		require.ElementsMatch(t, ids(c.expected), o.prefer(GPUResource, ids(c.available), ids(c.required), c.size, false), c)
	}
}

func TestReplicasAreSpreadOrPacked(t *testing.T) {
	o := offerOf(shared(3), gpus(2))
	available := o.ids(GPUResource)[1:]
	require.Equal(t, []string{"GPU-b::0"}, o.prefer(GPUResource, available, nil, 1, false))
	require.Equal(t, []string{"GPU-a::1"}, o.prefer(GPUResource, available, nil, 1, true))
	require.Equal(t, []string{"GPU-a::1", "GPU-b::0"}, o.prefer(GPUResource, available, nil, 2, true))
}

func TestReplicasOfOneGPUAreAllocatedOnce(t *testing.T) {
	a := allocator{config: shared(2)}
	o := offerOf(a.config, gpus(2))
	answer, err := a.allocate(o, GPUResource, []string{"GPU-b::0", "GPU-b::1"})
	require.NoError(t, err)
	require.Equal(t, "GPU-b", answer.GetEnvs()["NVIDIA_VISIBLE_DEVICES"])
	for _, id := range []string{"GPU-b", "GPU-b::2"} {
		_, err = a.allocate(o, GPUResource, []string{id})
		require.ErrorContains(t, err, "unknown device")
	}
	a.config.OnePerContainer = true
	_, err = a.allocate(o, GPUResource, []string{"GPU-a::0", "GPU-b::1"})
	require.ErrorContains(t, err, "request 1")
}

func TestAHealthFileOfFormat1IsReadAndAnotherRefused(t *testing.T) {
	path := t.TempDir() + "/health.json"
	fixture.File(t, path, `{"format":1,"faults":{"GPU-z":{"reason":"Xid 79","since":"2026-01-02T03:04:05Z","gpu":{"index":1,"uuid":"GPU-z","minor":3}}}}`)
	h, err := loadHealth(path, time.Minute)
	require.NoError(t, err)
	h.review(&inventory.Inventory{Begun: inventory.Now(), GPUs: append(gpus(1), device.GPU{Index: 1, Fault: "lost"})})
	listed, faults := h.gpus()
	require.Len(t, listed, 2)
	require.Equal(t, map[string]string{"GPU-z": "Xid 79"}, faults)

	h.review(&inventory.Inventory{Begun: inventory.Now(), GPUs: gpus(1)})
	listed, _ = h.gpus()
	require.Len(t, listed, 1, "it was taken out of the machine")

	for _, content := range []string{`{"format":2}`, `{"format":`} {
		fixture.File(t, path, content)
		_, err = loadHealth(path, time.Minute)
		require.ErrorContains(t, err, "remove it to forget")
	}
}

func BenchmarkAnswers(b *testing.B) {
	root := b.TempDir()
	require.NoError(b, os.MkdirAll(root+"/proc/driver/nvidia", 0o755))
	require.NoError(b, os.Mkdir(root+"/dev", 0o755))
	require.NoError(b, os.WriteFile(root+"/proc/devices", []byte("195 nvidia\n510 nvidia-uvm\n"), 0o600))
	require.NoError(b, os.WriteFile(root+"/proc/driver/nvidia/params", []byte("DeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 384\n"), 0o600))
	replicas, whole := offerOf(shared(48), gpus(16)), offerOf(Config{}, gpus(16))
	for name, c := range map[string]struct {
		offer *offer
		size  int
	}{"prefer 8 of 16 GPUs": {whole, 8}, "prefer 16 of 768 replicas": {replicas, 16}, "prefer all 768 replicas": {replicas, 768}} {
		b.Run(name, func(b *testing.B) {
			for available := c.offer.ids(GPUResource); b.Loop(); {
				require.Len(b, c.offer.prefer(GPUResource, slices.Clone(available), nil, c.size, false), c.size)
			}
		})
	}
	b.Run("allocate all 768 replicas", func(b *testing.B) {
		if os.Geteuid() != 0 {
			b.Skip("making device nodes needs root")
		}
		a := allocator{config: shared(48), kernel: kernel.Root(root)}
		a.config.PassDeviceSpecs = true
		for ids := replicas.ids(GPUResource); b.Loop(); {
			answer, err := a.allocate(replicas, GPUResource, ids)
			require.NoError(b, err)
			require.Len(b, answer.GetDevices(), 3+16)
		}
	})
}

func TestEachRelapseDoublesTheTimeOut(t *testing.T) {
	h, err := loadHealth(t.TempDir()+"/health.json", time.Minute)
	require.NoError(t, err)
	returnsAfter := func(elapsed time.Duration) bool {
		h.review(&inventory.Inventory{Begun: inventory.Now() + int64(elapsed), GPUs: gpus(1)})
		return len(h.faults) == 0
	}
	require.True(t, returnsAfter(0))
	for _, quiet := range []time.Duration{time.Minute, 2 * time.Minute, 4 * time.Minute} {
		require.True(t, h.takeOut("GPU-a", "Xid 48"))
		require.False(t, returnsAfter(quiet*3/4))
		require.True(t, returnsAfter(quiet+time.Second))
	}
}
