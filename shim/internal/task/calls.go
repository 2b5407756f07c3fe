package task

import (
	"context"
	"fmt"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/types/known/emptypb"
)

// Start runs the program of a created container or exec.
func (s *Service) Start(ctx context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	err = p.exclusively(ctx, func(graceCtx context.Context) error {
		if p == c.init {
			return c.startInit(graceCtx)
		}
		return c.startExec(ctx, p)
	})
	if err != nil {
		return nil, err
	}
	return &taskapi.StartResponse{Pid: c.state(p).GetPid()}, nil
}

// State describes a process. It never runs runc.
func (s *Service) State(_ context.Context, r *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	return c.state(p), nil
}

// Wait returns when the process has stopped.
func (s *Service) Wait(ctx context.Context, r *taskapi.WaitRequest) (*taskapi.WaitResponse, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	select {
	case <-p.stopped:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	state := c.state(p)
	if state.GetPid() == 0 {
		state.ExitStatus = neverRan
	}
	return &taskapi.WaitResponse{ExitStatus: state.GetExitStatus(), ExitedAt: state.GetExitedAt()}, nil
}

// Kill signals a process, or all of a container's.
func (s *Service) Kill(ctx context.Context, r *taskapi.KillRequest) (*emptypb.Empty, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	return empty(c.kill(ctx, p, int(r.GetSignal()), r.GetAll()))
}

// Exec adds a process to a container, for Start to run.
func (s *Service) Exec(_ context.Context, r *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	c, err := s.live(r.GetID())
	if err != nil {
		return nil, err
	}
	return empty(c.addExec(r))
}

// ResizePty sets the size of a process's terminal, if it has one yet.
func (s *Service) ResizePty(_ context.Context, r *taskapi.ResizePtyRequest) (*emptypb.Empty, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if p.streams == nil {
		return empty(nil)
	}
	return empty(p.streams.Resize(uint16(r.GetWidth()), uint16(r.GetHeight())))
}

// CloseIO ends a process's input, now or as soon as it starts.
func (s *Service) CloseIO(_ context.Context, r *taskapi.CloseIORequest) (*emptypb.Empty, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p.stdinClosed = p.stdinClosed || r.GetStdin()
	if p.stdinClosed && p.streams != nil {
		p.streams.CloseStdin()
	}
	return empty(nil)
}

// Pause freezes a running container.
func (s *Service) Pause(ctx context.Context, r *taskapi.PauseRequest) (*emptypb.Empty, error) {
	return s.change(ctx, r.GetID(), (*container).pause)
}

// Resume thaws a paused container.
func (s *Service) Resume(ctx context.Context, r *taskapi.ResumeRequest) (*emptypb.Empty, error) {
	return s.change(ctx, r.GetID(), (*container).resume)
}

// Update changes a container's resource limits.
func (s *Service) Update(ctx context.Context, r *taskapi.UpdateTaskRequest) (*emptypb.Empty, error) {
	return s.change(ctx, r.GetID(), func(c *container, ctx context.Context) error { return c.update(ctx, r) })
}

// Checkpoint saves a container's state with CRIU.
func (s *Service) Checkpoint(ctx context.Context, r *taskapi.CheckpointTaskRequest) (*emptypb.Empty, error) {
	return s.change(ctx, r.GetID(), func(c *container, ctx context.Context) error { return c.checkpoint(ctx, r) })
}

// change runs op on a live container, when no other call is changing that container's init.
func (s *Service) change(ctx context.Context, id string, op func(*container, context.Context) error) (*emptypb.Empty, error) {
	c, err := s.live(id)
	if err != nil {
		return nil, err
	}
	return empty(c.init.exclusively(ctx, func(ctx context.Context) error { return op(c, ctx) }))
}

// Pids lists a container's processes.
func (s *Service) Pids(ctx context.Context, r *taskapi.PidsRequest) (*taskapi.PidsResponse, error) {
	c, err := s.live(r.GetID())
	if err != nil {
		return nil, err
	}
	processes, err := c.listProcesses(ctx)
	if err != nil {
		return nil, err
	}
	return &taskapi.PidsResponse{Processes: processes}, nil
}

// Stats reads a container's cgroup.
func (s *Service) Stats(_ context.Context, r *taskapi.StatsRequest) (*taskapi.StatsResponse, error) {
	c, err := s.live(r.GetID())
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	group := c.cgroup
	c.mu.Unlock()
	if group == nil {
		return nil, fmt.Errorf("cannot find the cgroup of container %s: %w", c.id, errdefs.ErrNotFound)
	}
	metrics, err := group.Stats()
	if err != nil {
		return nil, err
	}
	packed, err := typeurl.MarshalAnyToProto(metrics)
	if err != nil {
		return nil, err
	}
	return &taskapi.StatsResponse{Stats: packed}, nil
}

func empty(err error) (*emptypb.Empty, error) {
	if err != nil {
		return nil, err
	}
	return &emptypb.Empty{}, nil
}
