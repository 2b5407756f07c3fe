package nvml

import (
	"math"
	"testing"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/require"
)

func TestHowProcessesAddUpToPods(t *testing.T) {
	pods := map[uint32]string{1: "a", 2: "a", 3: "b"}
	process := func(pid uint32, bytes uint64) gonvml.ProcessInfo {
		return gonvml.ProcessInfo{Pid: pid, UsedGpuMemory: bytes}
	}
	for _, c := range []struct {
		claim     string
		processes []gonvml.ProcessInfo
		expected  map[string]uint64
	}{
		{"a pod has the sum of its processes", []gonvml.ProcessInfo{process(1, 10), process(2, 20), process(3, 5)}, map[string]uint64{"a": 30, "b": 5}},
		{"a process that is listed twice counts once", []gonvml.ProcessInfo{process(1, 10), process(1, 10)}, map[string]uint64{"a": 10}},
		{"a process outside any pod counts for none", []gonvml.ProcessInfo{process(9, 10)}, map[string]uint64{}},
		{"a process of unknown size leaves its pod out", []gonvml.ProcessInfo{process(1, math.MaxUint64), process(2, 20), process(3, 5)}, map[string]uint64{"b": 5}},
	} {
		t.Run(c.claim, func(t *testing.T) {
			require.Equal(t, c.expected, bytesByPod(c.processes, func(pid uint32) string { return pods[pid] }))
		})
	}
}
