package stdio

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"
)

// clientTimeout bounds the wait for the other end of a fifo or for a logger.
const clientTimeout = 30 * time.Second

// client holds the files that lead to the client's side of a process's streams. The file of a
// stream that the client does not want is nil.
type client struct {
	stdin, stdout, stderr *os.File
	// stdinKeeper is a second writer on the stdin fifo, and outputKeepers are second readers on
	// the output fifos. They keep the fifos open, so that the process sees neither an end of input
	// nor a broken pipe when the client restarts.
	stdinKeeper   *os.File
	outputKeepers []*os.File
	logger        *logger
}

func openClient(ctx context.Context, config Config) (*client, error) {
	ctx, cancel := context.WithTimeout(ctx, clientTimeout)
	defer cancel()
	c := &client{}
	err := c.openStdin(config.Stdin)
	if err == nil {
		err = c.openOutputs(ctx, config)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *client) openStdin(path string) (err error) {
	if path == "" {
		return nil
	}
	c.stdin, err = os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("stdin: %w", err)
	}
	c.stdinKeeper, err = os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("stdin: %w", err)
	}
	return nil
}

func (c *client) openOutputs(ctx context.Context, config Config) (err error) {
	if !strings.HasPrefix(config.Stdout, "/") && strings.Contains(config.Stdout, ":") {
		return c.openURI(ctx, config)
	}
	c.stdout, err = c.openFifo(ctx, config.Stdout)
	if err != nil {
		return fmt.Errorf("stdout: %w", err)
	}
	switch {
	case config.Terminal:
		// A terminal has only one output.
	case config.Stderr == config.Stdout:
		c.stderr = c.stdout
	default:
		c.stderr, err = c.openFifo(ctx, config.Stderr)
		if err != nil {
			return fmt.Errorf("stderr: %w", err)
		}
	}
	return nil
}

func (c *client) openURI(ctx context.Context, config Config) error {
	uri, err := url.Parse(config.Stdout)
	if err != nil {
		return fmt.Errorf("stdout (%w): %w", err, errdefs.ErrInvalidArgument)
	}
	switch uri.Scheme {
	case "file":
		if err := os.MkdirAll(filepath.Dir(uri.Path), 0o755); err != nil {
			return fmt.Errorf("log file: %w", err)
		}
		c.stdout, err = os.OpenFile(uri.Path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
		if err != nil {
			return fmt.Errorf("log file: %w", err)
		}
		c.stderr = c.stdout
		return nil
	case "binary", "binary-v2":
		return c.startLogger(ctx, uri, config)
	default:
		return fmt.Errorf("stdout %q is not a fifo's path or a file://, binary:// or binary-v2:// URI: %w", config.Stdout, errdefs.ErrInvalidArgument)
	}
}

// openFifo opens a fifo for writing, and waits for the client to open it for reading. Otherwise a
// quick process could finish first, and the client would wait for a writer for ever. openFifo
// polls, because a blocking open cannot be cancelled.
func (c *client) openFifo(ctx context.Context, path string) (*os.File, error) {
	if path == "" {
		return nil, nil
	}
	for delay := 100 * time.Microsecond; ; delay = min(2*delay, 20*time.Millisecond) {
		writer, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|unix.O_NONBLOCK, 0)
		if err == nil {
			return writer, c.keepOpen(writer)
		}
		if !errors.Is(err, unix.ENXIO) {
			return nil, err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, fmt.Errorf("no client opened %s for reading: %w", path, ctx.Err())
		}
	}
}

func (c *client) keepOpen(writer *os.File) error {
	// Some clients name a plain file.
	if info, err := writer.Stat(); err != nil || info.Mode().Type() != fs.ModeNamedPipe {
		return err
	}
	keeper, err := os.OpenFile(writer.Name(), os.O_RDONLY|unix.O_NONBLOCK, 0)
	c.outputKeepers = append(c.outputKeepers, keeper)
	return err
}

func (c *client) close() {
	closeFiles(c.stdin, c.stdinKeeper, c.stdout, c.stderr)
	closeFiles(c.outputKeepers...)
	if c.logger != nil {
		c.logger.stop()
	}
}
