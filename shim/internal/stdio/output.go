package stdio

import (
	"errors"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"
)

const (
	bufferSize = 16 << 10
	// A stream that has spliced floodBytes gets pipes of floodPipeSize for floodTime, which saves
	// most of its wake-ups. Passing 1 GiB through stdout then takes about 0.7 times as long as
	// with pipes of the usual size, and 0.75 times the shim's CPU time.
	floodBytes    = 16 << 20
	floodPipeSize = 256 << 10
	floodTime     = 5 * time.Second
	usualPipeSize = 64 << 10
	// maxBuffered is the most that a pipe can hold, unless fs.pipe-max-size has been raised.
	maxBuffered = 1 << 20
)

// output copies one stream of a process to the client.
type output struct {
	source      *os.File
	destination *os.File // If it is nil, the output is discarded.
	done        chan struct{}
	// flooded counts the bytes spliced since the pipes last had their usual size.
	flooded atomic.Int64

	// moving is held while bytes have left the source but not yet reached the destination. It also
	// guards the fields below.
	moving    sync.Mutex
	buffer    []byte
	canSplice bool
	failed    bool // a write has failed, and that was logged
}

func newOutput(source, destination *os.File) *output {
	return &output{source: source, destination: destination, done: make(chan struct{}), canSplice: isPipe(source) && isPipe(destination)}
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

// move passes some of the source's buffered bytes to the destination, without waiting for more.
func (o *output) move(source int) (int, error) {
	o.moving.Lock()
	defer o.moving.Unlock()
	if o.canSplice {
		if held := heldIn(source); held >= bufferSize {
			if moved := o.splice(source, held); moved > 0 {
				return moved, nil
			}
			o.canSplice = false
		}
	}
	if o.buffer == nil {
		o.buffer = make([]byte, bufferSize)
	}
	n, err := unix.Read(source, o.buffer)
	if n > 0 {
		o.write(o.buffer[:n])
	}
	return n, err
}

// splice moves bytes between the pipes without copying them. Use it only for large amounts,
// because each spliced piece takes a whole page of the destination's capacity, however small the
// piece is.
func (o *output) splice(source, held int) (moved int) {
	destination, err := o.destination.SyscallConn()
	if err != nil {
		return 0
	}
	_ = destination.Write(func(fd uintptr) (ready bool) {
		n, err := unix.Splice(source, nil, int(fd), nil, held, unix.SPLICE_F_NONBLOCK)
		moved = int(n)
		return !errors.Is(err, unix.EAGAIN)
	})
	total := o.flooded.Add(int64(moved))
	if total >= floodBytes && total-int64(moved) < floodBytes {
		_ = o.resize(floodPipeSize)
		time.AfterFunc(floodTime, o.narrow)
	}
	return moved
}

// narrow restores the usual size of the pipes, because the kernel limits the total size of each
// user's pipes. If the stream stays busy, splice enlarges them again.
func (o *output) narrow() {
	if errors.Is(o.resize(usualPipeSize), unix.EBUSY) {
		time.AfterFunc(floodTime, o.narrow)
		return
	}
	o.flooded.Store(0)
}

// resize sets the size of both pipes. It fails with EBUSY if one holds more bytes than that.
func (o *output) resize(size int) error {
	set := func(fd int) error {
		_, err := unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, size)
		return err
	}
	return errors.Join(control(o.source, set), control(o.destination, set))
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

// caughtUp reports whether everything in the source pipe has been passed to the destination.
func (o *output) caughtUp() bool {
	if !o.moving.TryLock() {
		return false
	}
	defer o.moving.Unlock()
	return backlogOf(o.source) == 0
}

// backlogOf returns the number of unread bytes in a pipe, or 0 if the file is closed.
func backlogOf(pipe *os.File) int {
	var held int
	_ = control(pipe, func(fd int) error {
		held = heldIn(fd)
		return nil
	})
	return held
}

func heldIn(pipe int) int {
	held, _ := unix.IoctlGetInt(pipe, unix.TIOCINQ)
	return held
}

func isPipe(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode().Type() == fs.ModeNamedPipe
}

// finish tells copy to pass on the bytes that are in the source now, and then return.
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

// write drops the data if the destination returns an error. When the log's disk is full, the
// workload should lose its output but keep running.
func (o *output) write(data []byte) {
	if o.destination == nil {
		return
	}
	if _, err := o.destination.Write(data); err != nil && !o.failed {
		o.failed = true
		log.L.WithError(err).Warn("dropping a process's output")
	}
}
