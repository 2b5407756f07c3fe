package task

import (
	"cmp"
	"context"
	"fmt"
	"os"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/errdefs"
	"github.com/containerd/go-runc"

	"nvshim/internal/problem"
	"nvshim/shim/internal/bundle"
	"nvshim/shim/internal/options"
)

func (c *container) create(ctx context.Context, r *taskapi.CreateTaskRequest) error {
	if err := c.configure(ctx, r); err != nil {
		return err
	}
	// The next steps leave things to clean up, so first write the record that `delete` needs.
	if err := (bundle.Record{Runtime: c.runtimeConfig}).Write(c.bundle); err != nil {
		return problem.Causef("cannot record the task (%w)", err).Remedyf("make room in containerd's state directory")
	}
	exited, err := c.build(ctx, r)
	// Drop the callback, so that the parsed spec it refers to can be garbage-collected.
	c.edited.Revise = nil
	if err == nil {
		// If the caller has given up, undo the work, because nobody would know that the container
		// exists.
		err = ctx.Err()
	}
	if err != nil {
		c.undoCreate(ctx, exited)
		return err
	}

	c.mu.Lock()
	c.phase = live
	c.config.Publish("/tasks/create", &eventtypes.TaskCreate{
		ContainerID: c.id,
		Bundle:      c.bundle,
		Rootfs:      r.GetRootfs(),
		IO:          &eventtypes.TaskIO{Stdin: r.GetStdin(), Stdout: r.GetStdout(), Stderr: r.GetStderr(), Terminal: r.GetTerminal()},
		Checkpoint:  r.GetCheckpoint(),
		Pid:         uint32(c.init.pid),
	})
	c.mu.Unlock()
	if exited != nil {
		c.watchCgroup()
		go c.watchInit(exited)
	}
	return nil
}

// configure does the steps of Create that leave nothing to undo if they fail.
func (c *container) configure(ctx context.Context, r *taskapi.CreateTaskRequest) (err error) {
	c.options, err = options.Decode(r.GetOptions())
	if err != nil {
		return err
	}
	c.edited, err = c.config.EditBundle(ctx, c.bundle)
	if errdefs.IsInvalidArgument(err) {
		// The conversion to a wire code misses some errors that IsInvalidArgument accepts.
		return errdefs.ErrInvalidArgument.WithMessage(err.Error())
	}
	if err != nil {
		return err
	}
	if checkpoint := cmp.Or(r.GetCheckpoint(), c.options.RestoreFrom); checkpoint != "" {
		if c.edited.NoCheckpoint != nil {
			return c.edited.NoCheckpoint
		}
		c.restoreFrom = &runc.CheckpointOpts{ImagePath: checkpoint, ParentPath: r.GetParentCheckpoint(), WorkDir: c.options.CriuWorkPath}
	}
	spec, err := bundle.ReadSpec(c.bundle)
	if err != nil {
		return err
	}
	c.ownsPIDNamespace = spec.OwnsPIDNamespace()
	// The pipes belong to the container's root user unless the options name an owner. Docker names
	// none, and neither does CRI when the handler has an options table.
	uid, gid := spec.RootOnHost()
	c.init.stdio.UID, c.init.stdio.GID = cmp.Or(c.options.IoUID, uid), cmp.Or(c.options.IoGID, gid)

	if c.config.ChooseBinary != nil && c.options.BinaryName != "" {
		c.options.BinaryName, err = c.config.ChooseBinary(ctx, c.options.BinaryName)
		if err != nil {
			return err
		}
	}
	c.runtimeConfig = bundle.NewRuntime(c.options.BinaryName, c.options.Root, c.config.Namespace)
	c.runtimeConfig.SystemdCgroup, err = c.usesSystemd(spec)
	if err != nil {
		return err
	}
	c.runtime = c.config.NewRuntime(c.runtimeConfig, c.bundle)
	return nil
}

// usesSystemd reports whether runc must use systemd's cgroup driver. The form of the cgroup path
// decides, because most clients can send the SystemdCgroup option only to containerd's own
// runtime.
func (c *container) usesSystemd(spec bundle.Spec) (bool, error) {
	path, fromPath, stated := spec.Linux.CgroupsPath, spec.HasSystemdCgroup(), c.options.SystemdCgroup
	switch {
	case stated == nil || *stated == fromPath:
		return fromPath, nil
	case fromPath:
		c.log().Warnf("SystemdCgroup is false, but the cgroup path %q is systemd's, so systemd is used: remove the option", path)
		return true, nil
	case path == "":
		return true, nil
	default:
		return false, problem.Causef("SystemdCgroup is set, but the cgroup path %q is not slice:prefix:name", path).
			Remedyf("remove the option, or switch the client (kubelet's cgroupDriver) to systemd")
	}
}

// build mounts the root and has runc create the container. The channel delivers init's exit. It is
// nil if no process was created.
func (c *container) build(ctx context.Context, r *taskapi.CreateTaskRequest) (<-chan runc.Exit, error) {
	// Docker and `ctr run --rootfs` send no mounts: the spec names their root.
	if len(r.GetRootfs()) > 0 {
		rootfs := bundle.Rootfs(c.bundle)
		if err := os.MkdirAll(rootfs, 0o711); err != nil {
			return nil, err
		}
		if err := mount.All(mount.FromProto(r.GetRootfs()), rootfs); err != nil {
			return nil, fmt.Errorf("mount the container's root: %w", err)
		}
	}
	if c.restoreFrom != nil {
		return nil, nil
	}
	return c.launch(ctx, c.init, c.initFiles("create"), func(l launchOptions) error {
		err := c.runCreate(ctx, l)
		if err == nil || ctx.Err() != nil || c.edited.Revise == nil || !c.edited.Revise(ctx) {
			return err
		}
		if err := l.streams.Renew(); err != nil {
			return err
		}
		l.io, l.console = l.streams.RuntimeIO()
		return c.runCreate(ctx, l)
	})
}

func (c *container) runCreate(ctx context.Context, l launchOptions) error {
	ctx, cancel := withGrace(ctx, runtimeGrace)
	defer cancel()
	return c.runtime.Create(ctx, c.id, c.bundle, &runc.CreateOpts{
		IO:            l.io,
		ConsoleSocket: l.console,
		PidFile:       l.pidFile,
		NoPivot:       c.options.NoPivotRoot,
		NoNewKeyring:  c.options.NoNewKeyring,
	})
}

// undoCreate cleans up after a failed Create. It publishes no event, because the container was
// never announced.
func (c *container) undoCreate(ctx context.Context, exited <-chan runc.Exit) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), runtimeGrace)
	defer cancel()
	removeErr := c.removeFromRuntime(ctx)
	if removeErr == nil && exited != nil {
		select {
		case exit := <-exited:
			c.mu.Lock()
			c.init.markStopped(exitOf(exit))
			c.mu.Unlock()
		case <-ctx.Done():
		}
	}
	c.closeStreams(c.init)
	if err := cmp.Or(removeErr, bundle.UnmountRootfs(c.bundle)); err != nil {
		c.log().WithError(err).Warn("cannot undo a failed create")
		return
	}
	c.saveRecord(bundle.Record{Deleted: true})
}
