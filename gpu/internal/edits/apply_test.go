package edits

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/nodes"
)

func editsFor(d driver.Driver) Edits {
	return Edits{
		Nodes:    []nodes.Node{{Path: "/dev/nvidia2", Major: 195, Minor: 2, NodeAccess: kernel.NodeAccess{GID: 44, Mode: 0o660}}},
		Mounts:   driverMounts(d),
		Prestart: []specs.Hook{hookargs.Plan{Rootfs: "/root", Log: "/log", DriverVersion: "1.2"}.Hook("/shim")},
	}
}

func apply(t *testing.T, e Edits, config string) string {
	t.Helper()
	edited, err := e.Apply([]byte(config))
	require.NoError(t, err)
	return string(edited)
}

const foreignSpec = `{
	"future": {"big": 18446744073709551615},
	"mounts": [{"destination": "/data", "future": 1}],
	"hooks": {"prestart": [{"path": "/other", "future": 2}], "future": []},
	"linux": {
		"future": 3,
		"devices": [{"path": "/dev/fuse", "future": 4}, {"path": "/dev//nvidia2", "major": 1}],
		"resources": {"future": 5, "devices": [{"allow": false, "access": "rwm", "future": 6}]}
	}
}`

func TestEditsAreAddedAndUnknownFieldsSurvive(t *testing.T) {
	edited := apply(t, editsFor(driver.Driver{View: "/view"}), foreignSpec)
	require.Contains(t, edited, "18446744073709551615")
	require.JSONEq(t, `{
		"future": {"big": 18446744073709551615},
		"mounts": [
			{"destination": "/data", "future": 1},
			{"destination": "/usr/lib/nvidia-host", "type": "bind", "source": "/view", "options": ["bind", "nosuid", "private", "ro", "nodev"]}
		],
		"hooks": {"future": [], "prestart": [
			{"path": "/other", "future": 2},
			{"path": "/shim", "args": ["/shim", "nvidia-prestart", "-driver-version=1.2", "-log=/log", "-rootfs=/root"], "env": ["PATH=/nonexistent"], "timeout": 60}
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

func TestEditingTwiceEqualsEditingOnce(t *testing.T) {
	withView := editsFor(driver.Driver{View: "/view"})
	perFile := editsFor(driver.Driver{Files: []driver.File{{Kind: driver.Tool, Name: "nvidia-smi", Source: "/bin/nvidia-smi"}}})
	for _, config := range []string{foreignSpec, `{}`, `{"linux": null, "mounts": null}`} {
		for _, second := range []Edits{withView, perFile} {
			for _, first := range []Edits{withView, perFile} {
				require.Equal(t, apply(t, second, config), apply(t, second, apply(t, first, config)))
			}
		}
	}
}

func TestWithoutAViewFilesAreMountedOnATmpfs(t *testing.T) {
	var spec specs.Spec
	d := driver.Driver{Files: []driver.File{{Kind: driver.Library, Name: "libcuda.so.1.2", Source: "/host/libcuda.so.1.2"}}}
	require.NoError(t, json.Unmarshal([]byte(apply(t, editsFor(d), `{}`)), &spec))
	require.Len(t, spec.Mounts, 2)
	require.Equal(t, "tmpfs", spec.Mounts[0].Type)
	require.Equal(t, readOnlyBind("/host/libcuda.so.1.2", "/usr/lib/nvidia-host/lib/libcuda.so.1.2"), spec.Mounts[1])
}

func TestAMalformedSpecIsRefusedByField(t *testing.T) {
	for config, complaint := range map[string]string{`null`: "null", `{"linux": {"devices": 1}}`: "linux.devices", `{"mounts": [{}, 1]}`: "mounts[1]"} {
		_, err := editsFor(driver.Driver{View: "/view"}).Apply([]byte(config))
		require.ErrorContains(t, err, complaint)
	}
}

func randomEdits(random *rand.Rand) Edits {
	e := editsFor(driver.Driver{View: "/view"})
	for _, n := range random.Perm(8)[:random.IntN(8)] {
		switch number := uint32(n) + 10; random.IntN(5) {
		case 0:
			e.Nodes = append(e.Nodes, nodes.Node{Path: fmt.Sprint("/dev/nvidia", number), Major: 195, Minor: number})
		case 1:
			e.MountedNodes = append(e.MountedNodes, nodes.Node{Major: 507, Minor: number})
		case 2:
			e.Groups = append(e.Groups, number)
		case 3:
			e.MaskedPaths = append(e.MaskedPaths, fmt.Sprint("/proc/", number))
		case 4:
			e.Mounts = append(e.Mounts, readOnlyBind("/source", fmt.Sprint("/run/", number)))
		}
	}
	if random.IntN(2) == 0 {
		e.Prestart = append(e.Prestart, hookargs.LimitHook("/nvshim", "/nvml", 1, 2, []string{"GPU-a"}))
	}
	return e
}

func TestAnyEditsAreIdempotentOnAnySpec(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		config, e := apply(t, randomEdits(random), foreignSpec), randomEdits(random)
		once := apply(t, e, config)
		require.Equal(t, once, apply(t, e, once))
		for _, foreign := range []string{"/data", "/other", "/dev/fuse"} {
			require.Contains(t, once, foreign)
		}
	}
}
