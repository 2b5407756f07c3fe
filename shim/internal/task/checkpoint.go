package task

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/containerd/go-runc"
	"google.golang.org/protobuf/proto"
)

func (c *container) checkpoint(ctx context.Context, r *taskapi.CheckpointTaskRequest) error {
	if c.edited.NoCheckpoint != nil {
		return c.edited.NoCheckpoint
	}
	if err := c.require(c.init, "checkpoint", tasktypes.Status_RUNNING, tasktypes.Status_PAUSED); err != nil {
		return err
	}
	var options runcoptions.CheckpointOptions
	if packed := r.GetOptions(); len(packed.GetValue()) > 0 {
		// containerd 1.x clients send the legacy type. Its fields are the same up to cgroups_mode,
		// but fields 8 and 9, the image path and the work path, are swapped.
		kind := path.Base(packed.GetTypeUrl())
		legacy := kind == "containerd.linux.runc.CheckpointOptions"
		if (kind != string(proto.MessageName(&options)) && !legacy) || proto.Unmarshal(packed.GetValue(), &options) != nil {
			return fmt.Errorf("checkpoint options of type %q: %w", packed.GetTypeUrl(), errdefs.ErrInvalidArgument)
		}
		if legacy {
			options.WorkPath, options.ImagePath = options.GetImagePath(), options.GetWorkPath()
		}
	}

	// Prefer the path in the options, because containerd 1.x does not copy it into the request.
	imageDir := cmp.Or(options.GetImagePath(), r.GetPath())
	workDir := options.GetWorkPath()
	if len(r.GetOptions().GetValue()) == 0 {
		workDir = c.criWorkDir()
	}
	temporary := workDir == ""
	if temporary {
		// containerd links "work" to a folder on disk, and removes it with the task.
		workDir = filepath.Join(c.bundle, "work", "criu-work")
	}
	var actions []runc.CheckpointAction
	if !options.GetExit() {
		actions = append(actions, runc.LeaveRunning)
	}
	err := c.runtime.Checkpoint(ctx, c.id, &runc.CheckpointOpts{
		ImagePath:                imageDir,
		WorkDir:                  workDir,
		ParentPath:               options.GetParentPath(),
		AllowOpenTCP:             options.GetOpenTcp(),
		AllowExternalUnixSockets: options.GetExternalUnixSockets(),
		AllowTerminal:            options.GetTerminal(),
		FileLocks:                options.GetFileLocks(),
		Cgroups:                  runc.CgroupMode(options.GetCgroupsMode()),
		EmptyNamespaces:          options.GetEmptyNamespaces(),
	}, actions...)
	if err != nil {
		return fmt.Errorf("%w (CRIU logs to %s)", runtimeError("checkpoint", err), filepath.Join(workDir, "dump.log"))
	}
	if temporary {
		_ = os.RemoveAll(workDir)
	}
	c.config.Publish("/tasks/checkpointed", &eventtypes.TaskCheckpointed{ContainerID: c.id, Checkpoint: imageDir})
	return nil
}

// criWorkDir returns the folder in which containerd's CRI plugin looks for CRIU's log and statistics,
// or "" if the container is not that plugin's. The plugin names the folder in the options, but sends
// those only to containerd's own runtime. containerd 2.2.1 fails if the statistics are not there,
// and later versions leave both files out of the archive.
func (c *container) criWorkDir() string {
	// The link leads to <containerd's root>/io.containerd.runtime.v2.task/<namespace>/<id>.
	work, err := os.Readlink(filepath.Join(c.bundle, "work"))
	if err != nil {
		return ""
	}
	container := filepath.Join(work, "../../../io.containerd.grpc.v1.cri/containers", c.id)
	// The later versions make a folder for the archive before they ask for the checkpoint.
	for _, dir := range []string{filepath.Join(container, "ctrd-checkpoint"), container} {
		if info, err := os.Lstat(dir); err == nil && info.IsDir() {
			return dir
		}
	}
	return ""
}

// restore is the Start of a container that was created from a checkpoint.
func (c *container) restore(ctx context.Context) error {
	exited, err := c.launch(ctx, c.init, c.initFiles("restore"), func(l launchOptions) error {
		_, err := c.runtime.Restore(ctx, c.id, c.bundle, &runc.RestoreOpts{
			CheckpointOpts: *c.restoreFrom,
			IO:             l.io,
			ConsoleSocket:  l.console,
			PidFile:        l.pidFile,
			NoPivot:        c.options.NoPivotRoot,
			NoSubreaper:    true,
			Detach:         true,
		})
		return err
	})
	if err != nil {
		return err
	}
	c.announceStart()
	c.watchCgroup()
	go c.watchInit(exited)
	return nil
}
