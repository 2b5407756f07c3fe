package denial

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestASpoolKeepsEachContainersLastDenialOnceSomebodyCollects(t *testing.T) {
	spool := Spool(filepath.Join(t.TempDir(), "denials"))
	of := func(container, message string) Denial {
		return Denial{PodUID: "uid", Container: container, Messages: []string{message}}
	}
	take := func(limit int) []Denial {
		denials, err := spool.Take(limit)
		require.NoError(t, err)
		return denials
	}
	require.NoError(t, spool.Add(of("a", "unheard")))
	require.NoDirExists(t, string(spool))
	require.Empty(t, take(5))

	for _, d := range []Denial{of("../a", "first"), of("../a", "second"), of("b", "only")} {
		require.NoError(t, spool.Add(d))
	}
	require.NoError(t, os.WriteFile(filepath.Join(string(spool), "damaged.json"), []byte("{"), 0o600))
	require.Equal(t, []Denial{of("../a", "second")}, take(1))
	require.Equal(t, []Denial{of("b", "only")}, take(5))

	warning := of("b", "another kind")
	warning.Reason = LooseShare
	require.NoError(t, errors.Join(spool.Add(of("b", "denial")), spool.Add(warning)))
	require.Equal(t, []Denial{of("b", "denial"), warning}, take(5))
	left, err := os.ReadDir(string(spool))
	require.NoError(t, err)
	require.Empty(t, left)
}
