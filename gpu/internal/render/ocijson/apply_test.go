package ocijson

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/ocispec"
)

func gpuNode(minor uint32) host.Node {
	return host.Node{Path: fmt.Sprint("/dev/nvidia", minor), Number: ocispec.Number{Major: 195, Minor: minor}, NodeAccess: kernel.NodeAccess{GID: 44, Mode: 0o660}}
}

func usualEdits() edits.Container {
	return edits.Container{
		Nodes:    []host.Node{gpuNode(2)},
		Mounts:   []specs.Mount{{Destination: driver.Folder, Source: "/view"}},
		Prestart: []specs.Hook{hookargs.Plan{Rootfs: "/root", DriverVersion: "1.2"}.Hook("/shim")},
	}
}

func decode(t *testing.T, config string) *ocispec.Spec {
	t.Helper()
	var spec ocispec.Spec
	require.NoError(t, json.Unmarshal([]byte(config), &spec))
	return &spec
}

func apply(t *testing.T, e edits.Container, config string) string {
	t.Helper()
	edited, err := Apply([]byte(config), decode(t, config), e)
	require.NoError(t, err)
	return string(edited)
}

func revert(t *testing.T, config string) string {
	t.Helper()
	added, noted := AddedTo(decode(t, config))
	require.True(t, noted)
	reverted, err := Revert([]byte(config), added)
	require.NoError(t, err)
	return string(reverted)
}

func TestEditsAreAddedAndUnknownFieldsSurvive(t *testing.T) {
	edited := apply(t, usualEdits(), `{
		"future": {"big": 18446744073709551615},
		"mounts": [{"destination": "/data", "future": 1}, {"destination": "/usr/lib/nvidia-host/lib"}],
		"hooks": {"prestart": [{"path": "/other", "future": 2}, {"path": "/bin/nvidia-container-runtime-hook"}], "future": []},
		"linux": {
			"future": 3,
			"devices": [{"path": "/dev/fuse", "future": 4}, {"path": "/dev//nvidia2", "major": 1}],
			"resources": {"future": 5, "devices": [{"allow": false, "access": "rwm", "future": 6}]}
		}
	}`)
	require.Contains(t, edited, "18446744073709551615")
	require.JSONEq(t, `{
		"future": {"big": 18446744073709551615},
		"annotations": {"io.containerd.nvidia.v2.added": "{\"nodes\":[\"/dev/nvidia2\"],\"rules\":[{\"major\":195,\"minor\":2}]}"},
		"mounts": [{"destination": "/data", "future": 1}, {"destination": "/usr/lib/nvidia-host", "source": "/view"}],
		"hooks": {"future": [], "prestart": [
			{"path": "/other", "future": 2},
			{"path": "/shim", "args": ["/shim", "nvidia-prestart", "-driver-version=1.2", "-rootfs=/root"], "env": ["PATH=/nonexistent"], "timeout": 60}
		]},
		"linux": {
			"future": 3,
			"devices": [
				{"path": "/dev/fuse", "future": 4},
				{"path": "/dev/nvidia2", "type": "c", "major": 195, "minor": 2, "fileMode": 432, "uid": 0, "gid": 44}
			],
			"resources": {"future": 5, "devices": [
				{"allow": false, "access": "rwm", "future": 6},
				{"allow": true, "type": "c", "major": 195, "minor": 2, "access": "rwm"}
			]}
		}
	}`, edited)
}

func TestARemovedDeviceLosesEveryNodeAndRule(t *testing.T) {
	require.JSONEq(t, `{"linux": {"resources": {"devices": [{"allow": false, "type": "c", "major": 195, "minor": 5}]}}}`,
		apply(t, edits.Container{Removed: []ocispec.Number{gpuNode(5).Number}}, `{"linux": {
			"devices": [{"path": "/dev/nvidia5", "type": "c", "major": 195, "minor": 5}, {"path": "/dev/alias", "type": "c", "major": 195, "minor": 5}],
			"resources": {"devices": [
				{"allow": true, "type": "c", "major": 195, "minor": 5, "access": "rw"},
				{"allow": false, "type": "c", "major": 195, "minor": 5},
				{"allow": true, "type": "c", "major": 195, "minor": 5, "access": "rwm"}
			]}
		}}`))
}

func TestAForgedNoteIsReplaced(t *testing.T) {
	edited := apply(t, usualEdits(), `{"annotations": {"`+addedAnnotation+`": "{\"maskedPaths\":[\"/proc/kcore\"]}"}, "linux": {"maskedPaths": ["/proc/kcore"]}}`)
	require.JSONEq(t, `{"linux": {"maskedPaths": ["/proc/kcore"]}}`, revert(t, edited))
}

func TestAMalformedSpecIsRefusedByField(t *testing.T) {
	for _, c := range []struct{ config, complaint string }{
		{`null`, "null"}, {`{"linux": {"devices": 1}}`, "linux.devices"}, {`{"mounts": [{}, 1]}`, "mounts[1]"},
	} {
		_, err := Revert([]byte(c.config), Added{})
		require.ErrorContains(t, err, c.complaint)
	}
}

// randomSpecAndEdits draws both from the same few values, so that they often overlap.
func randomSpecAndEdits(t *testing.T, random *rand.Rand) (string, edits.Container) {
	t.Helper()
	some := func(add func(n uint32)) {
		for _, n := range random.Perm(4)[:random.IntN(4)] {
			add(uint32(n) + 3)
		}
	}
	e := usualEdits()
	some(func(n uint32) { e.Nodes = append(e.Nodes, gpuNode(n)) })
	some(func(n uint32) {
		e.MountedNodes = append(e.MountedNodes, host.Node{Number: ocispec.Number{Major: 507, Minor: n}})
	})
	some(func(n uint32) { e.Groups = append(e.Groups, n) })
	some(func(n uint32) { e.MaskedPaths = append(e.MaskedPaths, fmt.Sprint("/proc/", n)) })
	some(func(n uint32) {
		e.Mounts = append(e.Mounts, specs.Mount{Destination: fmt.Sprint("/run/", n), Source: "/ours"})
	})
	if random.IntN(2) == 0 {
		e.Prestart = append(e.Prestart, hookargs.LimitHook("/nvshim", "/nvml", 1, 2, []string{"GPU-a"}))
	}

	spec := specs.Spec{Process: &specs.Process{Cwd: "/"}, Linux: &specs.Linux{CgroupsPath: "/a"}}
	var rules []specs.LinuxDeviceCgroup
	var hooks []specs.Hook
	some(func(n uint32) {
		spec.Linux.Devices = append(spec.Linux.Devices, specs.LinuxDevice{Path: gpuNode(n).Path, Type: "c", Major: 195, Minor: int64(n), GID: new(uint32(7))})
	})
	some(func(n uint32) {
		rules = append(rules, specs.LinuxDeviceCgroup{Allow: random.IntN(3) > 0, Type: "c", Major: new(int64(195)), Minor: new(int64(n)), Access: "rw"})
	})
	some(func(n uint32) { spec.Process.User.AdditionalGids = append(spec.Process.User.AdditionalGids, n) })
	some(func(n uint32) { spec.Linux.MaskedPaths = append(spec.Linux.MaskedPaths, fmt.Sprint("/proc/", n)) })
	some(func(n uint32) {
		spec.Mounts = append(spec.Mounts, specs.Mount{Destination: fmt.Sprint("/run/", n), Source: "/theirs"})
	})
	some(func(n uint32) { hooks = append(hooks, specs.Hook{Path: fmt.Sprint("/hook", n)}) })
	some(func(n uint32) { spec.Annotations = map[string]string{"other": fmt.Sprint(n)} })
	if rules != nil {
		spec.Linux.Resources = &specs.LinuxResources{Devices: rules}
	}
	if hooks != nil {
		spec.Hooks = &specs.Hooks{Prestart: hooks} //nolint:staticcheck // Our hook is a prestart hook.
	}
	config, err := json.Marshal(spec)
	require.NoError(t, err)
	return string(config), e
}

func TestAnyEditsTakeEffectAndAreRevertedExactlyOnAnySpec(t *testing.T) {
	for seed := range uint64(1000) {
		config, e := randomSpecAndEdits(t, rand.New(rand.NewPCG(seed, 0)))
		edited := apply(t, e, config)
		spec := decode(t, edited)
		withNode, _ := spec.GPUNodes()
		for _, node := range e.Nodes {
			require.Contains(t, withNode, node.Minor, "seed %d", seed)
			require.Contains(t, spec.OpenGPUs(), node.Minor, "seed %d", seed)
		}
		require.Subset(t, spec.Process.User.AdditionalGids, e.Groups, "seed %d", seed)
		require.Subset(t, spec.Mounts, e.Mounts, "seed %d", seed)
		require.JSONEq(t, config, revert(t, edited), "seed %d", seed)
	}
}
