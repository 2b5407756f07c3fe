package task

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/containerd/go-runc"
	"golang.org/x/sys/unix"
)

func (c *container) addExec(r *taskapi.ExecProcessRequest) error {
	config := c.init.stdio
	config.Stdin, config.Stdout, config.Stderr, config.Terminal = r.GetStdin(), r.GetStdout(), r.GetStderr(), r.GetTerminal()
	config.ID = r.GetExecID()
	p := newProcess(r.GetExecID(), config)
	if err := json.Unmarshal(r.GetSpec().GetValue(), &p.spec); err != nil {
		return fmt.Errorf("cannot decode the spec of process %s (%w): %w", p.id, err, errdefs.ErrInvalidArgument)
	}
	p.spec.Terminal = r.GetTerminal()
	for _, group := range c.edited.ExecGroups {
		if !slices.Contains(p.spec.User.AdditionalGids, group) {
			p.spec.User.AdditionalGids = append(p.spec.User.AdditionalGids, group)
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.init.require("exec in", tasktypes.Status_CREATED, tasktypes.Status_RUNNING); err != nil {
		return err
	}
	if _, exists := c.execs[p.id]; exists || p.id == "" {
		return fmt.Errorf("process id %q: %w", p.id, errdefs.ErrAlreadyExists)
	}
	c.execs[p.id] = p
	c.config.Publish("/tasks/exec-added", &eventtypes.TaskExecAdded{ContainerID: c.id, ExecID: p.id})
	return nil
}

// startExec must be called inside p.exclusively. callCtx is the context of the Start call itself,
// without the grace that exclusively adds.
func (c *container) startExec(callCtx context.Context, p *process) error {
	if err := c.admitStart(p); err != nil {
		return err
	}
	defer c.starting.Done()
	wanted, giveUp := context.WithCancel(callCtx)
	defer giveUp()
	defer context.AfterFunc(c.initAlive, giveUp)()
	ctx, cancel := withGrace(wanted, execGrace)
	defer cancel()
	if err := c.launchExec(ctx, p); err != nil || callCtx.Err() == nil {
		return err
	}

	// The process is running, but the caller has given up and assumes that the start failed. It
	// knows no pid to kill, and calls Delete next, which needs the process to have stopped.
	_ = c.kill(ctx, p, int(unix.SIGKILL), false)
	select {
	case <-p.stopped:
	case <-time.After(execGrace):
	}
	return callCtx.Err()
}

func (c *container) launchExec(ctx context.Context, p *process) error {
	// The files are named by a number, because the client chooses the exec's id, which could be a
	// path.
	c.mu.Lock()
	c.execCount++
	stem := filepath.Join(c.bundle, "exec-"+strconv.Itoa(c.execCount))
	c.mu.Unlock()
	files := launchFiles{verb: "exec", pidFile: stem + ".pid", logFile: stem + ".log"}
	defer os.Remove(files.pidFile)
	defer os.Remove(files.logFile)

	exited, err := c.launch(ctx, p, files, func(l launchOptions) error {
		return c.runtime.Exec(ctx, c.id, p.spec, &runc.ExecOpts{
			IO: l.io, ConsoleSocket: l.console, PidFile: l.pidFile, LogFile: l.logFile, Detach: true,
		})
	})

	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		p.abandon()
		return err
	}
	p.status = tasktypes.Status_RUNNING
	c.config.Publish("/tasks/exec-started", &eventtypes.TaskExecStarted{ContainerID: c.id, ExecID: p.id, Pid: uint32(p.pid)})
	oom := c.oom
	c.running.Go(func() {
		exit := exitOf(<-exited)
		oom.Flush()
		c.announceExit(p, exit)
	})
	return nil
}

// deleteExec must be called inside p.exclusively.
func (c *container) deleteExec(p *process) error {
	if err := c.deletable(p); err != nil {
		return err
	}
	c.closeStreams(p)

	c.mu.Lock()
	defer c.mu.Unlock()
	p.abandon()
	if c.execs[p.id] == p {
		delete(c.execs, p.id)
	}
	return nil
}
