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
