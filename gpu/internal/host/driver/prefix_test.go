package driver

import (
	"context"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAFileThatComesAndGoesIsNeverTrusted(t *testing.T) {
	folder := t.TempDir()
	require.NoError(t, os.Chmod(folder, 0o777))
	require.NoError(t, os.WriteFile(folder+"/here", nil, 0o644))
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	var renaming sync.WaitGroup
	defer renaming.Wait()
	defer cancel()
	renaming.Go(func() {
		for ctx.Err() == nil {
			_ = os.Rename(folder+"/here", folder+"/away")
			_ = os.Rename(folder+"/away", folder+"/here")
		}
	})
	for ctx.Err() == nil {
		require.Empty(t, Place{Root: "/", Folder: folder, rootOnly: newWriteCheck()}.resolve("here"))
	}
}
