package engines

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/version"
)

func TestEachEnginesVersionIsReadOnce(t *testing.T) {
	for _, c := range []struct {
		name, output string
		expected     version.Version
	}{
		{"containerd", "containerd github.com/containerd/containerd/v2 v2.1.4 75cb2b7", version.Version{2, 1, 4}},
		{"Ubuntu's containerd", "containerd github.com/containerd/containerd 1.7.12", version.Version{1, 7, 12}},
		{"Debian's dockerd", "Docker version 20.10.24+dfsg1, build 5d6db84", version.Version{20, 10, 24}},
		{"a Podman under development", "podman version 5.1.0-dev", version.Version{5, 1, 0}},
		{"a program that does not tell", "usage: crio", nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "engine")
			require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\necho ran >>$0.log\necho '"+c.output+"'\n"), 0o755))
			require.Equal(t, c.expected, versionOf(path))
			require.Equal(t, c.expected, versionOf(path))
			log, err := os.ReadFile(path + ".log")
			require.NoError(t, err)
			require.Equal(t, "ran\n", string(log))
		})
	}
}

func TestAnEngineThatFailedIsAskedAgain(t *testing.T) {
	path := filepath.Join(t.TempDir(), "podman")
	require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\ntest -e $0.mended && echo podman version 5.8.2\n"), 0o755))
	synctest.Test(t, func(t *testing.T) {
		require.Empty(t, versionOf(path))
		require.NoError(t, os.WriteFile(path+".mended", nil, 0o644))
		require.Empty(t, versionOf(path))
		time.Sleep(retryAfter)
		require.Equal(t, version.Version{5, 8, 2}, versionOf(path))
	})
}
