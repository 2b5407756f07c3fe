package request

import (
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
)

const devices = DevicesVariable + "="

func specWith(env ...string) *Spec {
	var spec Spec
	spec.Process.Env = env
	return &spec
}

func (s *Spec) mounting(source string, names ...string) *Spec {
	for _, name := range names {
		s.Mounts = append(s.Mounts, specs.Mount{Source: source, Destination: MountFolder + "/" + name})
	}
	return s
}

func (s *Spec) withSysAdmin() *Spec {
	s.Process.Capabilities.Bounding = []string{"CAP_SYS_ADMIN"}
	return s
}

func read(t *testing.T, spec *Spec, policy Policy) *Request {
	t.Helper()
	reading, err := Read(spec, policy, nil)
	require.NoError(t, err)
	return reading.Request
}

func TestDeviceLists(t *testing.T) {
	for value, expected := range map[string]*Request{
		"":                   nil,
		" , ":                nil,
		"void":               nil,
		"all,void":           nil,
		"none":               {},
		"none,0":             {},
		"0,none,all":         {},
		"all":                {All: true},
		"ALL":                {All: true},
		"nvidia.com/gpu=all": {All: true},
		"1, 0,,GPU-a":        {IDs: []string{"1", "0", "GPU-a"}},
		"runtime.nvidia.com/gpu=0:1,notnvidia.com/gpu=all,nvidia.com/gpu=": {IDs: []string{"0:1", "notnvidia.com/gpu=all", "nvidia.com/gpu="}},
	} {
		if expected != nil {
			expected.Source = DevicesVariable
		}
		require.Equal(t, expected, read(t, specWith(devices+value), Policy{}), "%q", value)
		require.Equal(t, expected != nil, Mentions(specWith(devices+value)), "%q", value)
	}
}

func TestOnlyTheLastValueOfTheExactVariableCounts(t *testing.T) {
	require.Equal(t, []string{"1"}, read(t, specWith(devices+"all", devices+"1", DevicesVariable+"_X=all", DevicesVariable), Policy{}).IDs)
	require.False(t, Mentions(specWith("PATH=/bin", "NVIDIA_GDS=enabled", imexVariable+"=1")))
}

func TestALegacyImageAsksForEverythingThatIsUnset(t *testing.T) {
	const legacy = legacyVariable + "=9.2.148"
	require.Equal(t, &Request{
		Source: "the image's CUDA_VERSION", All: true, Capabilities: "all", Requirements: []Requirement{{legacyVariable, "cuda>=9.2"}},
	}, read(t, specWith(legacy), Policy{}))
	require.Equal(t, []string{"1"}, read(t, specWith(legacy, devices+"1"), Policy{}).IDs)
	require.Nil(t, read(t, specWith(legacy, devices), Policy{}))
	require.Nil(t, read(t, specWith(legacy, "NVIDIA_REQUIRE_CUDA=cuda>=9"), Policy{}))
}

func TestTheFirstSourceThatNamesDevicesCountsAlone(t *testing.T) {
	policy := Policy{AcceptVolumeMounts: true, SwarmVariables: []string{"DOCKER_RESOURCE_A", "DOCKER_RESOURCE_B"}}
	mounted := read(t, specWith(devices+"all", imexVariable+"=1").mounting("/dev/null", "0", "cdi/nvidia.com/gpu/1", "cdi/nvidia.com/gpu=2", "imex/7"), policy)
	require.Equal(t, []string{"0", "1", "2"}, mounted.IDs)
	require.Equal(t, []uint32{7}, mounted.IMEXChannels)

	require.Nil(t, read(t, specWith(devices+"all").mounting("/dev/null", "void"), policy))
	require.Nil(t, read(t, specWith().mounting("/var/lib/kubelet/pods/x/volumes/empty", "all"), policy))
	require.Nil(t, read(t, specWith().mounting("/dev/null", "../all"), policy))
	require.Equal(t, []string{"1", "2"}, read(t, specWith(devices+"all", "DOCKER_RESOURCE_B=2", "DOCKER_RESOURCE_A=1"), policy).IDs)
	require.Nil(t, read(t, specWith(devices+"all", "DOCKER_RESOURCE_A="), policy))
}

func TestAnUnprivilegedEnvironmentCanBeIgnored(t *testing.T) {
	policy := Policy{AcceptVolumeMounts: true, IgnoreUnprivilegedEnv: true}
	reading, err := Read(specWith(devices+"0"), policy, nil)
	require.NoError(t, err)
	require.Nil(t, reading.Request)
	require.Contains(t, reading.Denials[0], "accept_env_when_unprivileged")
	require.Nil(t, read(t, specWith(legacyVariable+"=9.2"), policy))
	require.Empty(t, read(t, specWith(imexVariable+"=1").mounting("/dev/null", "0"), policy).IMEXChannels)
	require.NotNil(t, read(t, specWith(devices+"0").withSysAdmin(), policy))
}

func TestRequirementsAreListedUnlessDisabled(t *testing.T) {
	env := []string{devices + "0", "NVIDIA_REQUIRE_B=b", "NVIDIA_REQUIRE_A=old", "NVIDIA_REQUIRE_A=a", "NVIDIA_REQUIRE_JETPACK_X=csv"}
	expected := []Requirement{{"NVIDIA_REQUIRE_A", "a"}, {"NVIDIA_REQUIRE_B", "b"}}
	require.Equal(t, expected, read(t, specWith(append(env, "NVIDIA_DISABLE_REQUIRE=junk")...), Policy{}).Requirements)
	require.Empty(t, read(t, specWith(append(env, "NVIDIA_DISABLE_REQUIRE=true")...), Policy{}).Requirements)
}

func TestBadValuesAreRefusedByVariable(t *testing.T) {
	for _, entry := range []string{
		imexVariable + "=-1", imexVariable + "=1048576", imexVariable + "=" + strings.Repeat("1,", MaxItems+1),
		"NVIDIA_MIG_CONFIG_DEVICES=0", "NVIDIA_MIG_MONITOR_DEVICES=all",
		MemoryLimitVariable + "=1.5", MemoryRequestVariable + "=-1", MemoryLimitVariable + "=17592186044416",
	} {
		_, err := Read(specWith(devices+"0", entry), Policy{}, nil)
		variable, _, _ := strings.Cut(entry, "=")
		require.ErrorContains(t, err, variable)
	}
}

func TestASpecEditedThroughCDIMakesNoRequest(t *testing.T) {
	for path, expected := range map[string]bool{"/usr/bin/nvidia-ctk": false, "/usr/bin/nvidia-cdi-hook": false, "/usr/bin/other": true} {
		spec := specWith(devices + "all")
		spec.Hooks.CreateContainer = []specs.Hook{{Path: path}}
		require.Equal(t, expected, Mentions(spec), path)
	}
}

func FuzzRead(f *testing.F) {
	f.Add("0, GPU-a,nvidia.com/gpu=all", "NVIDIA_IMEX_CHANNELS=1,2", "cdi/nvidia.com/gpu/0")
	f.Add("none", "NVIDIA_GPU_MEMORY_LIMIT=10", "imex/1")
	f.Fuzz(func(t *testing.T, list, entry, mount string) {
		reading, err := Read(specWith(entry, devices+list).mounting("/dev/null", mount), Policy{AcceptVolumeMounts: true}, nil)
		req := reading.Request
		if err != nil || req == nil {
			require.Nil(t, req)
			return
		}
		written := strings.ToLower(list + "," + mount)
		require.True(t, !req.All || strings.Contains(written, "all"), "all was never written")
		for _, id := range req.IDs {
			require.NotEmpty(t, id)
		}
		require.False(t, req.MIGConfig || req.MIGMonitor, "the container is unprivileged")
		require.True(t, slices.IsSorted(req.IMEXChannels))
		require.True(t, req.Memory == nil || req.Memory.Soft <= req.Memory.Hard)
	})
}

func TestCDIAnnotationsComeBeforeTheEnvironment(t *testing.T) {
	spec := specWith(devices + "all")
	spec.Annotations = map[string]string{"cdi.k8s.io/a": "example.com/fpga=0"}
	require.True(t, read(t, spec, Policy{}).All)
	spec.Annotations["cdi.k8s.io/b"] = "nvidia.com/gpu=1,nvidia.com/mofed=all,nvidia.com/imex-channel=3"
	req := read(t, spec, Policy{})
	require.Equal(t, "1", req.List())
	require.Equal(t, Extras{MOFED: true, IMEXChannels: []uint32{3}}, req.Extras)
	require.Nil(t, read(t, spec, Policy{IgnoreUnprivilegedEnv: true}))
}

func TestTheHookOfCtrIsTheRequest(t *testing.T) {
	withHook := func(flags string) *Spec {
		spec := specWith(devices + "all")
		spec.Hooks.CreateRuntime = []specs.Hook{{Path: "/bin/containerd", Args: strings.Fields("containerd oci-hook -- /usr/bin/nvidia-container-cli --load-kmods configure " + flags + " --pid={{pid}} {{rootfs}}")}}
		return spec
	}
	require.Equal(t, &Request{Source: "--gpus", IDs: []string{"0", "1"}, Capabilities: "compute,utility"},
		read(t, withHook("--device=0,1 --compute --utility"), Policy{IgnoreUnprivilegedEnv: true}))
	require.Equal(t, "none", read(t, withHook("--compute"), Policy{}).List())
	_, err := Read(withHook("--device 0"), Policy{}, nil)
	require.ErrorContains(t, err, `unknown argument "0"`)
}
