//go:build integration

package integration

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
)

// numbers is what `seq n` prints.
func numbers(n int, newline string) string {
	var text strings.Builder
	for i := 1; i <= n; i++ {
		fmt.Fprint(&text, i, newline)
	}
	return text.String()
}

// same compares texts too long to print.
func (h *host) same(expected, actual string) {
	h.Helper()
	h.True(expected == actual, "expected %d bytes, got %d ending in %q", len(expected), len(actual), actual[max(0, len(actual)-80):])
}

// announcingEOF closes ended when all has been read.
type announcingEOF struct {
	io.Reader
	ended chan struct{}
}

func (r announcingEOF) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != nil {
		close(r.ended)
	}
	return n, err
}

func TestFifosCarryEveryByteBothWays(t *testing.T) {
	onPlainHost(t, func(h *host) {
		data := make([]byte, 8<<20)
		_, _ = rand.Read(data)
		input := announcingEOF{Reader: bytes.NewReader(data), ended: make(chan struct{})}
		var stdout, stderr buffer
		running := h.start(task{id: "c", script: "cat; seq 50000 >&2", io: cio.NewCreator(cio.WithStreams(input, &stdout, &stderr))})
		<-input.ended
		h.Equal(containerd.Running, h.status(running), "input is open until CloseIO")
		h.NoError(running.CloseIO(h.ctx, containerd.WithStdinCloser))
		h.Zero(h.finish(running))
		h.same(string(data), stdout.String())
		h.same(numbers(50000, "\n"), stderr.String())
	})
}

func TestWithoutStdioAProcessGetsDevNull(t *testing.T) {
	onPlainHost(t, func(h *host) {
		running := h.start(task{id: "c"})
		h.Equal(strings.Repeat("1:3\n", 3), h.exec(running, "stat -L -c %t:%T /proc/1/fd/0 /proc/1/fd/1 /proc/1/fd/2"))
	})
}

func TestATerminalEchoesResizesAndLosesNoOutput(t *testing.T) {
	onPlainHost(t, func(h *host) {
		input, keyboard := io.Pipe()
		var screen buffer
		terminal := cio.NewCreator(cio.WithStreams(input, &screen, nil), cio.WithTerminal)
		running := h.start(task{id: "c", script: "read line; stty size; seq 200000", spec: []oci.SpecOpts{oci.WithTTY}, io: terminal})
		h.NoError(running.Resize(h.ctx, 132, 43))
		_, err := io.WriteString(keyboard, "typed\n")
		h.NoError(err)
		h.Zero(h.finish(running))
		h.same("typed\r\n43 132\r\n"+numbers(200000, "\r\n"), screen.String())
	})
}

func TestClosingATerminalsInputHangsUp(t *testing.T) {
	onPlainHost(t, func(h *host) {
		running := h.start(task{id: "c"})
		var screen buffer
		p := h.startExec(running, shellProcess("echo up; exec sleep 1000"), cio.NewCreator(cio.WithStreams(strings.NewReader(""), &screen, nil), cio.WithTerminal))
		h.eventuallyPrints(&screen, "up")
		h.NoError(p.CloseIO(h.ctx, containerd.WithStdinCloser))
		h.Equal(128+int(unix.SIGHUP), h.finish(p))
	})
}

func TestALogFileGetsBothStreamsInOrder(t *testing.T) {
	onPlainHost(t, func(h *host) {
		path := h.TempDir() + "/new/log"
		script := `for i in $(seq 1000); do echo $i >&$((i % 2 + 1)); done`
		h.Zero(h.finish(h.start(task{id: "first", script: script, io: cio.LogFile(path)})))
		h.Zero(h.finish(h.start(task{id: "second", script: "echo terminal", spec: []oci.SpecOpts{oci.WithTTY}, io: cio.TerminalLogURI(h.uri("file://" + path))})))
		h.same(numbers(1000, "\n")+"terminal\r\n", h.read(path))
	})
}

func TestALoggerGetsAllOutputAndIsStopped(t *testing.T) {
	onPlainHost(t, func(h *host) {
		dir := h.TempDir()
		h.write(dir+"/logger", `#!/bin/sh
echo $CONTAINER_NAMESPACE $CONTAINER_ID $1 >$2.about
[ "$3" = ready ] && echo >&5
exec 5>&-
cat <&4 >$2.err &
cat <&3 >$2.out
wait
[ "$3" != stay ] || exec sleep 1000
`)
		logger := func(scheme, name, query string) string {
			return fmt.Sprintf("%s://%s/logger?path=%s/%s%s", scheme, dir, dir, name, query)
		}
		const script = "seq 100000; echo problem >&2"
		for id, uri := range map[string]string{"plain": logger("binary", "plain", ""), "strict": logger("binary-v2", "strict", "&ready"), "clinging": logger("binary", "clinging", "&stay")} {
			h.Zero(h.finish(h.start(task{id: id, script: script, io: cio.LogURI(h.uri(uri))})))
			h.Equal("default "+id+" path\n", h.read(dir+"/"+id+".about"))
			h.same(numbers(100000, "\n"), h.read(dir+"/"+id+".out"))
			h.Equal("problem\n", h.read(dir+"/"+id+".err"))
		}
		h.Zero(h.finish(h.start(task{id: "tty", script: "echo shown", spec: []oci.SpecOpts{oci.WithTTY}, io: cio.TerminalLogURI(h.uri(logger("binary", "tty", "")))})))
		h.Equal("shown\r\n", h.read(dir+"/tty.out"))

		h.Contains(h.refused("--log-uri", logger("binary-v2", "mute", ""), debianImage, "mute", "true"), "did not report ready")
	})
}

func (h *host) uri(text string) *url.URL {
	h.Helper()
	parsed, err := url.Parse(text)
	h.NoError(err)
	return parsed
}

// fifoReader is a client that the test controls.
type fifoReader struct {
	*os.File
	io cio.Creator
}

func (h *host) newFifoReader() fifoReader {
	h.Helper()
	path := h.TempDir() + "/stdout"
	h.NoError(unix.Mkfifo(path, 0o600))
	return fifoReader{File: h.openFifo(path), io: func(string) (cio.IO, error) {
		return cio.Load(cio.NewFIFOSet(cio.Config{Stdout: path}, nil))
	}}
}

func (h *host) openFifo(path string) *os.File {
	h.Helper()
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	h.NoError(err)
	return file
}

func TestOutputWaitsForAReaderThatComesBack(t *testing.T) {
	onPlainHost(t, func(h *host) {
		reader := h.newFifoReader()
		running := h.create(task{id: "c", script: "seq 200000", io: reader.io})
		h.NoError(reader.Close())
		h.NoError(running.Start(h.ctx))
		h.daemon.Kill()
		h.startContainerd(node.WithoutCRI)

		output, err := io.ReadAll(h.openFifo(reader.Name()))
		h.NoError(err)
		h.same(numbers(200000, "\n"), string(output))
		h.Zero(h.finish(running))
	})
}

func TestAReaderThatNeverComesBackDoesNotBlockDelete(t *testing.T) {
	onPlainHost(t, func(h *host) {
		reader := h.newFifoReader()
		// That is more than the fifo holds, and less than the fifo and the pipe.
		running := h.create(task{id: "c", script: "head -c 100000 /dev/zero", io: reader.io})
		h.NoError(reader.Close())
		h.NoError(running.Start(h.ctx))
		h.Zero(h.finish(running))
	})
}

func TestABackgroundChildDoesNotHoldAnExecOpen(t *testing.T) {
	onPlainHost(t, func(h *host) {
		running := h.start(task{id: "c"})
		var output buffer
		p := h.startExec(running, shellProcess("sleep 1000 & echo parent"), output.asOutput())
		h.Zero(h.wait(p))
		deleted := make(chan error)
		go func() {
			_, err := p.Delete(h.ctx)
			deleted <- err
		}()
		h.Equal("meanwhile\n", h.exec(running, "echo meanwhile"))
		select {
		case err := <-deleted:
			h.NoError(err)
		case <-time.After(patience):
			h.Fatal("Delete waits for the child")
		}
		h.Equal("parent\n", output.String())
	})
}
