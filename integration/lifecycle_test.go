//go:build integration

package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

func TestTheDaemonIsAChildOfInitAndTheParentOfItsContainers(t *testing.T) {
	onGPUHost(t, func(h *host) {
		running := h.start(task{id: "c", spec: withGPUs("0")})
		shim := shimOf(running)
		h.Equal([]int{shim}, pidsOf(node.Shim), "the one process left of start, daemon and hook")
		h.Equal(1, parentOf(shim))
		group, err := unix.Getpgid(shim)
		h.NoError(err)
		h.Equal(shim, group)
		h.Equal(shim, parentOf(int(h.startExec(running, shellProcess("exec sleep 1000"), cio.NullIO).Pid())))

		var own, containerds int
		_, err = fmt.Sscan(h.read(fmt.Sprintf("/proc/%d/oom_score_adj", shim))+h.read(fmt.Sprintf("/proc/%d/oom_score_adj", h.daemon.Pid())), &own, &containerds)
		h.NoError(err)
		h.Equal(min(containerds+1, 1000), own)
	})
}

func TestATaskGoesThroughItsLifeWithEventsInOrder(t *testing.T) {
	onEachCgroupVersion(t, func(h *host) {
		events := h.recordEvents()
		running := h.create(task{id: "c", spec: withGPUs("0")})
		h.Equal(containerd.Created, h.status(running))
		h.NoError(running.Start(h.ctx))
		h.Equal(containerd.Running, h.status(running))
		h.Error(running.Start(h.ctx))

		h.Equal(7, h.finish(h.startExec(running, shellProcess("exit 7"), cio.NullIO)))
		sleeper := h.startExec(running, shellProcess("exec sleep 1000"), cio.NullIO)
		_, err := running.Exec(h.ctx, sleeper.ID(), shellProcess("true"), cio.NullIO)
		h.True(errdefs.IsAlreadyExists(err), err)
		pids, err := running.Pids(h.ctx)
		h.NoError(err)
		h.ElementsMatch([]uint32{running.Pid(), sleeper.Pid()}, []uint32{pids[0].Pid, pids[1].Pid})

		h.NoError(running.Pause(h.ctx))
		h.Equal(containerd.Paused, h.status(running))
		h.Equal(containerd.Paused, h.status(sleeper))
		h.NoError(running.Resume(h.ctx))

		h.NoError(running.Kill(h.ctx, unix.SIGKILL))
		h.Equal(137, h.wait(running))
		h.Equal(containerd.Stopped, h.status(sleeper))
		h.True(errdefs.IsNotFound(running.Kill(h.ctx, unix.SIGKILL)))
		h.Equal(137, h.finish(running))

		h.Equal([]string{
			"create c", "start c",
			"exec-added c/exec1", "exec-started c/exec1", "exit c/exec1 7",
			"exec-added c/exec2", "exec-started c/exec2",
			"paused c", "resumed c",
			"exit c/exec2 137", "exit c 137", "delete c",
		}, events.through("delete c"))
	})
}

func TestAContainerSurvivesARestartOfContainerd(t *testing.T) {
	onGPUHost(t, func(h *host) {
		running := h.start(task{id: "c", spec: withGPUs("0"), script: `trap "exit 42" TERM; while sleep 0.05; do :; done`})
		shim := shimOf(running)

		h.daemon.Kill()
		h.startContainerd(node.WithoutCRI)

		events := h.recordEvents()
		h.Equal(containerd.Running, h.status(running))
		h.Equal(shim, shimOf(running))
		h.Contains(h.exec(running, "nvidia-smi"), simgpu.GPUs()[0].UUID)
		h.NoError(running.Kill(h.ctx, unix.SIGTERM))
		h.Equal(42, h.finish(running))
		h.Contains(events.through("delete c"), "exit c 42")
	})
}

func TestAPodSharesOneShimUntilItsLastContainerGoes(t *testing.T) {
	onGPUHost(t, func(h *host) {
		first := h.start(task{id: "first", spec: []oci.SpecOpts{inPod()}})
		second := h.start(task{id: "second", spec: append(withGPUs("1"), inPod())})
		shim := shimOf(first)
		h.Equal(shim, shimOf(second))
		h.NotEqual(shim, shimOf(h.start(task{id: "stranger"})))
		h.Equal("nvidia*\n", h.exec(first, listNodes))

		// The daemon's working directory goes with the first container.
		_, err := first.Delete(h.ctx, containerd.WithProcessKill)
		h.NoError(err)
		third := h.start(task{id: "third", spec: append(withGPUs("2"), inPod())})
		h.Equal(shim, shimOf(third))
		h.Contains(h.exec(second, "nvidia-smi"), simgpu.GPUs()[1].UUID)
		h.Contains(h.exec(third, "nvidia-smi"), simgpu.GPUs()[2].UUID)
	})
}

func TestATaskThatWasNeverStartedCanBeDeleted(t *testing.T) {
	onPlainHost(t, func(h *host) {
		events := h.recordEvents()
		h.create(task{id: "c"})
		// The Go client would kill it first.
		_, err := h.client.TaskService().Delete(h.ctx, &tasks.DeleteTaskRequest{ContainerID: "c"})
		h.NoError(err)
		h.Equal([]string{"create c", "exit c 137", "delete c"}, events.through("delete c"))
	})
}

func TestSignalsReachOneProcessOrAll(t *testing.T) {
	onPlainHost(t, func(h *host) {
		running := h.start(task{id: "c"})
		first := h.startExec(running, shellProcess("exec sleep 1000"), cio.NullIO)
		second := h.startExec(running, shellProcess("exec sleep 1000"), cio.NullIO)
		h.NoError(first.Kill(h.ctx, unix.SIGHUP))
		h.Equal(129, h.wait(first))
		h.True(errdefs.IsNotFound(first.Kill(h.ctx, unix.SIGHUP)))
		h.Equal(containerd.Running, h.status(second))

		h.NoError(running.Pause(h.ctx))
		_, err := running.Exec(h.ctx, "frozen", shellProcess("true"), cio.NullIO)
		h.ErrorContains(err, "paused")
		h.NoError(running.Kill(h.ctx, unix.SIGKILL, containerd.WithKillAll))
		h.Equal(137, h.wait(running))
		h.Equal(137, h.wait(second))

		h.NoError(running.Kill(h.ctx, unix.SIGKILL, containerd.WithKillAll))
		h.True(errdefs.IsNotFound(running.Kill(h.ctx, unix.SIGKILL)))
	})
}

func TestProcessesDoNotOutliveInitInASharedPIDNamespace(t *testing.T) {
	onPlainHost(t, func(h *host) {
		events := h.recordEvents()
		var output buffer
		running := h.start(task{id: "c", script: "sleep 1001 & echo forked; exec sleep 1000", spec: []oci.SpecOpts{oci.WithHostNamespace(specs.PIDNamespace)}, io: output.asOutput()})
		h.eventuallyPrints(&output, "forked")
		h.startExec(running, shellProcess("exec sleep 1002"), cio.NullIO)
		h.NoError(running.Kill(h.ctx, unix.SIGTERM))
		h.Equal(143, h.wait(running))
		h.Contains(events.through("exit c 143"), "exit c/exec1 137")
		h.eventually("init's child is gone", func() bool { return len(pidsOf("sleep 1001")) == 0 })
	})
}

func TestTheShimDescribesItself(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.True(strings.HasPrefix(h.must(node.Shim, "-version"), node.Runtime+" "))
		if !h.containerdAtLeast(2, 0) {
			return
		}
		info, err := h.client.RuntimeInfo(h.ctx, node.Runtime, nil)
		h.NoError(err)
		h.Equal(node.Runtime, info.Name)
		h.IsType(&features.Features{}, info.Features)
		h.Contains(info.Features.(*features.Features).Linux.Namespaces, "user")
	})
}
