package ocispec

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
)

func TestOuterIDs(t *testing.T) {
	// This is how Podman lets the user 1000 keep that id.
	keepID := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 1, Size: 1000}, {ContainerID: 1000, HostID: 0, Size: 1}, {ContainerID: 1001, HostID: 1001, Size: 64536}}
	for _, c := range []struct {
		name         string
		mappings     []specs.LinuxIDMapping
		inner, outer uint32
	}{
		{"without a user namespace an id stays", nil, 7, 7},
		{"the first id of a range is mapped", keepID, 0, 1},
		{"the last id of a range is mapped", keepID, 999, 1000},
		{"the id after a range belongs to the next", keepID, 1000, 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			var users, groups Spec
			users.Linux.UIDMappings, groups.Linux.GIDMappings = c.mappings, c.mappings
			require.Equal(t, c.outer, users.OuterUID(c.inner))
			require.Equal(t, c.outer, groups.OuterGID(c.inner))
		})
	}
}
