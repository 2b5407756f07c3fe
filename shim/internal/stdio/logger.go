package stdio

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/containerd/go-runc"
	"golang.org/x/sys/unix"
)

const (
	// loggerEOFGrace is how long a logger may run after the end of its input, before SIGTERM.
	loggerEOFGrace = time.Second
	// loggerTermGrace is how long a logger may run after SIGTERM, before SIGKILL.
	loggerTermGrace = 12 * time.Second
)

// logger is the program that a binary:// URI names. It reads stdout on descriptor 3 and stderr on
// descriptor 4, and reports on descriptor 5 that it is ready.
type logger struct {
	process *os.Process
	exited  chan struct{}
}

func (c *client) startLogger(ctx context.Context, uri *url.URL, config Config) (err error) {
	cmd := exec.Command(uri.Path)
	query := uri.Query()
	for _, key := range slices.Sorted(maps.Keys(query)) {
		cmd.Args = append(cmd.Args, key, query.Get(key))
	}
	cmd.Env = []string{"CONTAINER_ID=" + config.ID, "CONTAINER_NAMESPACE=" + config.Namespace}

	var stdout, stderr, ready, readyWriter *os.File
	defer func() { closeFiles(stdout, stderr, ready, readyWriter) }()
	stdout, c.stdout, err = os.Pipe()
	if err != nil {
		return err
	}
	stderr, c.stderr, err = os.Pipe()
	if err != nil {
		return err
	}
	ready, readyWriter, err = os.Pipe()
	if err != nil {
		return err
	}
	cmd.ExtraFiles = []*os.File{stdout, stderr, readyWriter}

	// In the daemon, only the monitor can learn of a child's exit.
	exits, err := runc.Monitor.Start(cmd)
	if err != nil {
		return fmt.Errorf("start the logger: %w", err)
	}
	c.logger = &logger{process: cmd.Process, exited: make(chan struct{})}
	go func() {
		defer close(c.logger.exited)
		_, _ = runc.Monitor.Wait(cmd, exits)
	}()
	closeFiles(readyWriter)

	defer context.AfterFunc(ctx, func() { _ = ready.SetReadDeadline(time.Now()) })()
	_, err = ready.Read(make([]byte, 1))
	// Under binary://, closing the descriptor counts as ready.
	if err == nil || (errors.Is(err, io.EOF) && uri.Scheme == "binary") {
		return nil
	}
	_ = cmd.Process.Kill()
	return fmt.Errorf("the logger %s did not report ready on descriptor 5: %w", uri.Path, err)
}

// stop waits for the logger to exit, and signals it if it does not. Close its input first.
func (l *logger) stop() {
	for _, step := range []struct {
		wait time.Duration
		then os.Signal
	}{{loggerEOFGrace, unix.SIGTERM}, {loggerTermGrace, unix.SIGKILL}} {
		select {
		case <-l.exited:
			return
		case <-time.After(step.wait):
			_ = l.process.Signal(step.then)
		}
	}
}
