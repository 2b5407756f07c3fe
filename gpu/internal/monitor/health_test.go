package monitor

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
)

// probed returns the inventory of a host with one GPU, which has one MIG device.
func probed(change func(*inventory.Inventory)) *inventory.Inventory {
	inv := &inventory.Inventory{
		Begun: inventory.Now(),
		GPUs:  []device.GPU{{UUID: "GPU-a", BusID: "0000:06:00.0", MIG: []device.MIGDevice{{UUID: "MIG-a", GPUInstance: 3}}}},
	}
	inv.Facts.Kernel = inventory.KernelFacts{BootID: "first", ModuleLoad: 1, Bindings: []kernel.Binding{{BusID: "0000:06:00.0", Inode: 1}}}
	if change != nil {
		change(inv)
	}
	return inv
}

func TestWhatReturnsADeviceToService(t *testing.T) {
	review := func(change func(*inventory.Inventory)) func(*health) {
		return func(h *health) { h.review(probed(change)) }
	}
	xid := func(number uint64, instance *int) func(*health) {
		return func(h *health) { h.takeXid("GPU-a", number, instance) }
	}
	wait := func(h *health) {
		for uuid, f := range h.faults {
			f.Since = f.Since.Add(-h.waitingPeriod - time.Second)
			h.faults[uuid] = f
		}
	}
	release := func(h *health) { h.released["GPU-a"] = inventory.Now() }
	pass := review(nil)
	rebound := review(func(inv *inventory.Inventory) { inv.Facts.Kernel.Bindings[0].Inode = 2 })
	asksForReset := review(func(inv *inventory.Inventory) { inv.GPUs[0].Trouble, inv.GPUs[0].AsksForReset = "reset me", true })
	needsNoRecovery := review(func(inv *inventory.Inventory) { inv.GPUs[0].NeedsNoRecovery = true })
	lost := review(func(inv *inventory.Inventory) { inv.GPUs = []device.GPU{{BusID: "0000:06:00.0", Fault: "lost"}} })

	for _, c := range []struct {
		claim string
		steps []func(*health)
		out   []string
	}{
		{"a probe alone does not", []func(*health){xid(48, nil), pass}, []string{"GPU-a"}},
		{"time and a probe do", []func(*health){xid(48, nil), wait, pass}, nil},
		{"a relapse takes longer", []func(*health){xid(48, nil), wait, pass, xid(48, nil), wait, pass}, []string{"GPU-a"}},
		{"time does not if a reset is needed", []func(*health){xid(95, nil), wait, pass}, []string{"GPU-a"}},
		{"time does not if a later Xid needs a reset", []func(*health){xid(48, nil), xid(95, nil), xid(48, nil), wait, pass}, []string{"GPU-a"}},
		{"being lost for a while is no reset", []func(*health){xid(95, nil), wait, lost, pass}, []string{"GPU-a"}},
		{"a new binding does", []func(*health){xid(95, nil), rebound}, nil},
		{"the end of the driver's own request for a reset does", []func(*health){xid(95, nil), asksForReset, needsNoRecovery}, nil},
		{"a driver that no longer tells does not", []func(*health){xid(95, nil), asksForReset, pass}, []string{"GPU-a"}},
		{"an operator does", []func(*health){xid(95, nil), release, pass}, nil},
		{"an operator does not against the driver", []func(*health){xid(95, nil), release, asksForReset}, []string{"GPU-a"}},
		{"a refused release does not count later", []func(*health){xid(95, nil), release, lost, pass}, []string{"GPU-a"}},
		{"a release does not cover a later Xid", []func(*health){xid(48, nil), release, xid(95, nil), pass}, []string{"GPU-a"}},
		{"a MIG device waits by itself", []func(*health){xid(48, new(3)), pass}, []string{"MIG-a"}},
		{"a MIG device returns by itself", []func(*health){xid(48, new(3)), wait, pass}, nil},
		{"an unknown instance stands for the whole GPU", []func(*health){xid(48, new(4))}, []string{"GPU-a"}},
		{"a destroyed MIG device is forgotten", []func(*health){xid(48, new(3)), review(func(inv *inventory.Inventory) { inv.GPUs[0].MIG = nil })}, nil},
	} {
		t.Run(c.claim, func(t *testing.T) {
			h, err := loadHealth(t.TempDir()+"/health.json", time.Minute)
			require.NoError(t, err)
			pass(h)
			for _, step := range c.steps {
				step(h)
			}
			require.NoError(t, h.save())
			outages, err := Outages(h.path)
			require.NoError(t, err)
			var out []string
			for _, outage := range outages {
				out = append(out, outage.UUID)
			}
			require.Equal(t, c.out, out)
		})
	}
}

func TestARequestThatWasLeftBehindReleasesNoLaterFault(t *testing.T) {
	h, err := loadHealth(t.TempDir()+"/health.json", time.Minute)
	require.NoError(t, err)
	h.review(probed(nil))
	h.takeXid("GPU-a", 95, nil)
	request := h.path + requestsSuffix + "/GPU-a"
	require.NoError(t, writeFile(request, []byte(requestText(time.Now().Add(-time.Hour)))))
	require.False(t, h.serveRequests())
	_, err = os.Stat(request)
	require.ErrorIs(t, err, os.ErrNotExist)
	h.review(probed(nil))
	require.Contains(t, h.faults, "GPU-a")
}

func TestNoXidIsBothIgnoredAndInNeedOfAReset(t *testing.T) {
	for _, xid := range DefaultIgnoredXids() {
		require.False(t, needsReset(xid), xid)
	}
	require.Subset(t, DefaultIgnoredXids(), []uint64{13, 31, 43, 45, 68, 94}, "those of the last release")
}

func TestAnXidStoredByAnEarlierRelease(t *testing.T) {
	for _, c := range []struct {
		claim  string
		since  time.Time
		faults int
	}{
		{"still needs its reset if it is from this boot", time.Now(), 1},
		{"needs no reset if it is from an earlier boot", time.Now().AddDate(-10, 0, 0), 0},
	} {
		t.Run(c.claim, func(t *testing.T) {
			path := t.TempDir() + "/health.json"
			require.NoError(t, writeFaults(path, map[string]fault{"GPU-a": {Reason: "Xid 95", Since: c.since, GPU: probed(nil).GPUs[0]}}))
			h, err := loadHealth(path, 0)
			require.NoError(t, err)
			h.review(probed(nil))
			require.Len(t, h.faults, c.faults)
			h.review(probed(func(inv *inventory.Inventory) { inv.Facts.Kernel.ModuleLoad++ }))
			require.Empty(t, h.faults)
		})
	}
}

func TestAHealthFileOfFormat1IsReadAndAnotherRefused(t *testing.T) {
	path := t.TempDir() + "/health.json"
	fixture.File(t, path, `{"format":1,"faults":{"GPU-z":{"reason":"Xid 79","since":"2026-01-02T03:04:05Z","gpu":{"index":1,"uuid":"GPU-z","minor":3}}}}`)
	h, err := loadHealth(path, time.Minute)
	require.NoError(t, err)
	h.review(probed(func(inv *inventory.Inventory) { inv.GPUs = append(inv.GPUs, device.GPU{Index: 1, Fault: "lost"}) }))
	listed, faults := h.gpus()
	require.Len(t, listed, 2)
	require.Equal(t, map[string]string{"GPU-z": "Xid 79"}, faults)

	h.review(probed(nil))
	listed, _ = h.gpus()
	require.Len(t, listed, 1, "the GPU was taken out of the machine")

	for _, content := range []string{`{"format":2}`, `{"format":`} {
		fixture.File(t, path, content)
		_, err = loadHealth(path, time.Minute)
		require.ErrorContains(t, err, "remove it to forget")
	}
}

func TestEachRelapseDoublesTheWaitingPeriod(t *testing.T) {
	h, err := loadHealth(t.TempDir()+"/health.json", time.Minute)
	require.NoError(t, err)
	returnsAfter := func(elapsed time.Duration) bool {
		h.review(probed(func(inv *inventory.Inventory) { inv.Begun += int64(elapsed) }))
		return len(h.faults) == 0
	}
	require.True(t, returnsAfter(0))
	for _, waitingPeriod := range []time.Duration{time.Minute, 2 * time.Minute, 4 * time.Minute} {
		require.True(t, h.takeOut("GPU-a", "Xid 48"))
		require.False(t, returnsAfter(waitingPeriod*3/4))
		require.True(t, returnsAfter(waitingPeriod+time.Second))
	}
}
