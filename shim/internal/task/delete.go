package task

import (
	"context"
	"maps"
	"slices"
	"sync"

	eventtypes "github.com/containerd/containerd/api/events"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/go-runc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"nvshim/shim/internal/bundle"
)

func (c *container) deletable(p *process) error {
	return c.require(p, "delete", tasktypes.Status_CREATED, tasktypes.Status_STOPPED)
}

// delete must be called inside c.init.exclusively. It can be called again after a failure, and does
// nothing after a success.
func (c *container) delete(ctx context.Context) error {
	if c.phaseNow() == deleted {
		return nil
	}
	if err := c.deletable(c.init); err != nil {
		return err
	}
	if err := c.removeFromRuntime(ctx); err != nil {
		return err
	}
	// If init was never started, runc has just killed it. If it was never even launched, no exit
	// will arrive, so stop waiting for one.
	c.mu.Lock()
	c.init.abandon()
	c.mu.Unlock()
	select {
	case <-c.init.stopped:
	case <-ctx.Done():
		return ctx.Err()
	}

	c.releaseProcesses(ctx)
	if err := bundle.UnmountRootfs(c.bundle); err != nil {
		return err
	}
	exit := c.init.exit // This no longer changes once stopped is closed.
	c.saveRecord(bundle.Record{Exit: &exit, Deleted: true})

	c.mu.Lock()
	defer c.mu.Unlock()
	c.phase = deleted
	c.config.Publish("/tasks/delete", &eventtypes.TaskDelete{
		ContainerID: c.id,
		Pid:         uint32(exit.Pid),
		ExitStatus:  uint32(exit.Status),
		ExitedAt:    timestamppb.New(exit.At),
	})
	return nil
}

// removeFromRuntime succeeds if runc does not know the container, as after a
// failed create or a checkpoint that ended it.
func (c *container) removeFromRuntime(ctx context.Context) error {
	// Make a new client, because the bundle that holds runc's log may have been removed since
	// Create.
	runtime := c.config.NewRuntime(c.runtimeConfig, c.bundle)
	// Try without --force first, because with it runc waits 100 ms even for a container that is
	// dead.
	if c.state(c.init).GetStatus() == tasktypes.Status_STOPPED {
		err := runtime.Delete(ctx, c.id, nil)
		if err == nil {
			return nil
		}
		if !isGone(err) {
			c.log().WithError(err).Warn("the OCI runtime failed to delete the container, and will be forced to")
		}
	}
	err := runtime.Delete(ctx, c.id, &runc.DeleteOpts{Force: true})
	if err != nil && !isGone(err) {
		return runtimeError("delete", err)
	}
	return nil
}

// releaseProcesses closes init's streams, and deletes the execs that the client left behind. It
// handles them concurrently, because each may have to wait for a reader that has gone.
func (c *container) releaseProcesses(ctx context.Context) {
	c.mu.Lock()
	execs := slices.Collect(maps.Values(c.execs))
	c.mu.Unlock()

	var released sync.WaitGroup
	for _, p := range execs {
		released.Go(func() {
			if err := p.exclusively(ctx, func(context.Context) error { return c.deleteExec(p) }); err != nil {
				c.log().WithError(err).Warnf("cannot delete process %s", p.id)
			}
		})
	}
	c.closeStreams(c.init)
	released.Wait()
}
