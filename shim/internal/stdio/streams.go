// Package stdio connects a process's standard streams to what the client named:
// fifos, a file, a logging program or nothing, directly or through a terminal.
package stdio

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/go-runc"
	"golang.org/x/sys/unix"
)

const (
	// eofGrace is how long Close waits for the end of the output. The process's descendants may
	// hold the output open for ever. The stock shim waits for the same time.
	eofGrace = 10 * time.Second
	// readerGrace is how long Close then waits for the client to read the remaining output.
	readerGrace = 2 * time.Second
	// settleGrace is how long an exit is delayed for a client that has stopped reading. For a
	// client that keeps reading, the limit is readerGrace.
	settleGrace = 250 * time.Millisecond
)

// Config is what the client asked for.
type Config struct {
	// Stdin is a fifo. Stdout and Stderr are fifos, or Stdout is a file:// or binary:// URI that
	// receives both. An empty name stands for /dev/null.
	Stdin, Stdout, Stderr string
	Terminal              bool
	// UID and GID own the pipes, so that the process can reopen /dev/stdout.
	UID, GID uint32
	// ID and Namespace are passed to a logging program.
	ID, Namespace string
}

// Streams are the streams of one process. Open, Start and Close must be called
// in that order, and not concurrently. The other methods may be called at any
// time after Start.
type Streams struct {
	config Config
	client *client
	// process holds the process's ends of the pipes until runc has them.
	process processEnds
	// input is our end of the process's stdin pipe.
	input   *os.File
	outputs []*output
	started bool

	consoleSocket *runc.Socket
	terminal      *terminal
}

// Open prepares the streams. ctx bounds the wait for the client and the logger.
func Open(ctx context.Context, config Config) (*Streams, error) {
	client, err := openClient(ctx, config)
	if err != nil {
		return nil, err
	}
	s := &Streams{config: config, client: client}
	if err := s.openProcessSide(); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Renew prepares the streams for a second run of runc, and discards what the first run wrote. Call
// it only before Start.
func (s *Streams) Renew() error {
	// The process writes directly to the logger's pipes, so those cannot be replaced.
	if s.client.logger != nil && !s.config.Terminal {
		return nil
	}
	s.closeProcessSide()
	*s = Streams{config: s.config, client: s.client}
	return s.openProcessSide()
}

func (s *Streams) openProcessSide() (err error) {
	if s.config.Terminal {
		s.consoleSocket, err = runc.NewTempConsoleSocket()
	} else {
		err = s.openPipes(s.config)
	}
	if err != nil {
		return fmt.Errorf("prepare stdio: %w", err)
	}
	return nil
}

func (s *Streams) openPipes(config Config) (err error) {
	s.process.null, err = os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	if s.client.stdin != nil {
		s.process.stdin, s.input, err = os.Pipe()
		if err != nil {
			return err
		}
	}
	s.process.stdout, err = s.pipeTo(s.client.stdout)
	if err != nil {
		return err
	}
	if s.client.stderr == s.client.stdout {
		// One pipe keeps the two streams in the order they were written.
		s.process.stderr = s.process.stdout
	} else {
		s.process.stderr, err = s.pipeTo(s.client.stderr)
		if err != nil {
			return err
		}
	}
	if config.UID == 0 && config.GID == 0 {
		return nil
	}
	for _, pipe := range []*os.File{s.process.stdin, s.process.stdout, s.process.stderr} {
		if pipe != nil {
			err = errors.Join(err, pipe.Chown(int(config.UID), int(config.GID)))
		}
	}
	return err
}

// pipeTo returns the write end of a pipe whose content is delivered to destination.
func (s *Streams) pipeTo(destination *os.File) (*os.File, error) {
	// The process writes directly to a logger's pipe, so there is nothing to copy.
	if destination == nil || s.client.logger != nil {
		return destination, nil
	}
	reader, writer, err := os.Pipe()
	if err == nil {
		s.outputs = append(s.outputs, newOutput(reader, destination))
	}
	return writer, err
}

// RuntimeIO returns either the pipes or the console socket that runc needs for the process. The
// other result is nil.
func (s *Streams) RuntimeIO() (runc.IO, runc.ConsoleSocket) {
	if s.consoleSocket != nil {
		return nil, s.consoleSocket
	}
	return &s.process, nil
}

// Start begins copying, once runc has created the process. It does not begin
// earlier because a failing runc writes its own error to the same pipes.
func (s *Streams) Start() error {
	s.process.close()
	if s.consoleSocket != nil {
		terminal, err := receiveTerminal(s.consoleSocket)
		if err != nil {
			return fmt.Errorf("receive the terminal from the OCI runtime: %w", err)
		}
		s.terminal = terminal
		s.outputs = []*output{newOutput(terminal.master, s.client.stdout)}
	}
	s.started = true
	for _, output := range s.outputs {
		go output.copy()
	}
	if s.client.stdin != nil {
		go s.copyInput()
	}
	return nil
}

func (s *Streams) copyInput() {
	if s.terminal == nil {
		_, _ = io.Copy(s.input, s.client.stdin)
		_ = s.input.Close()
		return
	}
	_, _ = io.Copy(s.terminal.master, s.client.stdin)
	// On a terminal, the only way to signal the end of input is to hang up. Clients rely on that
	// to end the shell of a user who has disconnected.
	s.hangUp()
}

// hangUp copies the terminal's buffered output, and then closes the terminal.
func (s *Streams) hangUp() {
	s.outputs[0].finish()
}

// ProcessExited ends a terminal's output. It does nothing for pipes, which end when their last
// writer closes them.
func (s *Streams) ProcessExited() {
	if s.terminal != nil {
		s.hangUp()
	}
}

// Settle waits briefly for the client to read what an exited process has written. containerd's
// client closes its fifos as soon as it deletes the process, and loses any output that is still in
// them.
func (s *Streams) Settle() {
	s.ProcessExited()
	begun := time.Now()
	progressed, backlog := begun, s.backlog()
	for delay := 50 * time.Microsecond; !s.settled(); delay = min(2*delay, 10*time.Millisecond) {
		if now := s.backlog(); now != backlog {
			progressed, backlog = time.Now(), now
		}
		if time.Since(progressed) > settleGrace || time.Since(begun) > readerGrace {
			return
		}
		time.Sleep(delay)
	}
}

// backlog counts the bytes in pipes and fifos that the client has not read yet.
func (s *Streams) backlog() (bytes int) {
	for _, output := range s.outputs {
		bytes += backlogOf(output.source)
	}
	for _, fifo := range s.client.outputKeepers {
		bytes += backlogOf(fifo)
	}
	return bytes
}

func (s *Streams) settled() bool {
	for _, output := range s.outputs {
		// A terminal does not report all the bytes that it buffers, so wait for its output to end.
		if !output.ended() && (s.terminal != nil || !output.caughtUp()) {
			return false
		}
	}
	return !slices.ContainsFunc(s.client.outputKeepers, func(fifo *os.File) bool { return backlogOf(fifo) > 0 })
}

// CloseStdin lets the process see the end of its input when the client closes
// the fifo.
func (s *Streams) CloseStdin() {
	closeFiles(s.client.stdinKeeper)
}

// Resize sets the size of the terminal, if there is one.
func (s *Streams) Resize(width, height uint16) error {
	if s.terminal == nil {
		return nil
	}
	err := control(s.terminal.master, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: width, Row: height})
	})
	if err != nil {
		return fmt.Errorf("resize the terminal (%w): %w", err, errdefs.ErrFailedPrecondition)
	}
	return nil
}

// Close delivers the output that is still on its way, then releases everything.
// The process must have exited.
func (s *Streams) Close() {
	s.process.close()
	if s.started {
		s.drain()
	}
	// Close the client's files first. That interrupts a blocked write to the client, which would
	// keep the source from closing.
	s.client.close()
	s.closeProcessSide()
}

func (s *Streams) closeProcessSide() {
	s.process.close()
	for _, output := range s.outputs {
		closeFiles(output.source)
	}
	if s.terminal != nil {
		closeFiles(s.terminal.slave)
	}
	if s.consoleSocket != nil {
		_ = s.consoleSocket.Close()
	}
	closeFiles(s.input)
}

func (s *Streams) drain() {
	if s.awaitOutputs(eofGrace) {
		return
	}
	for _, output := range s.outputs {
		output.finish()
	}
	s.awaitOutputs(readerGrace)
}

func (s *Streams) awaitOutputs(limit time.Duration) bool {
	timeout := time.After(limit)
	for _, output := range s.outputs {
		select {
		case <-output.done:
		case <-timeout:
			return false
		}
	}
	return true
}

// processEnds holds the process's ends of the pipes. It implements only the Set method of runc.IO,
// because go-runc calls no other.
type processEnds struct {
	runc.IO
	stdin, stdout, stderr *os.File
	null                  *os.File // /dev/null, used for any of the three that is nil
}

// Set gives runc the pipes.
func (p *processEnds) Set(cmd *exec.Cmd) {
	// Always set the outputs. Otherwise go-runc would capture them, and wait for the container to
	// close them.
	cmd.Stdin, cmd.Stdout, cmd.Stderr = cmp.Or(p.stdin, p.null), cmp.Or(p.stdout, p.null), cmp.Or(p.stderr, p.null)
}

func (p *processEnds) close() {
	closeFiles(p.stdin, p.stdout, p.stderr, p.null)
}

// closeFiles accepts files that are nil or closed already.
func closeFiles(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// control runs op on the file's descriptor. Unlike File.Fd, it leaves the file
// non-blocking, and keeps it from being closed meanwhile.
func control(file *os.File, op func(fd int) error) error {
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var opErr error
	if err := conn.Control(func(fd uintptr) { opErr = op(int(fd)) }); err != nil {
		return err
	}
	return opErr
}
