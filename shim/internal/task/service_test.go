package task

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"nvshim/shim/internal/bundle"
)

func TestTheDaemonStopsAfterItsLastContainerOnly(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run()
		r.shutdown("another")
		r.ErrorIs(r.delete(r.Context()), errdefs.ErrFailedPrecondition)
		r.exit(initPid, 3)
		r.settled()
		r.NoError(r.delete(r.Context()))
		r.False(r.hasStopped())
		record, err := bundle.ReadRecord(r.bundle)
		r.NoError(err)
		r.True(record.Deleted)
		r.Equal(3, record.Exit.Status)

		r.shutdown("c")
		r.True(r.hasStopped())
		r.ErrorIs(r.create(r.Context(), "late"), errdefs.ErrUnavailable)
	})
}

func TestDeleteAbortsACreate(t *testing.T) {
	withRig(t, func(r *rig) {
		release := r.hold("create", func() error { return r.create(r.Context(), "c") })
		ctx, cancel := context.WithTimeout(r.Context(), 5*time.Second)
		defer cancel()
		r.ErrorIs(r.delete(ctx), context.DeadlineExceeded)
		r.shutdown("c")
		r.False(r.hasStopped())

		r.ErrorIs(release(), context.Canceled)
		r.Equal([]string{"create", "delete"}, r.ran())
		r.Empty(r.settled())
		r.True(r.stopsOnceTheBundleIsGone())
	})
}

func (r *rig) stopsOnceTheBundleIsGone() bool {
	r.service.Sweep(r.bundle)
	r.False(r.hasStopped())
	r.NoError(os.RemoveAll(r.bundle))
	r.service.Sweep(r.bundle)
	r.service.Sweep(r.bundle)
	return r.hasStopped()
}

func TestASweepEndsADroppedTaskUnlessItRuns(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run()
		r.False(r.stopsOnceTheBundleIsGone())
	})
	withRig(t, func(r *rig) {
		r.run()
		r.exit(initPid, 137)
		r.settled()
		r.True(r.stopsOnceTheBundleIsGone())
		r.Equal("delete", last(r.ran()))
	})
}

func TestAHungRuncIsCancelledSomeTimeAfterItsCaller(t *testing.T) {
	withRig(t, func(r *rig) {
		r.on("create", func(ctx context.Context) error {
			<-ctx.Done()
			return errors.New("killed")
		})
		ctx, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		began := time.Now()
		r.ErrorContains(r.create(ctx, "c"), "killed")
		r.Equal(time.Second+runtimeGrace, time.Since(began))
		r.Equal([]string{"create", "delete"}, r.ran())
	})
}

func TestASlowDeleteRunsOnAndIsAnsweredOnRetry(t *testing.T) {
	for _, retried := range []bool{true, false} {
		withRig(t, func(r *rig) {
			r.NoError(r.create(r.Context(), "c"))
			r.on("delete", func(context.Context) error {
				time.Sleep(15 * time.Second)
				return nil
			})
			ctx, cancel := context.WithTimeout(r.Context(), 5*time.Second)
			defer cancel()
			r.ErrorIs(r.delete(ctx), context.DeadlineExceeded)

			if retried {
				response, err := r.service.Delete(r.Context(), &taskapi.DeleteRequest{ID: "c"})
				r.NoError(err)
				r.EqualValues(137, response.GetExitStatus())
			}
			r.shutdown("c")
			r.Equal(retried, r.hasStopped())
			time.Sleep(15 * time.Second)
			r.True(retried || r.stopsOnceTheBundleIsGone())
			r.Equal([]string{"create", "delete"}, r.ran())
			r.Equal([]string{"create", "exit c 137", "delete"}, r.settled())
		})
	}
}

func TestErrorsHaveTheClassesThatClientsActOn(t *testing.T) {
	withRig(t, func(r *rig) {
		kill := func(execID string) error { return r.kill(execID, 0) }
		r.ErrorIs(kill(""), errdefs.ErrNotFound)
		r.run()
		r.ErrorIs(kill("unknown"), errdefs.ErrNotFound)
		r.NoError(r.exec("e"))
		r.ErrorIs(kill("e"), errdefs.ErrFailedPrecondition)
		r.ErrorIs(errorOf(r.service.Resume(r.Context(), &taskapi.ResumeRequest{ID: "c"})), errdefs.ErrFailedPrecondition)
		r.ErrorIs(errorOf(r.service.Stats(r.Context(), &taskapi.StatsRequest{ID: "c"})), errdefs.ErrNotFound, "no cgroup")

		r.on("kill", func(context.Context) error { return errors.New("exit status 1: container not running") })
		r.ErrorIs(kill(""), errdefs.ErrNotFound)

		ctx, cancel := context.WithTimeout(r.Context(), time.Hour)
		defer cancel()
		r.ErrorIs(errorOf(r.service.Wait(ctx, &taskapi.WaitRequest{ID: "c"})), context.DeadlineExceeded)
	})
}

func TestAFailedCreateGivesTheLastErrorOfRuncsLog(t *testing.T) {
	withRig(t, func(r *rig) {
		r.on("create", func(context.Context) error {
			log := `{"level":"error","msg":"older"}` + "\n" + `{"level":"error","msg":"the cause"}` + "\n" + `{"level":"warning","msg":"noise"}` + "\n"
			return errors.Join(errors.New("exit status 1"), os.WriteFile(r.bundle+"/log.json", []byte(log), 0o600))
		})
		r.EqualError(r.create(r.Context(), "c"), "OCI runtime create failed: the cause")
	})
}

func TestACheckpointWithoutOptionsLeavesItsStatisticsWhereCRILooks(t *testing.T) {
	for _, c := range []struct{ name, folder string }{
		{"containerd 2.2.1 looks in the container's folder", "/io.containerd.grpc.v1.cri/containers/c"},
		{"later versions look in the archive's", "/io.containerd.grpc.v1.cri/containers/c/ctrd-checkpoint"},
	} {
		t.Run(c.name, func(t *testing.T) {
			root := t.TempDir()
			withRig(t, func(r *rig) {
				r.NoError(os.MkdirAll(root+c.folder, 0o700))
				r.NoError(os.Symlink(root+"/io.containerd.runtime.v2.task/k8s.io/c", r.bundle+"/work"))
				r.run()
				r.NoError(errorOf(r.service.Checkpoint(r.Context(), &taskapi.CheckpointTaskRequest{ID: "c", Path: "/to"})))
				r.Contains(r.ran(), "checkpoint /to "+root+c.folder+" --leave-running")
				r.DirExists(root + c.folder)
			})
		})
	}
}

func TestCheckpointAndRestore(t *testing.T) {
	withRig(t, func(r *rig) {
		response, err := r.service.Create(r.Context(), &taskapi.CreateTaskRequest{ID: "c", Bundle: r.bundle, Checkpoint: "/saved"})
		r.NoError(err)
		r.Zero(response.GetPid())
		r.Empty(r.ran())
		r.NoError(r.start(""))
		r.Equal(tasktypes.Status_RUNNING, r.status())

		exiting, err := anypb.New(&runcoptions.CheckpointOptions{Exit: true, WorkPath: "/work"})
		r.NoError(err)
		legacy := &anypb.Any{TypeUrl: "containerd.linux.runc.CheckpointOptions", Value: []byte("\x08\x01\x42\x04/old\x4a\x04/img")}
		for _, options := range []*anypb.Any{nil, exiting, legacy} {
			r.NoError(errorOf(r.service.Checkpoint(r.Context(), &taskapi.CheckpointTaskRequest{ID: "c", Path: "/to", Options: options})))
		}
		r.Equal([]string{"restore /saved", "checkpoint /to " + r.bundle + "/work/criu-work --leave-running", "checkpoint /to /work", "checkpoint /img /old"}, r.ran())
		r.Equal([]string{"create", "start", "checkpointed", "checkpointed", "checkpointed"}, r.settled())
	})
}

func TestEditsCanRuleOutARestore(t *testing.T) {
	withRig(t, func(r *rig) {
		r.edited.NoCheckpoint = errors.New("ruled out")
		r.EqualError(errorOf(r.service.Create(r.Context(), &taskapi.CreateTaskRequest{ID: "c", Bundle: r.bundle, Checkpoint: "/saved"})), "ruled out")
		r.Empty(r.ran())
	})
}

func TestEditsThatOnlyRuleOutCheckpointsChangeNothingElse(t *testing.T) {
	withRig(t, func(r *rig) {
		r.edited = Edited{NoCheckpoint: errors.New("ruled out")}
		r.on("create", func(context.Context) error { return errors.New("no luck") })
		r.ErrorContains(r.create(r.Context(), "c"), "no luck")
		r.Equal([]string{"create", "delete"}, r.ran(), "without Revise there is no second try")

		r.on("create", nil)
		r.run()
		r.EqualError(errorOf(r.service.Checkpoint(r.Context(), &taskapi.CheckpointTaskRequest{ID: "c", Path: "/to"})), "ruled out")
		r.Equal(tasktypes.Status_RUNNING, r.status())
		r.NoError(r.exec("e"))
		r.NoError(r.start("e"))
		r.Equal([]string{"create", "start", "exec"}, r.ran()[2:])
		r.Equal([]string{"create", "start", "exec-added", "exec-started"}, r.settled())
	})
}

// invalidByIs is an invalid argument to errors.Is, but not to errdefs.Resolve, which
// looks no further than the error that it wraps.
type invalidByIs struct{ error }

func (e invalidByIs) Is(target error) bool { return target == errdefs.ErrInvalidArgument }
func (e invalidByIs) Unwrap() error        { return e.error }

func TestAnErrorOfTheEditsReachesTheClientWithItsClassAndText(t *testing.T) {
	const text = `unknown GPU "9": use 0`
	for _, c := range []struct {
		name string
		err  error
		code codes.Code
	}{
		{"errdefs' own error is an invalid argument", errdefs.ErrInvalidArgument.WithMessage(text), codes.InvalidArgument},
		{"an error with an Is method is an invalid argument", invalidByIs{errors.New(text)}, codes.InvalidArgument},
		{"another error is unknown", errors.New(text), codes.Unknown},
	} {
		claim(t, c.name, func(r *rig) {
			r.editErr = c.err
			onTheWire := status.Convert(errgrpc.ToGRPC(r.create(r.Context(), "c")))
			r.Equal(c.code, onTheWire.Code())
			r.Equal(text, onTheWire.Message())
			r.Empty(r.ran())
		})
	}
}
