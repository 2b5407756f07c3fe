package deviceplugin

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/monitor"
)

// gpus returns GPUs named GPU-a, GPU-b and so on, with NVLinks between neighbours.
func gpus(count int) []device.GPU {
	all := make([]device.GPU, count)
	for i := range all {
		all[i] = device.GPU{Index: i, Minor: i, UUID: fmt.Sprintf("GPU-%c", 'a'+i), BusID: fmt.Sprintf("0000:4%x:00.0", i), Model: "NVIDIA A100 (test)"}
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

func stateOf(all []device.GPU) monitor.State {
	return monitor.State{Inventory: &inventory.Inventory{GPUs: all}, GPUs: all}
}

func offerOf(config Config, all []device.GPU) *offer {
	return makeOffer(config, stateOf(all))
}

func (o *offer) ids(resource string) []string {
	var ids []string
	for _, d := range o.resources[resource] {
		ids = append(ids, d.id)
	}
	return ids
}

// shared returns a config that shares every GPU, unless replicas is 0.
func shared(replicas int) Config {
	config := Config{ListStrategies: []string{ListInEnv}}
	if replicas > 0 {
		config.Sharing = []Sharing{{Name: GPUResource, Rename: GPUResource, Replicas: replicas}}
	}
	return config
}

// summary lists the ids of each resource, by its name without the prefix.
func (o *offer) summary() map[string]string {
	summary := map[string]string{}
	for resource := range o.resources {
		summary[strings.TrimPrefix(resource, resourcePrefix)] = strings.Join(o.ids(resource), " ")
	}
	return summary
}

func TestDevicesAreExcludedNamedAndShared(t *testing.T) {
	all := gpus(5)
	all[0].Model = "Tesla T4"
	all[4].MIGEnabled, all[4].MIG = true, []device.MIGDevice{
		{UUID: "MIG-a", Profile: "1g.5gb"},
		{Index: 1, UUID: "MIG-b", Profile: "1g.5gb+me"},
		{Index: 2, UUID: "MIG-c", Profile: "1c.2g.10gb"},
		{Index: 3, UUID: "MIG-d", Profile: "1g.5gb"},
	}
	o := offerOf(Config{
		MIGStrategy: MIGMixed,
		Exclude:     []string{"1", "4:3", "GPU-ff"},
		GPUNames:    []Naming{{Pattern: "T4", Name: "nvidia.com/t4"}},
		MIGNames:    []Naming{{Pattern: "1g.5gb", Name: "nvidia.com/small"}},
		Sharing:     []Sharing{{Name: GPUResource, Rename: GPUResource + ".shared", Replicas: 2, Count: 1}},
	}, all)
	require.Equal(t, map[string]string{
		"t4": "GPU-a", "gpu.shared": "GPU-c::0 GPU-c::1", "gpu": "GPU-d", "small": "MIG-a", "mig-1g.5gb.me": "MIG-b",
	}, o.summary())
	require.Len(t, o.warnings, 2)
	require.Equal(t, "NVIDIA-A100-test-SHARED", labelsOf(offerOf(shared(2), gpus(1)), MIGNone, "")["gpu.product"])
}

func TestNoRestrictionIsDropped(t *testing.T) {
	all := gpus(3)
	all[0].UUID, all[1].UUID, all[1].Model = "GPU-aa", "GPU-ab", "Tesla T4"
	all[2].MIGEnabled, all[2].MIG = true, []device.MIGDevice{{UUID: "MIG-a", Profile: "1g.5gb"}}
	named := func(pattern, name string) Naming {
		return Naming{Pattern: pattern, Name: resourcePrefix + name, Source: "line 7"}
	}
	type resources = map[string]string
	for _, c := range []struct {
		claim            string
		config           Config
		offered          resources
		warning, refusal string
	}{
		{
			claim: "a PCI address needs no domain", config: Config{Exclude: []string{"41:00.0"}},
			offered: resources{"gpu": "GPU-aa GPU-c"},
		},
		{
			claim: "the start of two UUIDs excludes both", config: Config{Exclude: []string{"GPU-a"}},
			offered: resources{"gpu": "GPU-c"},
		},
		{
			claim: "an excluded MIG device is not offered within its GPU", config: Config{Exclude: []string{"2:0"}},
			offered: resources{"gpu": "GPU-aa GPU-ab"}, warning: "holds an excluded MIG device",
		},
		{
			claim: "another node's id costs nothing", config: Config{Exclude: []string{"7"}},
			offered: resources{"gpu": "GPU-aa GPU-ab GPU-c"}, warning: `the exclusion "7" names no working device`,
		},
		{
			claim: "a pattern ignores case", config: Config{GPUNames: []Naming{named("t4", "t4")}},
			offered: resources{"gpu": "GPU-aa GPU-c", "t4": "GPU-ab"},
		},
		{
			claim:   "a pattern that matches nothing holds back the GPUs that it may have meant",
			config:  Config{GPUNames: []Naming{named("T4", "t4"), named("A10O", "a100")}},
			offered: resources{"t4": "GPU-ab"}, refusal: `line 7: "A10O" matches no device of this node, so the devices that are "NVIDIA A100 (test)"`,
		},
		{
			claim:   "another node's pattern costs nothing if every GPU has a name",
			config:  Config{GPUNames: []Naming{named("H100", "h100"), named("*", "gpu")}},
			offered: resources{"gpu": "GPU-aa GPU-ab GPU-c"}, warning: `line 7: "H100" matches no device`,
		},
		{
			claim:   "a MIG pattern that matches nothing keeps MIG devices out of nvidia.com/gpu",
			config:  Config{MIGStrategy: MIGSingle, MIGNames: []Naming{named("1g.5g", "small")}},
			offered: resources{"gpu": "GPU-aa GPU-ab"}, refusal: `the devices that are "1g.5gb" are not offered`,
		},
		{
			claim:   "a MIG pattern for another layout leaves each profile its own name",
			config:  Config{MIGStrategy: MIGMixed, MIGNames: []Naming{named("3g.*", "large")}},
			offered: resources{"gpu": "GPU-aa GPU-ab", "mig-1g.5gb": "MIG-a"}, warning: `"3g.*" matches no device`,
		},
		{
			claim:   "a MIG pattern without an instance at the moment holds nothing back",
			config:  Config{MIGStrategy: MIGSingle, MIGNames: []Naming{named("3g.*", "large")}},
			offered: resources{"gpu": "GPU-aa GPU-ab MIG-a"}, warning: `"3g.*" matches no device`,
		},
		{
			claim:   "ids that this node lacks share nothing",
			config:  Config{Sharing: []Sharing{{Name: GPUResource, Rename: GPUResource, Replicas: 2, IDs: []string{"7"}}}},
			offered: resources{"gpu": "GPU-aa GPU-ab GPU-c"}, warning: `unknown GPU "7" in the devices to share`,
		},
	} {
		t.Run(c.claim, func(t *testing.T) {
			c.config.MIGStrategy = cmp.Or(c.config.MIGStrategy, MIGNone)
			o := offerOf(c.config, all)
			require.Equal(t, c.offered, o.summary())
			require.Contains(t, strings.Join(o.warnings, "\n"), c.warning)
			if c.refusal == "" {
				require.Empty(t, o.refusals)
				return
			}
			require.Len(t, o.refusals, 1)
			require.ErrorContains(t, o.refusals[0], c.refusal)
		})
	}
}

func TestAPatternThatMayMeanALostGPUHoldsNothingBack(t *testing.T) {
	all := gpus(2)
	all[0], all[1].Model = device.GPU{BusID: all[0].BusID, Fault: "GPU is lost"}, "Tesla T4"
	state := stateOf(all)
	state.GPUs = all[1:]
	o := makeOffer(Config{GPUNames: []Naming{{Pattern: "*A100*", Name: "nvidia.com/a100"}}}, state)
	require.Equal(t, map[string]string{"gpu": "GPU-b"}, o.summary())
	require.Empty(t, o.refusals)
	require.Contains(t, strings.Join(o.warnings, "\n"), `"*A100*" matches no device`)
}

func TestOnlyAMIGPatternThatFitsNoProfileHoldsDevicesBack(t *testing.T) {
	all := gpus(1)
	all[0].MIGEnabled, all[0].MIG = true, []device.MIGDevice{{UUID: "MIG-a", Profile: "4g.71gb"}}
	for _, c := range []struct {
		claim, patterns string
		offered         int
	}{
		{"a whole profile is understood", "1g.5gb 7G.80GB 1c.2g.10gb 1g.5gb+me 1g.24gb+me.all 1g.24gb-me 2g.48gb+gfx", 1},
		{"a part of a profile is understood", "1g.* 1g* *.10gb *+me 1c.* 2g.*gb 1g.2*0gb", 1},
		{"anything else is a mistake", "1g 1g.5g 1g-5gb mig-1g.* 1gb.* *A100* 1g.5gb+em", 0},
	} {
		t.Run(c.claim, func(t *testing.T) {
			for pattern := range strings.FieldsSeq(c.patterns) {
				o := offerOf(Config{MIGStrategy: MIGSingle, MIGNames: []Naming{{Pattern: pattern, Name: "nvidia.com/small"}}}, all)
				require.Len(t, o.ids(GPUResource), c.offered, pattern)
			}
		})
	}
}

func TestTheLongestListFitsKubeletsMessage(t *testing.T) {
	longest := unit{Device: device.Device{GPU: &device.GPU{NUMANode: new(1023)}}, id: fmt.Sprint("MIG-", strings.Repeat("f", 36), replicaSeparator, MaxUnits)}
	require.LessOrEqual(t, proto.Size(listOf(slices.Repeat([]unit{longest}, MaxUnits))), 4<<20)
}

func TestTheLimitOnReplicasCoversAWholeResource(t *testing.T) {
	require.Equal(t, MaxUnits, len(offerOf(shared(MaxUnits/8), gpus(8)).resources[GPUResource]))

	o := offerOf(shared(MaxUnits/8+1), gpus(8))
	require.Zero(t, len(o.resources))
	require.ErrorContains(t, errors.Join(o.refusals...), "set replicas to 7168 or fewer")

	config := shared(MaxUnits)
	config.Sharing[0].Count = 1
	o = offerOf(config, gpus(2))
	require.Equal(t, 1, len(o.resources[GPUResource]), "the GPU that is not shared counts too, and stays on offer")
	require.ErrorContains(t, errors.Join(o.refusals...), "set replicas to 57343 or fewer")
}

func TestWhichUnitsArePreferred(t *testing.T) {
	for _, c := range []struct {
		claim               string
		replicas            int
		pack                bool
		available, required string
		size                int
		expected            string
	}{
		{claim: "whole GPUs are chosen by their links", available: "a c d", size: 2, expected: "c d"},
		{claim: "a required GPU is kept", available: "a b c d", required: "c", size: 2, expected: "c d"},
		{claim: "an unknown id is left to kubelet", available: "a unknown", size: 2, expected: "a"},
		{claim: "an unhealthy GPU is left to kubelet", available: "a e", size: 2, expected: "a"},
		{claim: "a replica comes from the emptiest GPU", replicas: 3, available: "a::2 b::1 b::2", size: 1, expected: "b::1"},
		{claim: "a packed replica comes from the fullest GPU", replicas: 3, pack: true, available: "a::1 a::2 b::2", size: 1, expected: "b::2"},
		{claim: "a second replica of a GPU comes last", replicas: 3, pack: true, available: "a::1 a::2 b::0 b::1 b::2", size: 3, expected: "a::1 b::0 a::2"},
		{claim: "a required replica counts as the first", replicas: 3, available: "a::0 a::1 a::2 b::2", required: "a::1", size: 2, expected: "a::1 b::2"},
		{claim: "too few replicas are all taken", replicas: 3, available: "a::2 b::1 b::2", size: 4, expected: "b::1 a::2 b::2"},
	} {
		t.Run(c.claim, func(t *testing.T) {
			ids := func(suffixes string) (ids []string) {
				for suffix := range strings.FieldsSeq(suffixes) {
					ids = append(ids, "GPU-"+suffix)
				}
				return ids
			}
			state := stateOf(gpus(5))
			state.Faults = map[string]string{"GPU-e": "Xid 48"}
			o := makeOffer(shared(c.replicas), state)
			require.Equal(t, ids(c.expected), o.prefer(GPUResource, ids(c.available), ids(c.required), c.size, c.pack))
		})
	}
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

func TestEachComputeCapabilityHasItsFamily(t *testing.T) {
	for _, c := range []struct{ arch, family string }{
		{"7.0", "volta"}, {"7.5", "turing"}, {"8.9", "ada-lovelace"}, {"12.0", "blackwell"}, {"13.0", "rubin"}, {"", ""},
	} {
		t.Run(c.arch, func(t *testing.T) { require.Equal(t, c.family, device.GPU{Arch: c.arch}.Family()) })
	}
}

func BenchmarkPrefer(b *testing.B) {
	for _, c := range []struct {
		name                 string
		gpus, replicas, size int
	}{
		{"8 of 16 whole GPUs", 16, 0, 8},
		{"768 of 16x48 replicas", 16, 48, 768},
		{"8192 of 1x8192 replicas", 1, 8192, 8192},
		{"1 of 1x16384 replicas", 1, 16384, 1},
		{"16384 of 1x16384 replicas", 1, 16384, 16384},
		{"57344 of 8x7168 replicas", 8, 7168, 57344},
	} {
		b.Run(c.name, func(b *testing.B) {
			o := offerOf(shared(c.replicas), gpus(c.gpus))
			for available := o.ids(GPUResource); b.Loop(); {
				require.Len(b, o.prefer(GPUResource, available, nil, c.size, false), c.size)
			}
		})
	}
}

func BenchmarkAllocate768Replicas(b *testing.B) {
	if os.Geteuid() != 0 {
		b.Skip("making device nodes needs root")
	}
	root := b.TempDir()
	require.NoError(b, os.MkdirAll(root+"/proc/driver/nvidia", 0o755))
	require.NoError(b, os.Mkdir(root+"/dev", 0o755))
	require.NoError(b, os.WriteFile(root+"/proc/devices", []byte("195 nvidia\n510 nvidia-uvm\n"), 0o600))
	require.NoError(b, os.WriteFile(root+"/proc/driver/nvidia/params", []byte("DeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 384\n"), 0o600))
	a := allocator{config: shared(48), kernel: kernel.Root(root)}
	a.config.PassDeviceSpecs = true
	o := offerOf(a.config, gpus(16))
	for ids := o.ids(GPUResource); b.Loop(); {
		answer, err := a.allocate(o, GPUResource, ids)
		require.NoError(b, err)
		require.Len(b, answer.GetDevices(), 3+16)
	}
}
