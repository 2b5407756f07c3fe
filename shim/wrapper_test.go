package shim

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/shim/internal/runcargs"
)

func TestTheWrapperRefusesOnlyARestoreForNoCheckpoint(t *testing.T) {
	dir, refusal := t.TempDir(), errors.New("ruled out")
	require.NoError(t, os.WriteFile(dir+"/config.json", []byte("{}"), 0o600))
	wrapper := Wrapper{EditBundle: func(context.Context, string) (Edited, error) { return Edited{NoCheckpoint: refusal}, nil }}
	require.NoError(t, wrapper.edit(runcargs.Call{Verb: "create", Bundle: dir}))
	require.ErrorIs(t, wrapper.edit(runcargs.Call{Verb: "restore", Bundle: dir}), refusal)
}

func TestAMistakeInTheRuntimesStopsOnlyTheCreationOfContainers(t *testing.T) {
	// Executing an empty file fails, so Exec returns and names the runtime that it chose.
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/runc", nil, 0o700))
	require.NoError(t, os.WriteFile(dir+"/chosen", nil, 0o700))
	t.Setenv("PATH", dir)
	mistake := errors.New("a mistake")
	for _, c := range []struct {
		name             string
		wrapper          Wrapper
		refusal, runtime string
	}{
		{"a list with a mistake is still used", Wrapper{Runtimes: []string{"chosen"}, RuntimesErr: mistake}, "a mistake", "chosen"},
		{"runc stands in for a runtime that is missing", Wrapper{Runtimes: []string{"runcc"}}, "found no OCI runtime named runcc:", "runc"},
	} {
		t.Run(c.name, func(t *testing.T) {
			for _, verb := range []string{"create", "run", "restore"} {
				require.ErrorContains(t, c.wrapper.Exec([]string{verb, "id"}), c.refusal)
			}
			for _, verb := range []string{"kill", "delete", "state", "list"} {
				require.EqualError(t, c.wrapper.Exec([]string{verb, "id"}), "run "+dir+"/"+c.runtime+": exec format error")
			}
		})
	}
}

func TestTheWrapperSkipsLinksToItself(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	first, second := t.TempDir(), t.TempDir()
	require.NoError(t, os.Symlink(self, first+"/some-runtime"))
	t.Setenv("PATH", first+":"+second)
	wrapper := Wrapper{Runtimes: []string{"absent-runtime", "some-runtime"}}
	_, err = wrapper.findRuntime()
	require.ErrorContains(t, err, "found no OCI runtime named absent-runtime or some-runtime: install one")

	require.NoError(t, os.WriteFile(second+"/some-runtime", nil, 0o700))
	found, err := wrapper.findRuntime()
	require.NoError(t, err)
	require.Equal(t, second+"/some-runtime", found)
}
