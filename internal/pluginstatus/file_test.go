package pluginstatus

import (
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestReadReturnsWhatWasWritten(t *testing.T) {
	path := t.TempDir() + "/new/status.json"
	_, err := Read(path)
	require.ErrorIs(t, err, fs.ErrNotExist)

	status := Status{Labels: map[string]string{"nvidia.com/gpu.count": "2"}, Unhealthy: map[string]string{"GPU-a": "Xid 48"}, NotReady: "why"}
	require.NoError(t, Write(path, status))
	found, err := Read(path)
	require.NoError(t, err)
	status.Format = Format
	require.Equal(t, status, found)
}

func TestReadRefuses(t *testing.T) {
	text := func(content string) func(string) error {
		return func(path string) error { return os.WriteFile(path, []byte(content), 0o600) }
	}
	for _, c := range []struct {
		name    string
		create  func(path string) error
		message string
	}{
		{"an oversized file", text(`{"format": 1}` + strings.Repeat(" ", maxBytes)), "larger than"},
		{"another format", text(`{"format": 2}`), "its format is 2, not 1"},
		{"a file without a format", text(`{}`), "its format is 0, not 1"},
		{"half a file", text(`{"format": 1`), "unexpected end"},
		{"a label of someone else", text(`{"format": 1, "labels": {"nvshim/ready": "true"}}`), `"nvshim/ready" does not begin with nvidia.com/`},
		{"a folder", func(path string) error { return os.Mkdir(path, 0o700) }, "not a regular file"},
		{"a FIFO", func(path string) error { return syscall.Mkfifo(path, 0o600) }, "not a regular file"},
		{"a link to a valid file", func(path string) error {
			if err := Write(path+".target", Status{}); err != nil {
				return err
			}
			return os.Symlink(path+".target", path)
		}, "symbolic link"},
	} {
		t.Run(c.name, func(t *testing.T) {
			path := t.TempDir() + "/status.json"
			require.NoError(t, c.create(path))
			status, err := Read(path)
			require.ErrorContains(t, err, c.message)
			require.Zero(t, status)
		})
	}
}
