package stdio

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func fifo(t *testing.T) string {
	t.Helper()
	path := t.TempDir() + "/fifo"
	require.NoError(t, unix.Mkfifo(path, 0o600))
	return path
}

func open(t *testing.T, path string, mode int) *os.File {
	t.Helper()
	file, err := os.OpenFile(path, mode|unix.O_NONBLOCK, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

// spawn starts a script on the streams, as runc would.
func spawn(t *testing.T, config Config, script string) (*Streams, *exec.Cmd) {
	t.Helper()
	streams, err := Open(t.Context(), config)
	require.NoError(t, err)
	cmd := exec.Command("sh", "-c", script)
	pipes, _ := streams.RuntimeIO()
	pipes.Set(cmd)
	require.NoError(t, cmd.Start())
	require.NoError(t, streams.Start())
	return streams, cmd
}

func descriptorCount(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestInputNeedsNoWriterAndOutlivesOne(t *testing.T) {
	config := Config{Stdin: fifo(t), Stdout: fifo(t)}
	reader := open(t, config.Stdout, os.O_RDONLY)
	streams, cmd := spawn(t, config, "cat")
	for _, text := range []string{"first ", "second"} {
		writer := open(t, config.Stdin, os.O_WRONLY)
		_, err := writer.WriteString(text)
		require.NoError(t, err)
		require.NoError(t, writer.Close())
	}
	streams.CloseStdin()
	output, err := io.ReadAll(reader)
	require.NoError(t, err)
	require.Equal(t, "first second", string(output))
	require.NoError(t, cmd.Wait())
	streams.Close()
}

func TestCloseWaitsForOutputThatIsOnItsWay(t *testing.T) {
	config := Config{Stdout: fifo(t)}
	reader := open(t, config.Stdout, os.O_RDONLY)
	// The output is more than the fifo holds, so the shim still has the rest when the process
	// ends.
	streams, cmd := spawn(t, config, "head -c 100000 /dev/zero")
	require.NoError(t, cmd.Wait())
	go streams.Close()
	output, err := io.ReadAll(reader)
	require.NoError(t, err)
	require.Len(t, output, 100000)
}

func TestAFailingDestinationDoesNotStopTheProcess(t *testing.T) {
	streams, cmd := spawn(t, Config{Stdout: "file:///dev/full"}, "head -c 1000000 /dev/zero")
	require.NoError(t, cmd.Wait())
	streams.Close()
}

func TestFinishDeliversWhatIsBufferedWithoutWaitingForTheEnd(t *testing.T) {
	source, writer, err := os.Pipe()
	require.NoError(t, err)
	defer writer.Close()
	destination, err := os.Create(t.TempDir() + "/out")
	require.NoError(t, err)
	text := strings.Repeat("x", bufferSize+1)
	_, err = writer.WriteString(text)
	require.NoError(t, err)

	output := newOutput(source, destination)
	output.finish()
	output.copy()
	copied, err := os.ReadFile(destination.Name())
	require.NoError(t, err)
	require.Len(t, copied, len(text))
}

func TestAFailedOpenLeaksNothing(t *testing.T) {
	stdin, read := fifo(t), fifo(t)
	open(t, read, os.O_RDONLY)
	before := descriptorCount(t)
	for _, config := range []Config{
		{Stdin: stdin, Stdout: read, Stderr: "/absent"},
		{Stdin: stdin, Stdout: read, Stderr: fifo(t)}, // which no client opens
		{Stdin: stdin, Stdout: "binary:///absent"},
		{Stdin: stdin, Stdout: "binary-v2:///bin/true"},
		{Stdin: stdin, Stdout: "binary:///bin/sleep?100=100"},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		_, err := Open(ctx, config)
		cancel()
		require.Error(t, err, config)
		require.Equal(t, before, descriptorCount(t), config)
	}
	_, err := Open(t.Context(), Config{Stdout: "tcp://host"})
	require.ErrorIs(t, err, errdefs.ErrInvalidArgument)
}

func TestSettleWaitsForASlowReaderButNotForADescendant(t *testing.T) {
	config := Config{Stdin: fifo(t), Stdout: fifo(t)}
	reader := open(t, config.Stdout, os.O_RDONLY)
	streams, cmd := spawn(t, config, "exec 3<&0; cat <&3 & echo last words")
	require.NoError(t, cmd.Wait())
	require.False(t, streams.settled())

	begun := time.Now()
	streams.Settle()
	require.GreaterOrEqual(t, time.Since(begun), settleGrace)
	text := make([]byte, len("last words\n"))
	_, err := io.ReadFull(reader, text)
	require.NoError(t, err)
	require.Eventually(t, streams.settled, time.Minute, time.Millisecond)
	require.False(t, streams.outputs[0].ended())
	streams.CloseStdin()
	streams.Close()
}

func TestAFloodAndATrickleArriveWholeAndInOrder(t *testing.T) {
	const script = "seq 300000; for i in 1 2 3; do echo $i; done; head -c 30000000 /dev/zero; echo end"
	expected, err := exec.Command("sh", "-c", script).Output()
	require.NoError(t, err)
	config := Config{Stdout: fifo(t)}
	reader := open(t, config.Stdout, os.O_RDONLY)
	streams, cmd := spawn(t, config, script)
	// Both pipes fill before anything is read.
	require.Eventually(t, func() bool { return !streams.outputs[0].caughtUp() }, time.Minute, time.Millisecond)
	actual, err := io.ReadAll(reader)
	require.NoError(t, errors.Join(err, cmd.Wait()))
	streams.Close()
	require.True(t, bytes.Equal(expected, actual))
	require.True(t, streams.outputs[0].canSplice)
}

func TestAFloodWidensThePipesForAWhile(t *testing.T) {
	config := Config{Stdin: fifo(t), Stdout: fifo(t)}
	reader := open(t, config.Stdout, os.O_RDONLY)
	streams, cmd := spawn(t, config, "head -c 200000000 /dev/zero; cat")
	size := func() (size int) {
		require.NoError(t, control(reader, func(fd int) (err error) {
			size, err = unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
			return err
		}))
		return size
	}
	widest := 0
	for range 200 {
		_, err := io.CopyN(io.Discard, reader, 1000000)
		require.NoError(t, err)
		widest = max(widest, size())
	}
	require.Equal(t, floodPipeSize, widest)
	streams.outputs[0].narrow()
	require.Equal(t, usualPipeSize, size())
	streams.CloseStdin()
	require.NoError(t, cmd.Wait())
	streams.Close()
}
