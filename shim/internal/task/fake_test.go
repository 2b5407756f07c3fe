package task

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/go-runc"
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"nvshim/shim/internal/bundle"
	"nvshim/shim/internal/cgroup"
	"nvshim/shim/internal/exits"
)

// Fake pids lie above the kernel's limit, so that no signal can reach a process.
const (
	initPid = 1<<23 + iota
	execPid
)

func TestMain(m *testing.M) {
	log.L.Logger.SetOutput(io.Discard)
	os.Exit(m.Run())
}

// rig is a service with a scripted runtime. It runs in a synctest bubble, so synctest.Wait returns
// once every goroutine of a race is blocked.
type rig struct {
	*testing.T
	*require.Assertions
	service *Service
	tracker exits.Tracker
	bundle  string
	edited  Edited
	editErr error
	// binary is the BinaryName option. Under runc's own name, signals bypass the script.
	binary  string
	initPid int
	// cgroup is a plain folder that stands for the container's cgroup, or "" for none.
	cgroup string

	mu      sync.Mutex
	during  map[string]func(context.Context) error // by runc verb
	calls   []string
	events  []string
	stopped bool
}

func withRig(t *testing.T, test func(*rig)) {
	t.Helper()
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{
			T: t, Assertions: require.New(t),
			bundle: dir, binary: "scripted", initPid: initPid,
			during: map[string]func(context.Context) error{},
		}
		r.writeSpec(`{"linux": {"namespaces": [{"type": "pid"}]}}`)
		r.service = NewService(Config{
			EditBundle:     func(context.Context, string) (Edited, error) { return r.edited, r.editErr },
			NewRuntime:     func(bundle.Runtime, string) Runtime { return fakeRuntime{r} },
			Exits:          &r.tracker,
			CgroupOf:       func(int) (*cgroup.Group, error) { return cgroup.V2(r.cgroup), nil },
			AnticipateMove: func(bool) {},
			Publish:        r.record,
			Stop: func() {
				r.mu.Lock()
				defer r.mu.Unlock()
				r.stopped = true
			},
		})
		test(r)
		// No goroutine may be left when a synctest bubble ends.
		r.exit(execPid, 0)
		r.exit(r.initPid, 0)
		time.Sleep(2 * runtimeGrace)
	})
}

// claim runs test as a subtest, on a rig of its own.
func claim(t *testing.T, name string, test func(*rig)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { withRig(t, test) })
}

func (r *rig) writeSpec(spec string) {
	r.NoError(os.WriteFile(r.bundle+"/config.json", []byte(spec), 0o600))
}

func (r *rig) record(topic string, event proto.Message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	line := strings.TrimPrefix(topic, "/tasks/")
	if exit, ok := event.(*eventtypes.TaskExit); ok {
		line = fmt.Sprint(line, " ", exit.GetID(), " ", exit.GetExitStatus())
	}
	r.events = append(r.events, line)
}

// settled returns the events so far, once nothing more can happen.
func (r *rig) settled() []string {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.events)
}

func (r *rig) hasStopped() bool {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stopped
}

func (r *rig) ran() []string {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.calls)
}

func (r *rig) exit(pid, status int) {
	r.tracker.Reaped(runc.Exit{Pid: pid, Status: status, Timestamp: time.Now()})
}

// on scripts what happens while runc runs.
func (r *rig) on(verb string, action func(context.Context) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.during[verb] = action
}

// exitDuring has a process exit, and lets the service react, before runc returns.
func (r *rig) exitDuring(verb string, pid, status int) {
	r.on(verb, func(context.Context) error {
		r.exit(pid, status)
		time.Sleep(time.Second)
		return nil
	})
}

// hold starts call, and returns while runc is running for it. release lets runc finish, and
// returns the error of call.
func (r *rig) hold(verb string, call func() error) (release func() error) {
	gate, result := make(chan struct{}), make(chan error, 1)
	r.on(verb, func(ctx context.Context) error {
		select {
		case <-gate:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	go func() { result <- call() }()
	synctest.Wait()
	return func() error {
		close(gate)
		return <-result
	}
}

func errorOf[R proto.Message](_ R, err error) error { return err }

func (r *rig) create(ctx context.Context, id string) error {
	options, err := typeurl.MarshalAnyToProto(&runcoptions.Options{BinaryName: r.binary})
	r.NoError(err)
	return errorOf(r.service.Create(ctx, &taskapi.CreateTaskRequest{ID: id, Bundle: r.bundle, Options: options}))
}

func (r *rig) start(execID string) error {
	return errorOf(r.service.Start(r.Context(), &taskapi.StartRequest{ID: "c", ExecID: execID}))
}

func (r *rig) run() {
	r.NoError(r.create(r.Context(), "c"))
	r.NoError(r.start(""))
}

func (r *rig) exec(execID string) error {
	return errorOf(r.service.Exec(r.Context(), &taskapi.ExecProcessRequest{ID: "c", ExecID: execID, Spec: &anypb.Any{Value: []byte("{}")}}))
}

func (r *rig) kill(execID string, signal unix.Signal) error {
	return errorOf(r.service.Kill(r.Context(), &taskapi.KillRequest{ID: "c", ExecID: execID, Signal: uint32(signal)}))
}

func (r *rig) pause() error {
	return errorOf(r.service.Pause(r.Context(), &taskapi.PauseRequest{ID: "c"}))
}

func (r *rig) delete(ctx context.Context) error {
	return errorOf(r.service.Delete(ctx, &taskapi.DeleteRequest{ID: "c"}))
}

func (r *rig) shutdown(id string) {
	r.NoError(errorOf(r.service.Shutdown(r.Context(), &taskapi.ShutdownRequest{ID: id})))
}

func (r *rig) status() tasktypes.Status {
	state, err := r.service.State(r.Context(), &taskapi.StateRequest{ID: "c"})
	r.NoError(err)
	return state.GetStatus()
}

type fakeRuntime struct{ rig *rig }

func (f fakeRuntime) do(ctx context.Context, verb string) error {
	f.rig.mu.Lock()
	f.rig.calls = append(f.rig.calls, verb)
	action := f.rig.during[verb]
	f.rig.mu.Unlock()
	if action == nil {
		return nil
	}
	return action(ctx)
}

func (f fakeRuntime) spawn(ctx context.Context, verb, pidFile string, pid int) error {
	if err := f.do(ctx, verb); err != nil {
		return err
	}
	return os.WriteFile(pidFile, []byte(strconv.Itoa(pid)), 0o600)
}

func (f fakeRuntime) Create(ctx context.Context, _, _ string, opts *runc.CreateOpts) error {
	return f.spawn(ctx, "create", opts.PidFile, f.rig.initPid)
}

func (f fakeRuntime) Restore(ctx context.Context, _, _ string, opts *runc.RestoreOpts) (int, error) {
	return 0, f.spawn(ctx, "restore "+opts.ImagePath, opts.PidFile, f.rig.initPid)
}

func (f fakeRuntime) Exec(ctx context.Context, _ string, _ specs.Process, opts *runc.ExecOpts) error {
	return f.spawn(ctx, "exec", opts.PidFile, execPid)
}

func (f fakeRuntime) Kill(ctx context.Context, _ string, _ int, opts *runc.KillOpts) error {
	if opts.All {
		return f.do(ctx, "kill all")
	}
	return f.do(ctx, "kill")
}

// Delete kills init, as --force does.
func (f fakeRuntime) Delete(ctx context.Context, _ string, _ *runc.DeleteOpts) error {
	err := f.do(ctx, "delete")
	if err == nil {
		f.rig.exit(f.rig.initPid, 137)
	}
	return err
}

func (f fakeRuntime) Checkpoint(ctx context.Context, _ string, opts *runc.CheckpointOpts, actions ...runc.CheckpointAction) error {
	words := []string{"checkpoint", opts.ImagePath, opts.WorkDir}
	for _, action := range actions {
		words = action(words)
	}
	return f.do(ctx, strings.Join(words, " "))
}

func (f fakeRuntime) Start(ctx context.Context, _ string) error  { return f.do(ctx, "start") }
func (f fakeRuntime) Pause(ctx context.Context, _ string) error  { return f.do(ctx, "pause") }
func (f fakeRuntime) Resume(ctx context.Context, _ string) error { return f.do(ctx, "resume") }

func (f fakeRuntime) Update(ctx context.Context, _ string, _ *specs.LinuxResources) error {
	return f.do(ctx, "update")
}

func (f fakeRuntime) Ps(ctx context.Context, _ string) ([]int, error) {
	return nil, f.do(ctx, "ps")
}
