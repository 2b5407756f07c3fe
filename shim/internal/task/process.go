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
	// runtimeGrace is how long runc may keep running after its caller has given up. Killing runc
	// is the last resort, because that can leave a cgroup or a half-created container behind.
	runtimeGrace = 30 * time.Second

	// execGrace replaces runtimeGrace for runc exec. It is short because killing that command
	// leaves nothing behind, and because init's exit has to wait for it.
	execGrace = time.Second

	// neverRan is the exit status that Wait reports for an abandoned process, which must not look
	// like a success. containerd uses this value for "unknown".
	neverRan = 255
)

// process is a container's init or one of its execs.
type process struct {
	id    string // the exec's id, or the container's id for init
	stdio stdio.Config
	spec  specs.Process // set only for an exec

	busy    chan struct{} // a semaphore that exclusively holds
	stopped chan struct{} // closed when the process has stopped or is abandoned

	// The container's mu guards the fields below.
	status tasktypes.Status
	pid    int
	exit   bundle.Exit
	// handle is for signalling the process. It is set from the launch until the process has
	// stopped. If the kernel supports pidfds, handle uses one, so a signal cannot reach another
	// process that has reused the pid.
	handle      *os.Process
	streams     *stdio.Streams // set from the launch until Delete
	stdinClosed bool
	// abandoned means that the process will never start. Its status stays CREATED, as clients
	// expect.
	abandoned bool
}

func newProcess(id string, config stdio.Config) *process {
	return &process{
		id:      id,
		stdio:   config,
		busy:    make(chan struct{}, 1),
		stopped: make(chan struct{}),
		status:  tasktypes.Status_CREATED,
	}
}

// exclusively waits until no other op is running on the process, and then runs op. If ctx is done
// while op runs, exclusively returns at once, and op gets runtimeGrace to finish.
func (p *process) exclusively(ctx context.Context, op func(context.Context) error) error {
	select {
	case p.busy <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	result := make(chan error, 1)
	go func() {
		ctx, cancel := withGrace(ctx, runtimeGrace)
		defer cancel()
		err := op(ctx)
		<-p.busy
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// withGrace returns a context that is cancelled when grace has passed since parent was done.
func withGrace(parent context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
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

// markStopped records the exit of a launched process. The container's mu must be held.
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

// abandon marks a process as one that will never start, and wakes the callers that wait for it. It
// does nothing if the process was launched. The container's mu must be held.
func (p *process) abandon() {
	if p.pid == 0 && !p.abandoned {
		p.abandoned = true
		close(p.stopped)
	}
}
