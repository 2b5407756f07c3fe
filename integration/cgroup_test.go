//go:build integration

package integration

import (
	"fmt"
	"testing"

	"github.com/containerd/cgroups/v3"
	"github.com/containerd/cgroups/v3/cgroup1"
	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	"github.com/containerd/cgroups/v3/cgroup2"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"github.com/google/go-cmp/cmp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"

	"nvshim/integration/internal/node"
)

func (h *host) metrics(t containerd.Task) proto.Message {
	h.Helper()
	metric, err := t.Metrics(h.ctx)
	h.NoError(err)
	var metrics proto.Message = &v1.Metrics{}
	if cgroups.Mode() == cgroups.Unified {
		metrics = &v2.Metrics{}
	}
	h.NoError(typeurl.UnmarshalTo(metric.GetData(), metrics))
	return metrics
}

// stockMetrics reads a cgroup with the library that the stock shim uses.
func (h *host) stockMetrics(t containerd.Task) proto.Message {
	h.Helper()
	if cgroups.Mode() == cgroups.Unified {
		group, err := cgroup2.Load("/" + namespace + "/" + t.ID())
		h.NoError(err)
		metrics, err := group.Stat()
		h.NoError(err)
		return metrics
	}
	group, err := cgroup1.Load(cgroup1.PidPath(int(t.Pid())))
	h.NoError(err)
	metrics, err := group.Stat(cgroup1.IgnoreNotExist)
	h.NoError(err)
	return metrics
}

func TestStatsEqualTheStockShims(t *testing.T) {
	onEachCgroupVersion(t, func(h *host) {
		running := h.start(task{id: "c"})
		h.exec(running, "check allocate 30; seq 1000000 >/tmp/file")
		h.NoError(running.Pause(h.ctx))

		// The library invents entries for a hugetlb controller that is not enabled.
		options := []cmp.Option{
			protocmp.Transform(),
			protocmp.SortRepeated(func(a, b *v1.HugetlbStat) bool { return a.GetPagesize() < b.GetPagesize() }),
			protocmp.SortRepeated(func(a, b *v2.HugeTlbStat) bool { return a.GetPagesize() < b.GetPagesize() }),
			protocmp.IgnoreFields(&v2.PSIData{}, "avg10", "avg60", "avg300"),
		}
		if !node.HasController("hugetlb") {
			options = append(options, protocmp.IgnoreFields(&v2.Metrics{}, "hugetlb"))
		}
		// The kernel folds its per-CPU counters in lazily, even while paused.
		var difference string
		defer func() { h.Empty(difference) }()
		h.eventually("both agree", func() bool {
			difference = cmp.Diff(h.stockMetrics(running), h.metrics(running), options...)
			return difference == ""
		})
		h.Greater(proto.Size(h.metrics(running)), 20)
		h.NoError(running.Resume(h.ctx))
	})
}

// watchMovesInto returns a function that reports whether a process has been moved into
// the cgroup of pid since that function was last called.
func (h *host) watchMovesInto(pid int) (moved func() bool) {
	h.Helper()
	controllers, unified, err := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", pid))
	h.NoError(err)
	folder := "/sys/fs/cgroup/pids" + controllers["pids"]
	if cgroups.Mode() == cgroups.Unified {
		folder = "/sys/fs/cgroup" + unified
	}
	watcher, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	h.NoError(err)
	h.Cleanup(func() { _ = unix.Close(watcher) })
	_, err = unix.InotifyAddWatch(watcher, folder+"/cgroup.procs", unix.IN_CLOSE_WRITE)
	h.NoError(err)
	return func() bool {
		_, err := unix.Read(watcher, make([]byte, 4096))
		return err == nil
	}
}

func TestTheShimAnticipatesRuncsCgroupMoveExceptForAnExecOnV2(t *testing.T) {
	onEachCgroupVersion(t, func(h *host) {
		moved := h.watchMovesInto(h.daemon.Pid())
		running := h.start(task{id: "c"})
		h.eventually("the shim has moved itself for Create", moved)

		h.exec(running, "true")
		if cgroups.Mode() == cgroups.Unified {
			h.False(moved())
		} else {
			h.eventually("the shim has moved itself for the exec", moved)
		}
		h.Equal(h.read(fmt.Sprintf("/proc/%d/cgroup", h.daemon.Pid())), h.read(fmt.Sprintf("/proc/%d/cgroup", shimOf(running))))
	})
}

func withMemoryLimit(bytes int64) oci.SpecOpts {
	return withSpec(func(spec *specs.Spec) {
		spec.Linux.Resources.Memory = &specs.LinuxMemory{Limit: &bytes, Swap: &bytes}
	})
}

func (h *host) memoryLimitAndKills(t containerd.Task) (limit, kills uint64) {
	h.Helper()
	switch metrics := h.metrics(t).(type) {
	case *v1.Metrics:
		return metrics.GetMemory().GetUsage().GetLimit(), metrics.GetMemoryOomControl().GetOomKill()
	case *v2.Metrics:
		return metrics.GetMemory().GetUsageLimit(), metrics.GetMemoryEvents().GetOomKill()
	}
	return 0, 0
}

func TestAnOOMEventPrecedesTheExitEveryTime(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.needController("memory")
		events := h.recordEvents()
		h.start(task{id: "pause", spec: []oci.SpecOpts{inPod()}})
		for i := range 100 {
			id := fmt.Sprint("c", i)
			victim := h.start(task{id: id, script: "exec check allocate 20", spec: []oci.SpecOpts{inPod(), withMemoryLimit(15 << 20)}})
			h.Contains(events.through("exit "+id+" 137"), "oom "+id)
			_, kills := h.memoryLimitAndKills(victim)
			h.NotZero(kills)
			h.finish(victim)
		}
		h.removeContainers()
		h.NotContains(events.through("delete pause"), "oom pause")
	})
}

func TestAnUpdatedLimitHoldsAndItsOOMIsReportedAtOnce(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.needController("memory")
		events := h.recordEvents()
		running := h.start(task{id: "c", spec: []oci.SpecOpts{withMemoryLimit(200 << 20)}})
		h.exec(running, "check allocate 50")
		h.NoError(running.Update(h.ctx, containerd.WithResources(&specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: new(int64(30 << 20)), Swap: new(int64(30 << 20))}})))
		limit, _ := h.memoryLimitAndKills(running)
		h.EqualValues(30<<20, limit)

		// The victim is a grandchild, so no exit prompts the shim to look.
		h.startExec(running, shellProcess("check allocate 50; exec sleep 1000"), cio.NullIO)
		h.Contains(events.through("oom c"), "exit c/exec1 0", "no OOM under the old limit")
		h.Equal(containerd.Running, h.status(running))
	})
}
