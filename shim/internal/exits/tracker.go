// Package exits delivers each exit that the reaper sees to the owner of the process.
//
// The pid of a container's process is only known after runc has returned, and
// by then the process may have exited and been reaped. So a Launch is opened
// before runc runs, and remembers exits until the pid is claimed.
package exits

import (
	"sync"

	"github.com/containerd/go-runc"
	"golang.org/x/sys/unix"
)

// Tracker routes exits. The zero value is ready for use.
type Tracker struct {
	// mu guards these maps and the map of every Launch. Nothing blocks while it is held, so the
	// reaper never has to wait long.
	mu       sync.Mutex
	claimed  map[int]chan runc.Exit
	launches map[*Launch]struct{}
}

// Launch remembers exits while a process may exist whose pid is not known yet.
type Launch struct {
	tracker *Tracker
	seen    map[int]runc.Exit
}

// Reaped reports an exit. It does not block.
func (t *Tracker) Reaped(exit runc.Exit) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if owner, ok := t.claimed[exit.Pid]; ok {
		delete(t.claimed, exit.Pid)
		owner <- exit
		return
	}
	for launch := range t.launches {
		launch.seen[exit.Pid] = exit
	}
}

// Launch starts remembering unclaimed exits, until Close.
func (t *Tracker) Launch() *Launch {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.launches == nil {
		t.launches, t.claimed = map[*Launch]struct{}{}, map[int]chan runc.Exit{}
	}
	launch := &Launch{tracker: t, seen: map[int]runc.Exit{}}
	t.launches[launch] = struct{}{}
	return launch
}

// Claim returns a channel that yields the exit of pid, once.
func (l *Launch) Claim(pid int) <-chan runc.Exit {
	l.tracker.mu.Lock()
	defer l.tracker.mu.Unlock()
	exited := make(chan runc.Exit, 1)
	// If the pid is still our child, the remembered exit was that of an earlier process with the
	// same pid.
	if exit, ok := l.seen[pid]; ok && !isChild(pid) {
		exited <- exit
	} else {
		l.tracker.claimed[pid] = exited
	}
	return exited
}

// Close stops remembering exits. The channels that Claim has returned keep working.
func (l *Launch) Close() {
	l.tracker.mu.Lock()
	defer l.tracker.mu.Unlock()
	delete(l.tracker.launches, l)
}

func isChild(pid int) bool {
	var info unix.Siginfo
	return unix.Waitid(unix.P_PID, pid, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) == nil
}
