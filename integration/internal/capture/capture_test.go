package capture

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func saveAndRead(t *testing.T, w *Writer) (*Capture, int64) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "capture.tar.gz")
	_, err := w.Save(path)
	require.NoError(t, err)
	info, err := os.Stat(path)
	require.NoError(t, err)
	c, err := Read(path)
	require.NoError(t, err)
	return c, info.Size()
}

func TestASnapshotKeepsAbsolutePathsAndEmptyFolders(t *testing.T) {
	var w Writer
	w.Add("before/proc/driver/nvidia/patches/", nil)
	w.Add("before/proc/driver/nvidia/version", []byte("580"))
	w.Add(Before.NodesEntry(), []byte(`[{"path": "/dev/nvidia0", "major": 195, "mode": 438}]`))
	w.Add(ProbeCallsEntry, []byte("nvmlInit_v2 0\nnvmlDeviceGetMigMode 3\n"))
	c, _ := saveAndRead(t, &w)
	require.Equal(t, Snapshot{
		Files:   map[string]string{"/proc/driver/nvidia/version": "580"},
		Folders: []string{"/proc/driver/nvidia/patches"},
		Nodes:   []Node{{Path: "/dev/nvidia0", Major: 195, Access: Access{Mode: 0o666}}},
	}, c.Before)
	require.Empty(t, c.After.Files)
	require.Equal(t, []Call{{"nvmlInit_v2", 0}, {"nvmlDeviceGetMigMode", 3}}, c.ProbeCalls)
}

func TestLargeEntriesAreCutAndLeaveRoomForSmallOnes(t *testing.T) {
	noise := make([]byte, 2*MaxEntrySize)
	_, _ = rand.Read(noise)
	var w Writer
	for i := range 20 {
		w.Add(fmt.Sprint("steps/", i), noise)
	}
	w.Add(DriverFilesEntry, noise)
	w.Add(HostEntry, []byte(`{"kernel": "6.18"}`))
	c, size := saveAndRead(t, &w)
	require.Less(t, size, int64(MaxSize))
	require.Equal(t, "6.18", c.Host.Kernel)
	require.Len(t, c.Cuts, 21)
	require.Equal(t, Cut{Name: DriverFilesEntry, Size: len(noise), Kept: len(c.Entries[DriverFilesEntry])}, c.Cuts[0])
	require.Zero(t, c.Cuts[20].Kept)
}

func TestAnEntryOutsideTheArchiveIsRefused(t *testing.T) {
	var w Writer
	w.Add("before/../../etc/passwd", nil)
	path := filepath.Join(t.TempDir(), "capture.tar.gz")
	_, err := w.Save(path)
	require.NoError(t, err)
	_, err = Read(path)
	require.ErrorContains(t, err, "not a plain relative path")
}

func TestTheTableOfGPUsMayLackValues(t *testing.T) {
	gpus, err := ParseGPUs(`index, uuid, name, pci.bus_id, memory.total [MiB], compute_cap, persistence_mode, mig.mode.current
0, GPU-a, Large GPU, 00000000:3B:00.0, 81559 MiB, 9.0, Enabled, Disabled
1, GPU-b, Small GPU, 00000000:86:00.0, [N/A], 7.5, Disabled, [N/A]
`)
	require.NoError(t, err)
	require.Equal(t, []GPU{
		{UUID: "GPU-a", Name: "Large GPU", BusID: "00000000:3B:00.0", MemoryMiB: 81559, ComputeCapability: "9.0", Persistent: true, MIGCapable: true},
		{Index: 1, UUID: "GPU-b", Name: "Small GPU", BusID: "00000000:86:00.0", ComputeCapability: "7.5"},
	}, gpus)

	_, err = ParseGPUs("No devices were found\n")
	require.Error(t, err)
}

func TestTheQueryIsNestedByIndentation(t *testing.T) {
	require.Equal(t, []Field{
		{Name: "Attached GPUs", Value: "1"},
		{Name: "GPU 00000000:3B:00.0", Fields: []Field{
			{Name: "PCI", Fields: []Field{{Name: "Bus Id", Value: "00000000:3B:00.0"}}},
			{Name: "Minor Number", Value: "2"},
		}},
	}, ParseQuery(`
==============NVSMI LOG==============

Attached GPUs        : 1
GPU 00000000:3B:00.0
    PCI
        Bus Id       : 00000000:3B:00.0
    Minor Number     : 2
`))
}
