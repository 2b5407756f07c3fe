package process

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAProcessIsDescribedUntilItEnds(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	// The name looks like the end of the name in /proc/PID/stat, and the state of a zombie.
	executable := dir + "/a) Z 1"
	require.NoError(t, exec.Command("cp", "/bin/sh", executable).Run())
	cmd := &exec.Cmd{Path: executable, Args: []string{"sh", "-c", "echo; read line"}, Dir: dir}
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	before := time.Now()
	require.NoError(t, cmd.Start())
	defer cmd.Wait()
	defer stdin.Close()
	_, err = stdout.Read(make([]byte, 1))
	require.NoError(t, err)
	require.NoError(t, os.Remove(executable))

	p := Process(cmd.Process.Pid)
	require.Equal(t, cmd.Args, p.Args())
	require.Equal(t, executable, p.Executable())
	require.Equal(t, dir, p.Dir())
	require.WithinRange(t, p.Started(), before.Add(-100*time.Millisecond), time.Now().Add(100*time.Millisecond))
	require.False(t, p.InCgroupOf("no-such-container"))
	require.Equal(t, os.Getuid() == 0, slices.Contains(OfHost(), p))

	require.NoError(t, stdin.Close())
	require.NoError(t, unix.Waitid(unix.P_PID, int(p), new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil))
	require.Zero(t, p.Started(), "a zombie has ended")
	_ = cmd.Wait()
	require.Zero(t, p.Started())
	require.Empty(t, p.Args())
}
