package request

import (
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

const devices = DevicesVariable + "="

func specWith(env ...string) *ocispec.Spec {
	var spec ocispec.Spec
	spec.Process.Env = env
	return &spec
}

func mountsOf(source string, names ...string) []specs.Mount {
	var mounts []specs.Mount
	for _, name := range names {
		mounts = append(mounts, specs.Mount{Source: source, Destination: MountFolder + "/" + name})
	}
	return mounts
}

// fromEnv returns what the variables ask for if they are all trusted.
func fromEnv(env ...string) (*Request, error) {
	list := variableList(env, nil)
	if !list.Asks() {
		return nil, nil
	}
	return New(list, env, env)
}

func TestDeviceLists(t *testing.T) {
	for _, c := range []struct {
		name     string
		values   []string
		expected *Request
	}{
		{"an empty list and void ask for nothing", []string{"", " , ", "void", "all,void"}, nil},
		{"none asks for the driver alone", []string{"none", "none,0", "0,none,all"}, &Request{}},
		{"all may be in capitals or a CDI name", []string{"all", "ALL", "nvidia.com/gpu=all"}, &Request{All: true}},
		{"the management device is all and more", []string{ManagementDevice}, &Request{All: true, Management: true}},
		{"spaces and empty items are dropped", []string{"1, 0,,GPU-a"}, &Request{IDs: []string{"1", "0", "GPU-a"}}},
		{
			"only NVIDIA's CDI names lose their kind", []string{"runtime.nvidia.com/gpu=0:1,notnvidia.com/gpu=all,nvidia.com/gpu="},
			&Request{IDs: []string{"0:1", "notnvidia.com/gpu=all", "nvidia.com/gpu="}},
		},
		{
			"CDI names can stand for extras", []string{"1,nvidia.com/mofed=all,nvidia.com/imex-channel=3"},
			&Request{IDs: []string{"1"}, Extras: Extras{MOFED: true, IMEXChannels: []uint32{3}}},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.expected != nil {
				c.expected.Source = DevicesVariable
			}
			for _, value := range c.values {
				req, err := fromEnv(devices + value)
				require.NoError(t, err)
				require.Equal(t, c.expected, req, "%q", value)
				require.Equal(t, c.expected != nil, Mentions(specWith(devices+value)), "%q", value)
			}
		})
	}
}

func TestOnlyTheLastValueOfTheExactVariableCounts(t *testing.T) {
	require.Equal(t, []string{"1"}, variableList([]string{devices + "all", devices + "1", DevicesVariable + "_X=all", DevicesVariable}, nil).IDs)
	require.False(t, Mentions(specWith("PATH=/bin", "NVIDIA_GDS=enabled", IMEXVariable+"=1")))
}

func TestALegacyImageAsksForEverythingThatIsUnset(t *testing.T) {
	const legacy = legacyVariable + "=9.2.148"
	req, err := fromEnv(legacy)
	require.NoError(t, err)
	require.Equal(t, &Request{
		Source: "the image's CUDA_VERSION", All: true, Capabilities: "all", Requirements: []Requirement{{legacyVariable, "cuda>=9.2"}},
	}, req)
	require.Equal(t, []string{"1"}, variableList([]string{legacy, devices + "1"}, nil).IDs)
	require.False(t, Mentions(specWith(legacy, devices)))
	require.False(t, Mentions(specWith(legacy, "NVIDIA_REQUIRE_CUDA=cuda>=9")))
}

func TestMountsNameDevicesAndChannels(t *testing.T) {
	list := mountedList(mountsOf("/dev/null", "0", "cdi/nvidia.com/gpu/1", "cdi/nvidia.com/gpu=2", "imex/7"))
	require.Equal(t, []string{"0", "nvidia.com/gpu=1", "nvidia.com/gpu=2"}, list.IDs)
	require.Equal(t, []string{"7"}, list.Channels)
	require.Zero(t, mountedList(mountsOf("/var/lib/kubelet/pods/x/volumes/empty", "all")))
	require.Zero(t, mountedList(mountsOf("/dev/null", "../all")))
}

func TestSwarmsVariablesReplaceOurs(t *testing.T) {
	swarm := []string{"DOCKER_RESOURCE_A", "DOCKER_RESOURCE_B"}
	require.Equal(t, []string{"1", "2"}, variableList([]string{devices + "all", "DOCKER_RESOURCE_B=2", "DOCKER_RESOURCE_A=1"}, swarm).IDs)
	require.True(t, variableList([]string{devices + "all", "DOCKER_RESOURCE_A="}, swarm).SaysVoid())
}

func TestRequirementsAreListedUnlessDisabled(t *testing.T) {
	env := []string{"NVIDIA_REQUIRE_B=b", "NVIDIA_REQUIRE_A=old", "NVIDIA_REQUIRE_A=a", "NVIDIA_REQUIRE_JETPACK_X=csv"}
	require.Equal(t, []Requirement{{"NVIDIA_REQUIRE_A", "a"}, {"NVIDIA_REQUIRE_B", "b"}}, requirements(append(env, "NVIDIA_DISABLE_REQUIRE=junk")))
	require.Empty(t, requirements(append(env, "NVIDIA_DISABLE_REQUIRE=true")))
}

func TestABadValueIsInvalidAndNamesItsVariable(t *testing.T) {
	for _, entry := range []string{
		devices + strings.Repeat("1,", MaxItems+1),
		IMEXVariable + "=-1", IMEXVariable + "=1048576", IMEXVariable + "=" + strings.Repeat("1,", MaxItems+1),
		MIGConfigVariable + "=0", MemoryLimitVariable + "=1.5", MemoryRequestVariable + "=-1", MemoryLimitVariable + "=17592186044416",
	} {
		_, err := fromEnv(devices+"0", entry)
		variable, _, _ := strings.Cut(entry, "=")
		require.ErrorContains(t, err, variable)
		require.True(t, problem.IsInvalid(err), err)
	}
}

func TestTheHookOfCtrIsARequest(t *testing.T) {
	read := func(flags string) (*Request, error) {
		spec := specWith(devices + "all")
		command := "containerd oci-hook -- /usr/bin/nvidia-container-cli --load-kmods configure " + flags + " --pid={{pid}} {{rootfs}}"
		spec.Hooks.CreateRuntime = []specs.Hook{{Path: "/bin/containerd", Args: strings.Fields(command)}}
		return hookRequest(spec)
	}
	req, err := read("--device=0,1 --compute --utility")
	require.NoError(t, err)
	require.Equal(t, &Request{Source: "--gpus", IDs: []string{"0", "1"}, Capabilities: "compute,utility"}, req)
	req, err = read("--compute")
	require.NoError(t, err)
	require.Equal(t, "none", req.List())
	_, err = read("--device 0")
	require.ErrorContains(t, err, `unknown argument "0"`)
}

func FuzzRead(f *testing.F) {
	f.Add("0, GPU-a,nvidia.com/gpu=all", "NVIDIA_IMEX_CHANNELS=1,2", "cdi/nvidia.com/gpu/0")
	f.Add("none", "NVIDIA_GPU_MEMORY_LIMIT=10", "imex/1")
	f.Fuzz(func(t *testing.T, value, entry, mount string) {
		spec := specWith(entry, devices+value)
		spec.Mounts = mountsOf("/dev/null", mount)
		sources, err := Read(spec, nil)
		require.NoError(t, err)
		for written, list := range map[string]List{value: sources.Variable, mount: sources.Mounts} {
			req, err := New(list, spec.Process.Env, spec.Process.Env)
			if err != nil {
				require.True(t, problem.IsInvalid(err), err)
				continue
			}
			require.True(t, !req.All || strings.Contains(strings.ToLower(written), "all"), "all was never written")
			require.NotContains(t, req.IDs, "")
			require.True(t, slices.IsSorted(req.IMEXChannels))
			require.True(t, req.Memory == nil || req.Memory.Soft <= req.Memory.Hard)
		}
	})
}
