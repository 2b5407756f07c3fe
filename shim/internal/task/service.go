// Package task is containerd's task service, on top of runc.
//
// Three rules keep it free of races:
//
//   - No mutex is held while runc runs. Calls that change a process run one at a time
//     (process.exclusively). Kill, and calls that only read, never wait for them.
//   - A runc command that has started gets time to finish, even if its caller has given up,
//     so that the service's state matches what runc did.
//   - An event is queued under the same mutex as the change that it announces. A process's
//     exit is handled only after its start was announced, and init's exit is announced after
//     those of all execs (container.watchInit).
package task

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"nvshim/shim/internal/bundle"
	"nvshim/shim/internal/cgroup"
	"nvshim/shim/internal/exits"
)

// Edited tells the service how a bundle's edits affect later calls for that container. The zero
// value has no effect.
type Edited struct {
	// NoCheckpoint, if set, is the error for a checkpoint or a restore.
	NoCheckpoint error
	// ExecGroups are added to the groups of each exec. An exec's spec comes from the client, so it
	// lacks the bundle's edits.
	ExecGroups []uint32
	// Revise, if set, is called when the OCI runtime has failed to create the
	// container. If it reports that it changed the bundle, the runtime runs again.
	Revise func(ctx context.Context) bool
}

// Config connects the service to the rest of the daemon.
type Config struct {
	Namespace string
	// EditBundle runs before anything else is done for a new container.
	EditBundle func(ctx context.Context, dir string) (Edited, error)
	// ChooseBinary, if it is not nil, may replace a BinaryName option that is not empty.
	ChooseBinary func(ctx context.Context, name string) (string, error)
	// NewRuntime returns the client for the container whose bundle is dir.
	NewRuntime func(runtime bundle.Runtime, dir string) Runtime
	Exits      *exits.Tracker
	// CgroupOf returns the cgroup that a process is in.
	CgroupOf func(pid int) (*cgroup.Group, error)
	// AnticipateMove is called shortly before the runtime makes a process, which it will put
	// into a cgroup. It must not block.
	AnticipateMove func(forExec bool)
	// Publish must not block.
	Publish func(topic string, event proto.Message)
	// Stop is called once, when the daemon should exit. It must not block.
	Stop func()
}

// Service serves the containers of one pod.
type Service struct {
	config Config

	// mu guards the fields below. Lock it before any container's mu.
	mu sync.Mutex
	// containers includes those that are being created. A deleted container stays until its
	// Shutdown, because a client whose Delete timed out calls State and then Delete again.
	containers map[string]*container
	stopped    bool
}

var _ taskapi.TTRPCTaskService = (*Service)(nil)

// NewService returns a service without containers.
func NewService(config Config) *Service {
	return &Service{config: config, containers: map[string]*container{}}
}

// Create sets up a container, but does not run its program. If Create fails, nothing is left of
// the container.
func (s *Service) Create(ctx context.Context, r *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	createCtx, cancel := context.WithCancel(log.WithLogger(ctx, log.G(ctx).WithField("id", r.GetID())))
	defer cancel()
	c := newContainer(s.config, r, cancel)
	if err := s.add(c); err != nil {
		return nil, err
	}
	defer close(c.created)

	if err := c.create(createCtx, r); err != nil {
		s.forget(c)
		// ttrpc cancels a call when its connection closes, so containerd may have died. Stop the
		// daemon, because a restarted containerd 1.6 assumes that any daemon that answers has a
		// task.
		if errors.Is(ctx.Err(), context.Canceled) {
			s.stopIfIdle()
		}
		return nil, err
	}
	return &taskapi.CreateTaskResponse{Pid: uint32(c.pid())}, nil
}

func (s *Service) add(c *container) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		return fmt.Errorf("the shim is shutting down, try again: %w", errdefs.ErrUnavailable)
	}
	// Forget deleted containers here too, because containerd 1.7 sends no Shutdown for the
	// containers of a sandbox.
	maps.DeleteFunc(s.containers, func(_ string, other *container) bool { return other.phaseNow() == deleted })
	if _, exists := s.containers[c.id]; exists {
		return fmt.Errorf("container %s: %w", c.id, errdefs.ErrAlreadyExists)
	}
	s.containers[c.id] = c
	return nil
}

func (s *Service) forget(c *container) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.containers[c.id] == c {
		delete(s.containers, c.id)
	}
}

func (s *Service) stopIfIdle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.containers {
		if c.phaseNow() != deleted {
			return
		}
	}
	if !s.stopped {
		s.stopped = true
		s.config.Stop()
	}
}

// lookup returns nil if there is no such container.
func (s *Service) lookup(id string) *container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.containers[id]
}

// live returns a container that has been created and not deleted.
func (s *Service) live(id string) (*container, error) {
	c := s.lookup(id)
	if c != nil && c.phaseNow() == live {
		return c, nil
	}
	return nil, noSuchContainer(id)
}

// process returns an exec, or init if execID is empty. It also finds the init of a deleted
// container.
func (s *Service) process(id, execID string) (*container, *process, error) {
	c := s.lookup(id)
	if c == nil || c.phaseNow() == creating {
		return nil, nil, noSuchContainer(id)
	}
	p, err := c.process(execID)
	return c, p, err
}

func noSuchContainer(id string) error {
	return fmt.Errorf("container %s: %w", id, errdefs.ErrNotFound)
}

// Delete removes an exec or a container that is not running. It aborts a Create
// that is under way, which is how containerd cancels one.
func (s *Service) Delete(ctx context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	if c := s.lookup(r.GetID()); c != nil && r.GetExecID() == "" {
		c.abortCreate()
		select {
		case <-c.created:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	err = p.exclusively(ctx, func(ctx context.Context) error {
		if p != c.init {
			return c.deleteExec(p)
		}
		return c.delete(ctx)
	})
	if err != nil {
		return nil, err
	}
	state := c.state(p)
	return &taskapi.DeleteResponse{Pid: state.GetPid(), ExitStatus: state.GetExitStatus(), ExitedAt: state.GetExitedAt()}, nil
}

// Shutdown is what containerd calls after it has deleted a container. The daemon stops if no other
// container is left.
func (s *Service) Shutdown(_ context.Context, r *taskapi.ShutdownRequest) (*emptypb.Empty, error) {
	if c := s.lookup(r.GetID()); c != nil && c.phaseNow() == deleted {
		s.forget(c)
	}
	s.stopIfIdle()
	return &emptypb.Empty{}, nil
}

// Sweep deletes the tasks that containerd has dropped, and stops the daemon if none is left.
// daemonBundle is the bundle that the daemon was started for.
//
// containerd drops a task after a timeout, a lost connection or a failure of its own. It may then
// send Delete and Shutdown too early, or never. But it always kills the container and removes the
// bundle, so Sweep looks for tasks that are not running and have no bundle.
func (s *Service) Sweep(daemonBundle string) {
	s.mu.Lock()
	containers := slices.Collect(maps.Values(s.containers))
	s.mu.Unlock()

	for _, c := range containers {
		if c.phaseNow() == creating || c.deletable(c.init) != nil || !bundle.IsGone(c.bundle) {
			continue
		}
		ctx, cancel := context.WithTimeout(context.Background(), runtimeGrace)
		if err := c.init.exclusively(ctx, c.delete); err != nil {
			c.log().WithError(err).Warn("cannot delete a task that containerd has dropped")
		} else {
			s.forget(c)
		}
		cancel()
	}
	if len(containers) == 0 && bundle.IsGone(daemonBundle) {
		s.stopIfIdle()
	}
}

// Connect tells containerd the daemon's pid and, if there is one, the task's.
func (s *Service) Connect(_ context.Context, r *taskapi.ConnectRequest) (*taskapi.ConnectResponse, error) {
	response := &taskapi.ConnectResponse{ShimPid: uint32(os.Getpid())}
	if c, err := s.live(r.GetID()); err == nil {
		response.TaskPid = uint32(c.pid())
	}
	return response, nil
}
