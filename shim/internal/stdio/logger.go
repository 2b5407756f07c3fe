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
	// A logger gets this long to end at the end of its input, and then this long
	// to end on SIGTERM.
	loggerEOFGrace  = time.Second
	loggerTermGrace = 12 * time.Second
)

// logger is the program behind a binary:// URI. It reads stdout on descriptor 3
// and stderr on 4, and says on 5 when it is ready.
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
	if stdout, c.stdout, err = os.Pipe(); err != nil {
		return err
	}
	if stderr, c.stderr, err = os.Pipe(); err != nil {
		return err
	}
	if ready, readyWriter, err = os.Pipe(); err != nil {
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

// stop expects the logger's input to be closed.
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
