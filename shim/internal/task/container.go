package task

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/containerd/go-runc"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"nvshim/shim/internal/bundle"
	"nvshim/shim/internal/cgroup"
	"nvshim/shim/internal/options"
	"nvshim/shim/internal/stdio"
)

type phase int

const (
	creating phase = iota
	live
	deleted
)

type container struct {
	config      Config
	id, bundle  string
	init        *process
	abortCreate context.CancelFunc
	created     chan struct{} // closed when Create has succeeded or failed

	// These are set by create, and fixed once the container is live.
	options          options.Options
	runtimeConfig    bundle.Runtime
	runtime          Runtime
	edited           Edited
	ownsPIDNamespace bool
	restoreFrom      *runc.CheckpointOpts // if Start is to restore a checkpoint

	// starting counts the Start calls in progress. running counts the execs that have started and
	// whose exit is not yet published. Init's exit waits for both to reach zero. No Start is
	// admitted once initAlive is done, so neither count can rise while it is waited for.
	starting, running sync.WaitGroup
	// initAlive is cancelled, with mu held, when init is reaped.
	initAlive  context.Context
	initReaped context.CancelFunc

	// pausing is set while the container may be frozen before its status says so.
	pausing atomic.Bool

	// mu guards the fields below and those of the container's processes.
	mu        sync.Mutex
	phase     phase
	execs     map[string]*process
	execCount int // counts every exec ever launched, to give its files a unique name
	cgroup    *cgroup.Group
	oom       *cgroup.OOMWatch
}

func newContainer(config Config, r *taskapi.CreateTaskRequest, abortCreate context.CancelFunc) *container {
	initAlive, initReaped := context.WithCancel(context.Background())
	return &container{
		initAlive:  initAlive,
		initReaped: initReaped,
		config:     config,
		id:         r.GetID(),
		bundle:     r.GetBundle(),
		init: newProcess(r.GetID(), stdio.Config{
			Stdin: r.GetStdin(), Stdout: r.GetStdout(), Stderr: r.GetStderr(), Terminal: r.GetTerminal(),
			ID: r.GetID(), Namespace: config.Namespace,
		}),
		abortCreate: abortCreate,
		created:     make(chan struct{}),
		execs:       map[string]*process{},
	}
}

func (c *container) log() *log.Entry {
	return log.L.WithField("id", c.id)
}

func (c *container) phaseNow() phase {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.phase
}

func (c *container) pid() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.init.pid
}

func (c *container) process(execID string) (*process, error) {
	if execID == "" {
		return c.init, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if p, ok := c.execs[execID]; ok {
		return p, nil
	}
	return nil, fmt.Errorf("process %s of container %s: %w", execID, c.id, errdefs.ErrNotFound)
}

func (c *container) require(p *process, action string, allowed ...tasktypes.Status) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return p.require(action, allowed...)
}

func (c *container) state(p *process) *taskapi.StateResponse {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := p.status
	if status == tasktypes.Status_RUNNING && c.init.status == tasktypes.Status_PAUSED {
		status = tasktypes.Status_PAUSED
	}
	return &taskapi.StateResponse{
		ID:         p.id,
		Bundle:     c.bundle,
		Pid:        uint32(p.pid),
		Status:     status,
		Stdin:      p.stdio.Stdin,
		Stdout:     p.stdio.Stdout,
		Stderr:     p.stdio.Stderr,
		Terminal:   p.stdio.Terminal,
		ExitStatus: uint32(p.exit.Status),
		ExitedAt:   timestamppb.New(p.exit.At),
	}
}

// startInit must be called inside c.init.exclusively.
func (c *container) startInit(ctx context.Context) error {
	if err := c.admitStart(c.init); err != nil {
		return err
	}
	defer c.starting.Done()
	if c.restoreFrom != nil {
		return c.restore(ctx)
	}
	if err := c.runtime.Start(ctx, c.id); err != nil {
		return runtimeError("start", err)
	}
	c.announceStart()
	return nil
}

func (c *container) admitStart(p *process) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := p.require("start", tasktypes.Status_CREATED); err != nil {
		return err
	}
	if p.abandoned {
		return fmt.Errorf("process %s has failed to start before: %w", p.id, errdefs.ErrFailedPrecondition)
	}
	if c.initAlive.Err() != nil {
		p.abandon()
		return fmt.Errorf("the init process of container %s has exited: %w", c.id, errdefs.ErrFailedPrecondition)
	}
	c.starting.Add(1)
	return nil
}

func (c *container) announceStart() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.init.status = tasktypes.Status_RUNNING
	c.config.Publish("/tasks/start", &eventtypes.TaskStart{ContainerID: c.id, Pid: uint32(c.init.pid)})
}

// watchCgroup must run before the container's program does, or it could miss an
// early OOM kill.
func (c *container) watchCgroup() {
	group, err := c.config.CgroupOf(c.pid())
	var oom *cgroup.OOMWatch
	if err == nil {
		oom, err = group.WatchOOM(func() { c.config.Publish("/tasks/oom", &eventtypes.TaskOOM{ContainerID: c.id}) })
	}
	if err != nil {
		c.log().WithError(err).Warn("cannot follow the container's cgroup")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cgroup, c.oom = group, oom
}

// watchInit waits for init to exit, and announces that after all other exits and OOM kills.
// Clients treat init's exit as the end of the container, and ignore later events.
func (c *container) watchInit(exited <-chan runc.Exit) {
	exit := exitOf(<-exited)
	c.mu.Lock()
	c.initReaped()
	oom := c.oom
	c.mu.Unlock()
	// Check for an OOM kill now, because systemd removes a cgroup as soon as it is empty.
	oom.Flush()
	if exit.Status == 128+int(unix.SIGKILL) {
		oom.ReportIfMissed()
	}

	c.starting.Wait()
	if !c.ownsPIDNamespace {
		c.killSurvivors()
	}
	c.running.Wait()
	oom.Close()

	c.saveRecord(bundle.Record{Exit: &exit})
	c.announceExit(c.init, exit)
}

// killSurvivors kills the processes that outlived init. The kernel does that only for a container
// that has its own PID namespace.
func (c *container) killSurvivors() {
	ctx, cancel := context.WithTimeout(context.Background(), runtimeGrace)
	defer cancel()
	err := c.runtime.Kill(ctx, c.id, int(unix.SIGKILL), &runc.KillOpts{All: true})
	if err != nil && !isGone(err) {
		c.log().WithError(err).Warn("cannot kill the processes that outlived init")
	}
	// Kill the execs directly too. Init's exit waits for them, and must not hang if runc failed.
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.execs {
		if p.handle != nil {
			_ = p.handle.Kill()
		}
	}
}

func exitOf(exit runc.Exit) bundle.Exit {
	return bundle.Exit{Pid: exit.Pid, Status: exit.Status, At: exit.Timestamp}
}

func (c *container) announceExit(p *process, exit bundle.Exit) {
	c.mu.Lock()
	streams := p.streams
	c.mu.Unlock()
	if streams != nil {
		streams.Settle()
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.config.Publish("/tasks/exit", &eventtypes.TaskExit{
		ContainerID: c.id,
		ID:          p.id,
		Pid:         uint32(exit.Pid),
		ExitStatus:  uint32(exit.Status),
		ExitedAt:    timestamppb.New(exit.At),
	})
	p.markStopped(exit)
}

// saveRecord writes the task's record. It only logs a failure, because the record matters only if
// the daemon dies, and a full disk must not prevent a container from ending.
func (c *container) saveRecord(record bundle.Record) {
	record.Runtime = c.runtimeConfig
	if err := record.Write(c.bundle); err != nil && !bundle.IsGone(c.bundle) {
		c.log().WithError(err).Warn("cannot update the task's record")
	}
}
