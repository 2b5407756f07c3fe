package stdio

import (
	"errors"
	"os"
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
	failed      bool     // a write has failed, and that was logged
	done        chan struct{}
}

func newOutput(source, destination *os.File) *output {
	return &output{source: source, destination: destination, done: make(chan struct{})}
}

// copy runs until the source ends or finish is called, then closes both files.
func (o *output) copy() {
	defer close(o.done)
	defer closeFiles(o.source, o.destination)
	buffer := make([]byte, bufferSize)
	for {
		n, err := o.source.Read(buffer)
		o.write(buffer[:n])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			o.copyBuffered(buffer)
		}
		if err != nil {
			return
		}
	}
}

// finish makes copy end with what the source holds now.
func (o *output) finish() {
	_ = o.source.SetReadDeadline(time.Now())
}

func (o *output) copyBuffered(buffer []byte) {
	for copied := 0; copied < maxBuffered; {
		var n int
		err := control(o.source, func(fd int) (err error) {
			n, err = unix.Read(fd, buffer)
			return err
		})
		if err != nil || n == 0 {
			return
		}
		o.write(buffer[:n])
		copied += n
	}
}

// write drops what the destination refuses. A full log disk should cost the
// workload its output, not its life.
func (o *output) write(data []byte) {
	if len(data) == 0 || o.destination == nil {
		return
	}
	if _, err := o.destination.Write(data); err != nil && !o.failed {
		o.failed = true
		log.L.WithError(err).Warn("dropping a process's output")
	}
}
