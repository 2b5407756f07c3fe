package task

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"

	"nvshim/shim/internal/cgroup"
)

func TestAnExitBeforeThePidIsKnownIsKept(t *testing.T) {
	withRig(t, func(r *rig) {
		r.exitDuring("create", initPid, 9)
		r.NoError(r.create(r.Context(), "c"))
		r.Equal([]string{"create", "exit c 9"}, r.settled())
		r.ErrorIs(r.start(""), errdefs.ErrFailedPrecondition)
	})
}

func TestAnExitNeverPrecedesItsStart(t *testing.T) {
	withRig(t, func(r *rig) {
		r.exitDuring("start", initPid, 1)
		r.run()
		r.Equal([]string{"create", "start", "exit c 1"}, r.settled())
		r.Equal(tasktypes.Status_STOPPED, r.status())
	})
	withRig(t, func(r *rig) {
		r.run()
		r.exitDuring("exec", execPid, 2)
		r.NoError(r.exec("e"))
		r.NoError(r.start("e"))
		r.Equal([]string{"exec-added", "exec-started", "exit e 2"}, r.settled()[2:])
	})
}

func TestInitsExitWaitsForExecsWhoseExitsDoNotWait(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run()
		r.NoError(r.exec("e"))
		r.NoError(r.start("e"))
		r.exit(initPid, 1)
		r.NotContains(r.settled(), "exit c 1")
		r.exit(execPid, 137)
		r.Equal([]string{"exit e 137", "exit c 1"}, r.settled()[4:])
	})
	withRig(t, func(r *rig) {
		r.run()
		r.NoError(r.exec("first"))
		r.NoError(r.exec("second"))
		r.NoError(r.start("first"))
		release := r.hold("exec", func() error { return r.start("second") })
		r.exit(initPid, 1)
		r.exit(execPid, 137)
		r.Equal("exit first 137", last(r.settled()), "while another exec is starting")
		r.NoError(release())
		r.exit(execPid, 137)
		r.Equal([]string{"exec-started", "exit second 137", "exit c 1"}, r.settled()[6:])
	})
}

func last(lines []string) string {
	return lines[len(lines)-1]
}

func TestNoExecStartsAfterInitHasDied(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run()
		r.NoError(r.exec("e"))
		r.exit(initPid, 0)
		r.settled()
		r.ErrorIs(r.start("e"), errdefs.ErrFailedPrecondition)
		r.ErrorIs(r.exec("another"), errdefs.ErrFailedPrecondition)
		r.NotContains(r.ran(), "exec")
		r.NoError(errorOf(r.service.Wait(r.Context(), &taskapi.WaitRequest{ID: "c", ExecID: "e"})))
	})
}

func TestInASharedPIDNamespaceEvenAStartingExecIsKilled(t *testing.T) {
	withRig(t, func(r *rig) {
		r.writeSpec(`{"linux": {"namespaces": [{"type": "pid", "path": "/proc/1/ns/pid"}]}}`)
		r.run()
		r.NoError(r.exec("e"))
		r.exitDuring("kill all", execPid, 137)
		release := r.hold("exec", func() error { return r.start("e") })
		r.exit(initPid, 0)
		r.NotContains(r.ran(), "kill all", "it would miss the exec")
		r.NoError(release())
		r.NoError(errorOf(r.service.Wait(r.Context(), &taskapi.WaitRequest{ID: "c"})))
		r.Equal([]string{"exit e 137", "exit c 0"}, r.settled()[4:])
	})
}

func TestAFailedExecReleasesItsWaitersAndInitsExit(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run()
		r.NoError(r.exec("e"))
		r.on("exec", func(context.Context) error {
			r.exit(initPid, 0)
			return errors.New("container is stopped")
		})
		r.ErrorContains(r.start("e"), "OCI runtime exec failed: container is stopped")
		exit, err := r.service.Wait(r.Context(), &taskapi.WaitRequest{ID: "c", ExecID: "e"})
		r.NoError(err)
		r.EqualValues(neverRan, exit.GetExitStatus())
		r.ErrorContains(r.start("e"), "has failed to start before")
		r.Equal([]string{"exec-added", "exit c 0"}, r.settled()[2:])
	})
}

func TestAHungExecDelaysInitsExitByOneSecond(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run()
		r.NoError(r.exec("e"))
		release := r.hold("exec", func() error { return r.start("e") })
		r.exit(initPid, 0)
		// The limit is spelled out, so that a longer grace period in the service fails here.
		time.Sleep(time.Second - time.Millisecond)
		r.NotContains(r.settled(), "exit c 0", "runc exec has a second in which to finish")
		time.Sleep(time.Millisecond)
		r.Equal("exit c 0", last(r.settled()))
		r.Error(release())
	})
}

func TestASlowRuncBlocksNoReadAndNoKill(t *testing.T) {
	for _, c := range []struct {
		verb string
		call func(*rig) error
	}{
		{"create", func(r *rig) error { return r.create(r.Context(), "sibling") }},
		{"exec", func(r *rig) error { return r.start("e") }},
		{"pause", (*rig).pause},
	} {
		claim(t, "they are served during runc "+c.verb, func(r *rig) {
			r.run()
			r.NoError(r.exec("e"))
			release := r.hold(c.verb, func() error { return c.call(r) })
			r.Equal(tasktypes.Status_RUNNING, r.status())
			r.NoError(r.kill("", 0))
			r.NoError(errorOf(r.service.Pids(r.Context(), &taskapi.PidsRequest{ID: "c"})))
			r.exit(initPid, 0) // the sibling is about to get the same pid
			r.NoError(release())
		})
	}
}

// Changing a plain file does not wake the OOM watch. That simulates a watch that the scheduler has
// not run yet, so only the handling of the exit can find the OOM kill.
func TestAnOOMEventPrecedesTheExitThatItCauses(t *testing.T) {
	for _, c := range []struct {
		name   string
		victim int
		events []string
	}{
		{"an exec is killed", execPid, []string{"oom", "exit e 137"}},
		// Init's exit waits for the exec, but by then systemd may have removed the cgroup.
		{"init is killed", initPid, []string{"oom"}},
	} {
		claim(t, c.name, func(r *rig) {
			r.cgroup = r.TempDir()
			setKills := func(count string) {
				r.NoError(os.WriteFile(r.cgroup+"/memory.events", []byte("oom_kill "+count), 0o600))
			}
			setKills("0")
			r.run()
			r.NoError(r.exec("e"))
			r.NoError(r.start("e"))
			before := len(r.settled())

			setKills("1")
			r.exit(c.victim, 137)
			r.Equal(c.events, r.settled()[before:])
			r.exit(execPid, 137)
			r.exit(initPid, 137)
			r.Equal([]string{"oom", "exit e 137", "exit c 137"}, r.settled()[before:])
		})
	}
}

// systemd may remove the cgroup before the shim gets to read it. The pod's cgroup has counted the
// kill too, but it also counts those of the other containers.
func TestAnOOMKillIsFoundAfterItsCgroupIsGone(t *testing.T) {
	const pod = "kubepods-pod1.slice"
	for _, c := range []struct {
		name, parent, parentKills string
		status                    int
		stays, neighbourKilled    bool
		events                    []string
	}{
		{name: "the pod has counted a kill", parent: pod, parentKills: "4", status: 137, events: []string{"oom", "exit c 137"}},
		{name: "the pod's kills are older than the container", parent: pod, parentKills: "3", status: 137, events: []string{"exit c 137"}},
		{name: "the container has ended by itself", parent: pod, parentKills: "4", status: 1, events: []string{"exit c 1"}},
		{name: "the kill was a neighbour's", parent: pod, parentKills: "4", status: 137, neighbourKilled: true, events: []string{"exit c 137"}},
		{name: "the container's own count is still there", parent: pod, parentKills: "4", status: 137, stays: true, events: []string{"exit c 137"}},
		{name: "the parent is shared with other programs", parent: "system.slice", parentKills: "4", status: 137, events: []string{"exit c 137"}},
	} {
		claim(t, c.name, func(r *rig) {
			parent := r.TempDir() + "/" + c.parent
			r.cgroup = parent + "/container"
			setKills := func(folder, count string) {
				r.NoError(os.MkdirAll(folder, 0o700))
				r.NoError(os.WriteFile(folder+"/memory.events", []byte("oom_kill "+count), 0o600))
			}
			setKills(r.cgroup, "0")
			setKills(parent+"/neighbour", "0")
			setKills(parent, "3")
			neighbour, err := cgroup.V2(parent + "/neighbour").WatchOOM(func() {})
			r.NoError(err)
			defer neighbour.Close()
			r.run()
			before := len(r.settled())

			setKills(parent, c.parentKills)
			if c.neighbourKilled {
				setKills(parent+"/neighbour", "1")
				neighbour.Flush()
			}
			if !c.stays {
				r.NoError(os.RemoveAll(r.cgroup))
			}
			r.exit(initPid, c.status)
			r.Equal(c.events, r.settled()[before:])
		})
	}
}

func TestOneIDGoesToOneOfManyExecs(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run()
		results := make(chan error)
		for range 20 {
			go func() { results <- r.exec("e") }()
		}
		refused := 0
		for range 20 {
			if errors.Is(<-results, errdefs.ErrAlreadyExists) {
				refused++
			}
		}
		r.Equal(19, refused)
	})
}

func TestAnExitDuringPauseIsNotUndone(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run()
		r.exitDuring("pause", initPid, 0)
		r.NoError(r.pause())
		r.Equal(tasktypes.Status_STOPPED, r.status())
		r.Equal("exit c 0", last(r.settled()))
	})
}
