package stdio

import (
	"errors"
	"os"
	"sync"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"
)

const (
	bufferSize = 32 << 10
	// maxBuffered is the most that a pipe holds, short of raising a sysctl.
	maxBuffered = 1 << 20
)

// output copies one stream of a process to the client.
type output struct {
	source      *os.File
	destination *os.File // nil discards
	done        chan struct{}

	// moving is held while bytes are in neither file. It guards the rest.
	moving sync.Mutex
	buffer []byte
	failed bool // a write has failed, and that was logged
}

func newOutput(source, destination *os.File) *output {
	return &output{source: source, destination: destination, done: make(chan struct{})}
}

// copy runs until the source ends or finish is called, then closes both files.
func (o *output) copy() {
	defer close(o.done)
	defer closeFiles(o.source, o.destination)
	source, err := o.source.SyscallConn()
	if err != nil {
		return
	}
	for ended := false; !ended && err == nil; {
		err = source.Read(func(fd uintptr) (ready bool) {
			moved, err := o.move(int(fd))
			ended = moved <= 0
			return !errors.Is(err, unix.EAGAIN)
		})
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		_ = source.Control(func(fd uintptr) { o.copyBuffered(int(fd)) })
	}
}

// move passes on some of what the source holds, without waiting for more.
func (o *output) move(source int) (int, error) {
	o.moving.Lock()
	defer o.moving.Unlock()
	if o.buffer == nil {
		o.buffer = make([]byte, bufferSize)
	}
	n, err := unix.Read(source, o.buffer)
	if n > 0 {
		o.write(o.buffer[:n])
	}
	return n, err
}

// ended reports whether copy has returned.
func (o *output) ended() bool {
	select {
	case <-o.done:
		return true
	default:
		return false
	}
}

// caughtUp reports whether all that was written to a pipe has been passed on.
func (o *output) caughtUp() bool {
	if !o.moving.TryLock() {
		return false
	}
	defer o.moving.Unlock()
	return isEmpty(o.source)
}

// isEmpty is true of a closed file too.
func isEmpty(pipe *os.File) bool {
	var held int
	_ = control(pipe, func(fd int) (err error) {
		held, err = unix.IoctlGetInt(fd, unix.TIOCINQ)
		return err
	})
	return held == 0
}

// finish makes copy end with what the source holds now.
func (o *output) finish() {
	_ = o.source.SetReadDeadline(time.Now())
}

func (o *output) copyBuffered(source int) {
	for copied := 0; copied < maxBuffered; {
		moved, _ := o.move(source)
		if moved <= 0 {
			return
		}
		copied += moved
	}
}

// write drops what the destination refuses. A full log disk should cost the
// workload its output, not its life.
func (o *output) write(data []byte) {
	if o.destination == nil {
		return
	}
	if _, err := o.destination.Write(data); err != nil && !o.failed {
		o.failed = true
		log.L.WithError(err).Warn("dropping a process's output")
	}
}
