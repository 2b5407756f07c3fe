package cgroup

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// The integration tests show when the shim moves itself on real cgroups.
func TestRejoinWritesOnlyAMembersPid(t *testing.T) {
	onV1 := func(controller string) func(string) *Group {
		return func(dir string) *Group { return &Group{controllers: map[string]folder{controller: folder(dir)}} }
	}
	// In a plain file, a write of "42" replaces the first two bytes.
	for _, c := range []struct {
		name          string
		group         func(dir string) *Group
		before, after string
	}{
		{"a member is written on v2", V2, "11\n42\n", "42\n42\n"},
		{"a member is written to the pids controller on v1", onV1("pids"), "11\n42\n", "42\n42\n"},
		{"a process that is not a member stays out", V2, "11\n142\n421\n", "11\n142\n421\n"},
		{"without a pids controller nothing is written", onV1("memory"), "11\n42\n", "11\n42\n"},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir := t.TempDir()
			t.Chdir(dir) // A missing controller must not lead to the working directory.
			require.NoError(t, os.WriteFile("cgroup.procs", []byte(c.before), 0o600))
			c.group(dir).rejoin(42)
			after, err := os.ReadFile("cgroup.procs")
			require.NoError(t, err)
			require.Equal(t, c.after, string(after))
		})
	}
}
