package program

import (
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheOrderOfTheSearch(t *testing.T) {
	preferred, onPath, notExecutable := t.TempDir(), t.TempDir(), t.TempDir()
	for folder, mode := range map[string]os.FileMode{preferred: 0o755, onPath: 0o755, notExecutable: 0o644} {
		require.NoError(t, os.WriteFile(folder+"/tool", nil, mode))
	}
	t.Chdir(preferred)
	t.Setenv("PATH", ".::"+notExecutable+":"+onPath)

	require.Equal(t, []string{preferred + "/tool", onPath + "/tool"}, slices.Collect(All("tool", preferred)))
	require.Equal(t, onPath+"/tool", Find("tool"), "the working directory is never searched")
	require.Equal(t, onPath+"/tool", Find(onPath+"/tool", preferred))
	require.Empty(t, Find(notExecutable+"/tool"))
	require.NotEmpty(t, Find("sh"), "the usual folders follow PATH")
}
