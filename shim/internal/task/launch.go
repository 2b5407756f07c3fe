package task

import (
	"context"
	"os"
	"path/filepath"

	"github.com/containerd/go-runc"
	"golang.org/x/sys/unix"

	"nvshim/internal/problem"
	"nvshim/shim/internal/bundle"
	"nvshim/shim/internal/stdio"
)

// launchFiles names a runc command that creates a process, and the files that it writes.
type launchFiles struct {
	verb             string
	pidFile, logFile string
}

func (c *container) initFiles(verb string) launchFiles {
	return launchFiles{verb: verb, pidFile: filepath.Join(c.bundle, bundle.InitPidFile), logFile: filepath.Join(c.bundle, bundle.RuntimeLog)}
}

type launchOptions struct {
	launchFiles
	streams *stdio.Streams
	io      runc.IO
	console runc.ConsoleSocket
}

// launch creates the process p by calling run, which runs runc create, exec or restore. When runc
// exits, the process becomes the daemon's child. The channel delivers the process's exit.
func (c *container) launch(ctx context.Context, p *process, files launchFiles, run func(launchOptions) error) (<-chan runc.Exit, error) {
	c.config.AnticipateMove(p != c.init)
	streams, err := stdio.Open(ctx, p.stdio)
	if err != nil {
		return nil, err
	}
	launch := c.config.Exits.Launch()
	defer launch.Close()

	l := launchOptions{launchFiles: files, streams: streams}
	l.io, l.console = streams.RuntimeIO()
	if err := run(l); err != nil {
		streams.Close()
		return nil, runtimeError(files.verb, withLoggedCause(err, files.logFile))
	}
	pid, err := runc.ReadPidFile(files.pidFile)
	if err != nil || pid <= 0 {
		streams.Close()
		return nil, problem.Causef("OCI runtime %s left no valid pid in %s", files.verb, files.pidFile).
			Remedyf("check that BinaryName is an OCI runtime")
	}
	exited := launch.Claim(pid)
	if err := streams.Start(); err != nil {
		if len(exited) == 0 {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		streams.Close()
		return nil, err
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	p.pid, p.streams = pid, streams
	p.handle, _ = os.FindProcess(pid) // cannot fail on Linux
	if p.stdinClosed {
		streams.CloseStdin()
	}
	return exited, nil
}

// closeStreams may block until the client has read the process's last output.
func (c *container) closeStreams(p *process) {
	c.mu.Lock()
	streams := p.streams
	p.streams = nil
	c.mu.Unlock()
	if streams != nil {
		streams.Close()
	}
}
