package cgroup

import (
	"cmp"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
)

// anticipating is set while a write is under way, which serves all callers.
var anticipating atomic.Bool

// AnticipateMove shortens the wait of a runtime that is about to move a process into
// a cgroup. It returns at once.
//
// The first move after a quiet spell sleeps for an RCU grace period, often over 10 ms,
// to take cgroup_threadgroup_rwsem. Those that follow soon do not. Moving ourselves to
// the cgroup that we are in changes nothing, and spends that period while the runtime
// is still starting up.
func AnticipateMove() {
	if !anticipating.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer anticipating.Store(false)
		own, err := Of(os.Getpid())
		if err != nil {
			return
		}
		// Where the mounts are not what they seem, the folder could be another cgroup's.
		folder, pid := cmp.Or(own.unified, own.controllers["pids"]), strconv.Itoa(os.Getpid())
		if members, _ := os.ReadFile(folder.path("cgroup.procs")); folder != "" && slices.Contains(strings.Fields(string(members)), pid) {
			_ = folder.write("cgroup.procs", pid)
		}
	}()
}
