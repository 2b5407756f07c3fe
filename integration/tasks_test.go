//go:build integration

package integration

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"nvshim/integration/internal/node"
)

// task describes a container for containerd's Go client.
type task struct {
	id     string
	script string // for sh; the default sleeps
	spec   []oci.SpecOpts
	io     cio.Creator // none by default
	image  string      // in place of debianImage
	// runtime and runtimeOptions default to ours, without options.
	runtime        string
	runtimeOptions proto.Message
	container      []containerd.NewContainerOpts // in place of a new snapshot
	opts           []containerd.NewTaskOpts
}

func withGPUs(devices string) []oci.SpecOpts {
	return []oci.SpecOpts{oci.WithEnv([]string{"NVIDIA_VISIBLE_DEVICES=" + devices})}
}

func inPod() oci.SpecOpts {
	return oci.WithAnnotations(map[string]string{"io.kubernetes.cri.sandbox-id": "pod"})
}

func withSpec(edit func(*specs.Spec)) oci.SpecOpts {
	return func(_ context.Context, _ oci.Client, _ *containers.Container, spec *specs.Spec) error {
		edit(spec)
		return nil
	}
}

func (h *host) tryContainer(t task) (containerd.Container, error) {
	image, err := h.client.GetImage(h.ctx, cmp.Or(t.image, debianImage))
	if err != nil {
		return nil, err
	}
	opts := t.container
	if opts == nil {
		opts = []containerd.NewContainerOpts{containerd.WithNewSnapshot(t.id, image)}
	}
	spec := []oci.SpecOpts{oci.WithImageConfig(image), oci.WithProcessArgs("sh", "-c", cmp.Or(t.script, "exec sleep 1000"))}
	return h.client.NewContainer(h.ctx, t.id, append(opts,
		containerd.WithImage(image),
		containerd.WithRuntime(cmp.Or(t.runtime, node.Runtime), t.runtimeOptions),
		containerd.WithNewSpec(append(spec, t.spec...)...))...)
}

func (h *host) tryCreate(ctx context.Context, t task) (containerd.Task, error) {
	container, err := h.tryContainer(t)
	if err != nil {
		return nil, err
	}
	if t.io == nil {
		t.io = cio.NullIO
	}
	return container.NewTask(ctx, t.io, t.opts...)
}

func (h *host) create(t task) containerd.Task {
	h.Helper()
	created, err := h.tryCreate(h.ctx, t)
	h.NoError(err)
	return created
}

func (h *host) start(t task) containerd.Task {
	h.Helper()
	created := h.create(t)
	h.NoError(created.Start(h.ctx))
	return created
}

// wait returns a process's exit status.
func (h *host) wait(p containerd.Process) int {
	h.Helper()
	ctx, cancel := context.WithTimeout(h.ctx, patience)
	defer cancel()
	exited, err := p.Wait(ctx)
	h.NoError(err)
	exit := <-exited
	h.NoError(exit.Error())
	return int(exit.ExitCode())
}

// finish waits for a process and its output, deletes it, and returns its status.
func (h *host) finish(p containerd.Process) int {
	h.Helper()
	status := h.wait(p)
	deleted, err := p.Delete(h.ctx)
	h.NoError(err)
	h.EqualValues(status, deleted.ExitCode())
	return status
}

func (h *host) status(p containerd.Process) containerd.ProcessStatus {
	h.Helper()
	status, err := p.Status(h.ctx)
	h.NoError(err)
	return status.Status
}

func shellProcess(script string) *specs.Process {
	return &specs.Process{Args: []string{"sh", "-c", script}, Cwd: "/", Env: []string{"PATH=/usr/sbin:/usr/bin"}}
}

var execCount atomic.Int64

func nextExecID() string {
	return fmt.Sprint("exec", execCount.Add(1))
}

func (h *host) startExec(t containerd.Task, process *specs.Process, io cio.Creator) containerd.Process {
	h.Helper()
	p, err := t.Exec(h.ctx, nextExecID(), process, io)
	h.NoError(err)
	h.NoError(p.Start(h.ctx))
	return p
}

// exec runs a script in a container, and returns its output.
func (h *host) exec(t containerd.Task, script string) string {
	h.Helper()
	var output buffer
	status := h.finish(h.startExec(t, shellProcess(script), output.asOutput()))
	h.Zero(status, output.String())
	return output.String()
}

// shimOf returns the pid of a running task's shim.
func shimOf(t containerd.Task) int {
	return parentOf(int(t.Pid()))
}

func (h *host) removeContainers() {
	h.Helper()
	all, err := h.client.Containers(h.ctx)
	h.NoError(err)
	for _, container := range all {
		t, err := container.Task(h.ctx, nil)
		if err == nil {
			_, err = t.Delete(h.ctx, containerd.WithProcessKill)
		}
		if !errdefs.IsNotFound(err) {
			h.NoError(err)
		}
		h.NoError(container.Delete(h.ctx, containerd.WithSnapshotCleanup))
	}
}

// buffer collects output while the test reads it.
type buffer struct {
	mu      sync.Mutex
	content bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.content.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.content.String()
}

func (b *buffer) asOutput() cio.Creator {
	return cio.NewCreator(cio.WithStreams(nil, b, b))
}

func (h *host) eventuallyPrints(b *buffer, text string) {
	h.Helper()
	h.eventually("the output has "+text, func() bool { return strings.Contains(b.String(), text) })
}

// eventLog holds task events as lines like "exit demo/exec1 0".
type eventLog struct {
	h     *host
	lines buffer
}

func (h *host) recordEvents() *eventLog {
	h.Helper()
	log := &eventLog{h: h}
	ctx, cancel := context.WithCancel(h.ctx)
	h.Cleanup(cancel)
	envelopes, _ := h.client.Subscribe(ctx, `topic~="^/tasks/"`, `topic=="/ready"`)
	ready := make(chan struct{})
	markReady := sync.OnceFunc(func() { close(ready) })
	go func() {
		for {
			select {
			case envelope := <-envelopes:
				if envelope.Topic == "/ready" {
					markReady()
				} else {
					_, _ = fmt.Fprintln(&log.lines, strings.TrimPrefix(envelope.Topic, "/tasks/"), describeEvent(envelope.Event))
				}
			case <-ctx.Done():
				return
			}
		}
	}()
	// Subscribe returns before containerd has registered the subscription.
	h.eventually("the subscription works", func() bool {
		h.NoError(h.client.EventService().Publish(h.ctx, "/ready", &eventtypes.TaskOOM{}))
		select {
		case <-ready:
			return true
		case <-time.After(10 * time.Millisecond):
			return false
		}
	})
	return log
}

func describeEvent(packed typeurl.Any) string {
	event, err := typeurl.UnmarshalAny(packed)
	switch e := event.(type) {
	case *eventtypes.TaskExit:
		if e.GetID() == e.GetContainerID() {
			return fmt.Sprint(e.GetID(), " ", e.GetExitStatus())
		}
		return fmt.Sprint(e.GetContainerID(), "/", e.GetID(), " ", e.GetExitStatus())
	case interface {
		GetContainerID() string
		GetExecID() string
	}:
		return e.GetContainerID() + "/" + e.GetExecID()
	case interface{ GetContainerID() string }:
		return e.GetContainerID()
	default:
		return fmt.Sprint("undecodable: ", err)
	}
}

// through waits for the given event, and returns all events up to and including it.
func (l *eventLog) through(last string) []string {
	l.h.Helper()
	var lines []string
	l.h.eventually("the event "+last, func() bool {
		lines = strings.Split(l.lines.String(), "\n")
		return slices.Contains(lines, last)
	})
	return lines[:slices.Index(lines, last)+1]
}
