package task

import (
	"os/exec"
	"sync"
	"syscall"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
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

func TestASignalForAllProcessesIsDirectOnlyIfItReachesThemAll(t *testing.T) {
	for _, c := range []struct {
		name, namespaces string
		signal           unix.Signal
		runcCalls        []string
	}{
		{"SIGKILL to init ends its pid namespace", `{"type": "pid"}`, unix.SIGKILL, []string{}},
		{"another signal reaches only init", `{"type": "pid"}`, unix.SIGTERM, []string{"kill all"}},
		{"a shared pid namespace outlasts init", "", unix.SIGKILL, []string{"kill all"}},
	} {
		claim(t, c.name, func(r *rig) {
			r.writeSpec(`{"linux": {"namespaces": [` + c.namespaces + `]}}`)
			r.runRealInit()
			r.NoError(errorOf(r.service.Kill(r.Context(), &taskapi.KillRequest{ID: "c", Signal: uint32(c.signal), All: true})))
			r.Equal(c.runcCalls, r.ran()[2:])
		})
	}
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
		r.Equal([]string{"pause", "kill", "kill", "resume"}, r.ran()[2:], "crun does not thaw the container by itself")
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
