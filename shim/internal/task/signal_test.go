package task

import (
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/containerd/go-runc"
	"golang.org/x/sys/unix"
)

// runRealInit starts a container whose init is a real process, under runc's own name, so
// that the service may signal it directly. reap waits for that process, without telling
// the service, and returns the signal that ended it.
func (r *rig) runRealInit() (reap func() unix.Signal) {
	child := exec.Command("sleep", "30")
	r.NoError(child.Start())
	reap = sync.OnceValue(func() unix.Signal {
		_ = child.Wait()
		return child.ProcessState.Sys().(syscall.WaitStatus).Signal()
	})
	r.Cleanup(func() {
		_ = child.Process.Kill()
		reap()
	})
	r.binary, r.initPid = runc.DefaultCommand, child.Process.Pid
	r.run()
	return reap
}

func TestADirectSignalDoesNotWaitForRunc(t *testing.T) {
	withRig(t, func(r *rig) {
		reap := r.runRealInit()
		r.NoError(r.exec("e"))
		release := r.hold("exec", func() error { return r.start("e") })
		r.NoError(r.kill("", unix.SIGTERM))
		r.NotContains(r.ran(), "kill")
		r.Equal(unix.SIGTERM, reap())
		r.NoError(release())
	})
}

// On cgroup v1, a frozen process dies of SIGKILL only when runc thaws it.
func TestASignalGoesThroughRuncFromTheMomentThatAPauseBegins(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runRealInit()
		release := r.hold("pause", r.pause)
		r.NoError(r.kill("", unix.SIGKILL))
		r.Equal([]string{"pause", "kill"}, r.ran()[2:])
		r.NoError(release())
		r.NoError(r.kill("", unix.SIGKILL))
		r.Equal([]string{"pause", "kill", "kill"}, r.ran()[2:])
	})
}

func TestADirectSignalThatRacesWithTheExitFindsTheProcessFinished(t *testing.T) {
	withRig(t, func(r *rig) {
		reap := r.runRealInit()
		r.NoError(r.kill("", unix.SIGTERM))
		r.Equal(unix.SIGTERM, reap())
		r.ErrorIs(r.kill("", unix.SIGTERM), errdefs.ErrNotFound, "reaped, but the service has not heard of it")

		// The service releases its pidfd while these calls run.
		errs := make([]error, 20)
		var calls sync.WaitGroup
		for i := range errs {
			if i == len(errs)/2 {
				r.exit(r.initPid, 143)
			}
			calls.Go(func() { errs[i] = r.kill("", unix.SIGTERM) })
		}
		calls.Wait()
		r.Equal("exit c 143", last(r.settled()))
		for _, err := range append(errs, r.kill("", unix.SIGTERM)) {
			r.ErrorIs(err, errdefs.ErrNotFound)
		}
		r.NotContains(r.ran(), "kill")
	})
}
