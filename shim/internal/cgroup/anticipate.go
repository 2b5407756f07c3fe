package cgroup

import (
	"cmp"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
)

// anticipating is set while a move is under way. One move serves all concurrent callers.
var anticipating atomic.Bool

// AnticipateMove shortens the wait of an OCI runtime that is about to move a process into
// a cgroup. It returns at once.
//
// When no process on the host has changed cgroups for a while, the next move sleeps for an
// RCU grace period, often over 10 ms, to take the kernel's cgroup_threadgroup_rwsem. Moves
// that follow soon after do not sleep. So the shim moves itself into the cgroup that it is
// already in, which changes nothing, and the grace period passes while the runtime is
// still starting up.
func AnticipateMove(forExec bool) {
	// On cgroup v2, runc 1.4 and later start an exec inside its cgroup (CLONE_INTO_CGROUP),
	// so there is no move to anticipate.
	if forExec && isUnified() {
		return
	}
	if !anticipating.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer anticipating.Store(false)
		if own, err := Of(os.Getpid()); err == nil {
			own.rejoin(os.Getpid())
		}
	}()
}

// rejoin moves a process into the group, but only if the process is already there. With
// unusual cgroup mounts, the folder that Of has found could be another cgroup's.
func (g *Group) rejoin(pid int) {
	folder, member := cmp.Or(g.unified, g.controllers["pids"]), strconv.Itoa(pid)
	if slices.Contains(strings.Fields(folder.read("cgroup.procs")), member) {
		_ = folder.write("cgroup.procs", member)
	}
}
