package cgroup

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// OOMWatch reports a cgroup's OOM events. A nil *OOMWatch reports none.
type OOMWatch struct {
	// notifier becomes readable when there may have been an OOM kill. inotify is not used, because
	// a host allows only 128 instances of it by default.
	notifier *os.File
	report   func()

	// mu is held from consuming an event until it is reported, so that Flush
	// cannot return in between.
	mu sync.Mutex
	// consume reports whether there was an OOM since its last call.
	consume func(fd int) bool
	// missedKill reports whether the cgroup is gone, and its pod has had an OOM kill that no watch
	// has seen. It is nil on cgroup v1, whose events outlast the cgroup.
	missedKill func() bool
}

// WatchOOM calls report for each OOM from now on. report must not block. The watch is nil if the
// cgroup has no memory controller.
func (g *Group) WatchOOM(report func()) (*OOMWatch, error) {
	w := &OOMWatch{report: report}
	var err error
	memory := g.controllers["memory"]
	switch {
	case g.unified != "":
		err = w.watchV2(g.unified)
	case memory != "":
		err = w.watchV1(memory)
	default:
		err = fs.ErrNotExist
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("watch for OOM kills: %w", err)
	}
	go w.run()
	return w, nil
}

// watchV2 uses memory.events itself, which wakes pollers when it changes.
func (w *OOMWatch) watchV2(unified folder) (err error) {
	w.notifier, err = os.OpenFile(unified.path("memory.events"), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	pod := podKillsOf(unified)
	var reported uint64
	w.consume = func(fd int) bool {
		var content [512]byte
		n, err := unix.Pread(fd, content[:], 0)
		if err != nil {
			return false
		}
		// The "oom" counter would also include the times that the limit was hit without a kill.
		count := parseTable(string(content[:n]))["oom_kill"]
		grew := count > reported
		reported = count
		if grew {
			pod.explainAll()
		}
		return grew
	}
	w.missedKill = func() bool { return !unified.exists() && pod.explainAll() }
	return nil
}

func (w *OOMWatch) watchV1(memory folder) error {
	control, err := os.Open(memory.path("memory.oom_control"))
	if err != nil {
		return err
	}
	defer control.Close()
	eventFD, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return err
	}
	if err := memory.write("cgroup.event_control", fmt.Sprintf("%d %d", eventFD, control.Fd())); err != nil {
		_ = unix.Close(eventFD)
		return err
	}
	w.notifier = os.NewFile(uintptr(eventFD), "oom eventfd")
	w.consume = func(fd int) bool {
		var count [8]byte
		_, err := unix.Read(fd, count[:])
		// Removing the cgroup signals the eventfd too, but only once.
		return err == nil && (memory.exists() || binary.NativeEndian.Uint64(count[:]) > 1)
	}
	return nil
}

func (w *OOMWatch) run() {
	if conn, err := w.notifier.SyscallConn(); err == nil {
		// The callback always returns false, so Read calls it at every wake-up until Close.
		_ = conn.Read(func(fd uintptr) bool {
			w.check(fd)
			return false
		})
	}
}

func (w *OOMWatch) check(fd uintptr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.consume(int(fd)) {
		w.report()
	}
}

// Flush returns when every OOM so far has been reported. The kernel records an OOM before it kills
// the process, so calling Flush before announcing an exit puts the OOM event first.
func (w *OOMWatch) Flush() {
	if w == nil {
		return
	}
	if conn, err := w.notifier.SyscallConn(); err == nil {
		_ = conn.Control(w.check)
	}
}

// ReportIfMissed is called after Flush if init's status is that of a SIGKILL. If systemd has removed
// the cgroup before its count could be read, an unexplained OOM kill in the pod is taken to be this one.
func (w *OOMWatch) ReportIfMissed() {
	if w == nil || w.missedKill == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.missedKill() {
		w.report()
	}
}

// Close ends the watch. Nothing is reported after it returns.
func (w *OOMWatch) Close() {
	if w != nil {
		_ = w.notifier.Close()
	}
}
