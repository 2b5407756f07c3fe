package inventory

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/fixture"
)

func TestAUserGetsTheNewestInventoryThatHolds(t *testing.T) {
	h := newHost(t)
	user := h.store
	user.Dir, user.RootsDir = t.TempDir(), h.store.Dir
	begunOfUsers := func() int64 {
		inv, err := user.Current(t.Context())
		require.NoError(t, err)
		return inv.Begun
	}

	roots := h.current()
	require.Equal(t, roots.Begun, begunOfUsers())

	fixture.File(t, h.root+"/lib/libnew.so", "")
	own := begunOfUsers()
	require.Greater(t, own, roots.Begun)
	require.Equal(t, own, begunOfUsers())

	roots = h.current()
	require.Greater(t, roots.Begun, own, "root has probed for itself")
	require.Equal(t, roots.Begun, begunOfUsers())
	require.Len(t, h.probes(), 3)
}

func TestWithoutAFolderNothingIsStoredOrRead(t *testing.T) {
	h := newHost(t)
	h.current()
	t.Chdir(h.store.Dir)
	h.store.Dir = ""
	h.current()
	h.current()
	require.Len(t, h.probes(), 3)
}
