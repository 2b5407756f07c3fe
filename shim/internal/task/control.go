package task

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/containerd/go-runc"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
)

var errFinished = fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)

func (c *container) kill(ctx context.Context, p *process, signal int, all bool) error {
	err := c.signal(ctx, p, signal, all)
	// As in runc, signalling all processes succeeds even if the container has none left.
	if errors.Is(err, errFinished) && all && p == c.init && c.phaseNow() == live {
		return nil
	}
	return err
}

func (c *container) signal(ctx context.Context, p *process, signal int, all bool) error {
	c.mu.Lock()
	var err error
	direct := p != c.init || c.signalsInitDirectly(signal, all)
	switch {
	case p.status == tasktypes.Status_STOPPED:
		err = errFinished
	case p.pid == 0:
		err = fmt.Errorf("process %s has not started: %w", p.id, errdefs.ErrFailedPrecondition)
	case direct:
		err = p.handle.Signal(unix.Signal(signal))
		if errors.Is(err, os.ErrProcessDone) {
			err = errFinished
		}
	}
	c.mu.Unlock()
	if err != nil || direct {
		return err
	}

	err = c.runtime.Kill(ctx, c.id, signal, &runc.KillOpts{All: all})
	switch {
	case err == nil:
		// On cgroup v1, a frozen process dies only when it is thawed. runc has done that, and then
		// this fails, but crun has not.
		if signal == int(unix.SIGKILL) && c.state(c.init).GetStatus() == tasktypes.Status_PAUSED {
			_ = c.runtime.Resume(ctx, c.id)
		}
		return nil
	case isGone(err):
		return errFinished
	default:
		return runtimeError("kill", err)
	}
}

// signalsInitDirectly reports whether the shim can signal init itself, because runc would do
// nothing more. runc does more when it signals all processes, and when it thaws a paused container
// for SIGKILL. Any other runtime is always called, because in a sandboxing runtime the pid is not
// the workload's. mu must be held.
func (c *container) signalsInitDirectly(signal int, all bool) bool {
	reachesAll := signal == int(unix.SIGKILL) && c.ownsPIDNamespace
	return c.init.status == tasktypes.Status_RUNNING && !c.pausing.Load() &&
		c.runtimeConfig.Binary == runc.DefaultCommand && (!all || reachesAll)
}

func (c *container) pause(ctx context.Context) error {
	if err := c.require(c.init, "pause", tasktypes.Status_RUNNING); err != nil {
		return err
	}
	c.pausing.Store(true)
	defer c.pausing.Store(false)
	if err := c.runtime.Pause(ctx, c.id); err != nil {
		return runtimeError("pause", err)
	}
	c.moveTo(tasktypes.Status_PAUSED, "/tasks/paused", &eventtypes.TaskPaused{ContainerID: c.id})
	return nil
}

func (c *container) resume(ctx context.Context) error {
	if err := c.require(c.init, "resume", tasktypes.Status_PAUSED); err != nil {
		return err
	}
	if err := c.runtime.Resume(ctx, c.id); err != nil {
		return runtimeError("resume", err)
	}
	c.moveTo(tasktypes.Status_RUNNING, "/tasks/resumed", &eventtypes.TaskResumed{ContainerID: c.id})
	return nil
}

// moveTo sets init's status and publishes the event, unless init exited while runc was running.
func (c *container) moveTo(status tasktypes.Status, topic string, event proto.Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.init.status != tasktypes.Status_STOPPED {
		c.init.status = status
		c.config.Publish(topic, event)
	}
}

func (c *container) update(ctx context.Context, r *taskapi.UpdateTaskRequest) error {
	var resources specs.LinuxResources
	if err := json.Unmarshal(r.GetResources().GetValue(), &resources); err != nil {
		return fmt.Errorf("cannot decode the resources (%w): %w", err, errdefs.ErrInvalidArgument)
	}
	if err := c.require(c.init, "update", tasktypes.Status_CREATED, tasktypes.Status_RUNNING, tasktypes.Status_PAUSED); err != nil {
		return err
	}
	// runc ignores the device rules in an update, but crun applies them. Clients send those of the
	// spec as it was before the bundle was edited, so the update would undo the edits.
	resources.Devices = nil
	if err := c.runtime.Update(ctx, c.id, &resources); err != nil {
		return runtimeError("update", err)
	}
	return nil
}

// listProcesses lists the container's processes. An init that has exited stays in the list, like a
// zombie, until it is deleted. When containerd restarts, it deletes every task that has no
// processes, and would lose the exit status of a task that ended while it was down.
func (c *container) listProcesses(ctx context.Context) ([]*tasktypes.ProcessInfo, error) {
	state := c.state(c.init)
	if state.GetPid() == 0 {
		return nil, nil
	}
	var pids []int
	if state.GetStatus() != tasktypes.Status_STOPPED {
		var err error
		pids, err = c.runtime.Ps(ctx, c.id)
		if err != nil && !isGone(err) {
			return nil, runtimeError("ps", err)
		}
	}
	if len(pids) == 0 {
		pids = []int{int(state.GetPid())}
	}

	execIDs := map[int]string{}
	c.mu.Lock()
	for _, p := range c.execs {
		if p.status == tasktypes.Status_RUNNING {
			execIDs[p.pid] = p.id
		}
	}
	c.mu.Unlock()

	processes := make([]*tasktypes.ProcessInfo, len(pids))
	for i, pid := range pids {
		processes[i] = &tasktypes.ProcessInfo{Pid: uint32(pid)}
		if id, ok := execIDs[pid]; ok {
			var err error
			processes[i].Info, err = typeurl.MarshalAnyToProto(&runcoptions.ProcessDetails{ExecID: id})
			if err != nil {
				return nil, err
			}
		}
	}
	return processes, nil
}
