package task

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/shim/internal/bundle"
	"nvshim/shim/internal/stdio"
)

const (
	// runtimeGrace is how long runc may go on after its caller has given up.
	// Killing it can strand a cgroup or a half-made container, so that is the
	// last resort.
	runtimeGrace = 30 * time.Second

	// execGrace is the same for runc exec, which strands nothing, and which init's
	// exit has to wait for.
	execGrace = time.Second

	// neverRan is what Wait says of an abandoned process, which must not pass for a
	// success. containerd uses it for "unknown".
	neverRan = 255
)

// process is a container's init or one of its execs.
type process struct {
	id    string // the container's, for init
	stdio stdio.Config
	spec  specs.Process // of an exec

	turn    chan struct{} // holds a token during inTurn
	stopped chan struct{} // closed when it has stopped or is abandoned

	// The container's mu guards the rest.
	status tasktypes.Status
	pid    int
	exit   bundle.Exit
	// handle signals the process, from when it has a pid until it has stopped. It is a
	// pidfd where the kernel has them, and so cannot hit a later bearer of the pid.
	handle      *os.Process
	streams     *stdio.Streams // set from the launch until Delete
	stdinClosed bool
	// abandoned means that it will never start. It stays CREATED, as clients expect.
	abandoned bool
}

func newProcess(id string, config stdio.Config) *process {
	return &process{
		id:      id,
		stdio:   config,
		turn:    make(chan struct{}, 1),
		stopped: make(chan struct{}),
		status:  tasktypes.Status_CREATED,
	}
}

// inTurn runs op when no other op on the process is running. If ctx ends while
// op runs, inTurn returns and op goes on.
func (p *process) inTurn(ctx context.Context, op func(context.Context) error) error {
	select {
	case p.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	result := make(chan error, 1)
	go func() {
		ctx, cancel := outlast(ctx, runtimeGrace)
		defer cancel()
		err := op(ctx)
		<-p.turn
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// outlast returns a context that ends the given time after parent.
func outlast(parent context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	stop := context.AfterFunc(parent, func() { time.AfterFunc(grace, cancel) })
	return ctx, func() {
		stop()
		cancel()
	}
}

// require fails unless the process is in one of the given states. The
// container's mu must be held.
func (p *process) require(action string, allowed ...tasktypes.Status) error {
	if slices.Contains(allowed, p.status) {
		return nil
	}
	return fmt.Errorf("cannot %s %s in a %s state: %w", action, p.id, strings.ToLower(p.status.String()), errdefs.ErrFailedPrecondition)
}

// markStopped is for a process that was launched. The container's mu must be held.
func (p *process) markStopped(exit bundle.Exit) {
	p.status, p.exit = tasktypes.Status_STOPPED, exit
	if p.handle != nil {
		_ = p.handle.Release()
		p.handle = nil
	}
	if p.streams != nil {
		p.streams.ProcessExited()
	}
	close(p.stopped)
}

// abandon releases those who wait for a process that will never start. The
// container's mu must be held.
func (p *process) abandon() {
	if p.pid == 0 && !p.abandoned {
		p.abandoned = true
		close(p.stopped)
	}
}
