package cgroup

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/cgroups/v3/cgroup2"
	stats "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/containerd/errdefs"
	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"
)

// distinct gives each field of a message its own value, under the field's name.
func distinct(message proto.Message) string {
	var text strings.Builder
	fields := message.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		fmt.Fprintln(&text, fields.Get(i).Name(), 100+i)
	}
	return text.String()
}

// The integration tests compare the two on a live cgroup too. But on a machine whose controllers
// are on cgroup v1, a v2 cgroup has few of these files.
func TestV2StatsEqualThoseOfTheStockShimsLibrary(t *testing.T) {
	const psi = "some avg10=1.50 avg60=2.50 avg300=3.50 total=4\nfull avg10=5.50 avg60=6.50 avg300=7.50 total=8\n"
	dir := t.TempDir()
	for name, content := range map[string]string{
		"cpu.stat": distinct(&stats.CPUStat{}), "memory.stat": distinct(&stats.MemoryStat{}), "memory.events": distinct(&stats.MemoryEvents{}),
		"pids.current": "1\n", "pids.max": "max\n",
		"memory.current": "2\n", "memory.max": "3\n", "memory.peak": "4\n", "memory.swap.current": "5\n", "memory.swap.max": "max\n", "memory.swap.peak": "6\n",
		"cpu.pressure": psi, "memory.pressure": psi, "io.pressure": psi,
		"io.stat":      "8:16 rbytes=1 wbytes=2 rios=3 wios=4 dbytes=5 dios=6\n259:0 rbytes=7 wbytes=8 rios=9 wios=10\n",
		"rdma.current": "mlx4_0 hca_handle=1 hca_object=20\n", "rdma.max": "mlx4_0 hca_handle=2 hca_object=max\n",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	manager, err := cgroup2.Load("/", cgroup2.WithMountpoint(dir))
	require.NoError(t, err)
	expected, err := manager.StatFiltered(cgroup2.StatAll &^ cgroup2.StatHugetlb)
	require.NoError(t, err)

	actual, err := (&Group{unified: folder(dir)}).Stats()
	require.NoError(t, err)
	require.Empty(t, cmp.Diff(expected, actual, protocmp.Transform()))
}

func TestACgroupThatIsGoneHasNoStatsAndNoWatch(t *testing.T) {
	for _, group := range []*Group{{}, {unified: "/gone"}, {controllers: map[string]folder{"memory": "/gone"}}} {
		_, err := group.Stats()
		require.ErrorIs(t, err, errdefs.ErrNotFound)
		watch, err := group.WatchOOM(func() { t.Error("an OOM was reported") })
		require.NoError(t, err)
		watch.Flush()
		watch.Close()
	}
}

func TestOnV2EachKillIsReportedOnceByFlush(t *testing.T) {
	dir := t.TempDir()
	setEvents := func(text string) { require.NoError(t, os.WriteFile(dir+"/memory.events", []byte(text), 0o600)) }
	setEvents("oom 0\noom_kill 0\n")
	// This is WatchOOM without its goroutine, which no change of a plain file wakes.
	reports := 0
	watch := &OOMWatch{report: func() { reports++ }}
	require.NoError(t, watch.watchV2(folder(dir)))

	setEvents("oom 5\noom_kill 0\n")
	watch.Flush()
	require.Zero(t, reports, "the limit was hit, but nobody died")
	setEvents("oom 5\noom_kill 1\n")
	watch.Flush()
	watch.Flush()
	require.Equal(t, 1, reports)

	watch.Close()
	setEvents("oom 6\noom_kill 2\n")
	watch.Flush()
	require.Equal(t, 1, reports)
}

func TestOnV1AKillIsToldFromTheRemovalOfTheCgroup(t *testing.T) {
	for _, c := range []struct {
		name             string
		signals, reports int
	}{{"only the removal", 1, 0}, {"a kill and the removal", 2, 1}} {
		t.Run(c.name, func(t *testing.T) {
			dir := t.TempDir()
			for _, name := range []string{"memory.oom_control", "cgroup.event_control"} {
				require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
			}
			reports := 0
			watch := &OOMWatch{report: func() { reports++ }}
			require.NoError(t, watch.watchV1(folder(dir)))
			defer watch.Close()

			require.NoError(t, os.RemoveAll(dir))
			_, err := watch.notifier.Write(binary.NativeEndian.AppendUint64(nil, uint64(c.signals)))
			require.NoError(t, err)
			watch.Flush()
			require.Equal(t, c.reports, reports)
		})
	}
}
