package inventory

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/internal/problem"
)

// The test binary also acts as nvshim. The driver root in its job is the fake host, where a file
// named "behaviour" says what the probe does.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "probe" {
		if err := ServeWorker(os.Stdin, fakeProbe); err != nil {
			fmt.Fprintln(os.Stderr, err)
		}
		return
	}
	// The race detector would make each child sleep for a second as it exits.
	_ = os.Setenv("GORACE", "atexit_sleep_ms=0")
	os.Exit(m.Run())
}

func fakeProbe(job Job) (*Inventory, error) {
	root := job.Locations.Root
	if err := os.Mkdir(root+"/probes/"+strconv.Itoa(os.Getpid()), 0o700); err != nil {
		return nil, err
	}
	begun := Now()
	for _, err := os.Stat(root + "/gate"); err == nil; _, err = os.Stat(root + "/gate") {
		time.Sleep(time.Millisecond)
	}
	facts, err := ReadKernelFacts(kernel.Root(root))
	inv := &Inventory{
		Format: Format,
		Begun:  begun,
		Facts:  Facts{Kernel: facts, Locations: job.Locations, Folders: StampFolders([]string{root + "/lib", root + "/absent"})},
		GPUs:   []device.GPU{{UUID: "GPU-a"}},
	}
	switch behaviour, _ := os.ReadFile(root + "/behaviour"); string(behaviour) {
	case "hang":
		time.Sleep(time.Hour)
	case "fail":
		return nil, fmt.Errorf("in front: %w", problem.Causef("the cause").Remedyf("the remedy: try this"))
	case "fail without a remedy":
		return nil, errors.New("open x: permission denied")
	case "crash":
		panic("in the library")
	case "warn":
		Warn(problem.Causef("two\nlines").Remedyf("the remedy: try this"))
	case "warn and crash":
		Warn(problem.Causef("no modeset").Remedyf("load it"))
		fmt.Fprintln(os.Stderr, "chatter of a library")
		panic("in the library")
	case "partial":
		inv.GPUs = append(inv.GPUs, device.GPU{Index: 1, Fault: "lost"})
	}
	return inv, err
}

type host struct {
	*testing.T
	root  string
	store Store
}

func newHost(t *testing.T) *host {
	t.Helper()
	root := t.TempDir()
	fixture.LoadedModule(t, root)
	require.NoError(t, errors.Join(os.Mkdir(root+"/probes", 0o700), os.Mkdir(root+"/lib", 0o700), os.Chtimes(root+"/lib", time.Time{}, time.Unix(1, 0))))
	return &host{T: t, root: root, store: Store{Dir: root + "/state", Kernel: kernel.Root(root), FindProbe: os.Executable, Locations: driver.Locations{Root: root}, Timeout: time.Minute}}
}

func (h *host) probes() []os.DirEntry {
	entries, _ := os.ReadDir(h.root + "/probes")
	return entries
}

func (h *host) current() *Inventory {
	h.Helper()
	inv, err := h.store.Current(h.Context())
	require.NoError(h, err)
	return inv
}

func TestEachChangedFactCausesOneProbe(t *testing.T) {
	h := newHost(t)
	h.current()
	write := func(path, content string) func() { return func() { fixture.File(t, h.root+path, content) } }
	// The old file is kept, so that the new one cannot get its inode.
	renew := func(path string) func() {
		return func() {
			require.NoError(t, os.Rename(h.root+path, h.root+path+".old"))
			write(path+"/file", "")()
		}
	}
	for _, c := range []struct {
		name   string
		change func()
	}{
		{"reboot", write("/proc/sys/kernel/random/boot_id", "second boot")},
		{"module reload", renew("/sys/module/nvidia")},
		{"uvm unloaded", write("/proc/devices", "195 nvidia\n")},
		{"modeset loaded", write("/sys/module/nvidia_modeset/refcnt", "0")},
		{"GPU bound anew", renew("/sys/bus/pci/devices/0000:06:00.0/driver")},
		{"GPU added", write("/proc/driver/nvidia/gpus/0000:07:00.0/information", "Device Minor: 2\n")},
		{"MIG", write("/proc/driver/nvidia/capabilities/gpu0/mig/gi1/ci0/access", "")},
		{"SELinux", write("/sys/fs/selinux/enforce", "1")},
		{"folder changed", write("/lib/libnew.so", "")},
		{"folder made", write("/absent/libnew.so", "")},
		{"settings", func() { h.store.Locations.SearchPaths = []string{"/opt"} }},
		{"other format", write("/state/inventory.json", `{"format": 2}`)},
		{"no sysfs", func() { require.NoError(t, os.RemoveAll(h.root+"/sys")) }},
		{"module version, without sysfs", write("/proc/driver/nvidia/version", "NVRM version: 560.1\n")},
	} {
		before := len(h.probes())
		c.change()
		require.Equal(t, h.current(), h.current())
		require.Len(t, h.probes(), before+1, c.name)
	}
}

// age makes the last attempt seem older.
func (h *host) age(by time.Duration) {
	h.Helper()
	last, found := readCache[attempt](h.store.Dir, attemptFile)
	require.True(h, found)
	last.Begun, last.Ended = last.Begun-int64(by), last.Ended-int64(by)
	require.NoError(h, writeCache(h.store.Dir, attemptFile, &last))
}

func TestAPartialProbeIsKeptOnlyBriefly(t *testing.T) {
	h := newHost(t)
	h.current()
	fixture.File(t, h.root+"/behaviour", "partial")
	_, err := h.store.Refresh(t.Context())
	require.NoError(t, err)
	require.NoFileExists(t, h.store.Dir+"/"+inventoryFile, "an earlier release would treat that file as complete")

	fixture.File(t, h.root+"/behaviour", "")
	slow, _ := readCache[attempt](h.store.Dir, attemptFile)
	slow.Begun -= int64(PartialLife)
	require.NoError(t, writeCache(h.store.Dir, attemptFile, &slow))
	require.Len(t, h.current().GPUs, 2, "the time counts from the end of the probe")
	h.age(PartialLife)
	require.Len(t, h.current().GPUs, 1)
	require.Len(t, h.probes(), 3)
}

// waiters counts this process's open descriptors of the lock file. Each reader that holds the
// lock or waits for it has one.
func (h *host) waiters() (count int) {
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		if target, _ := os.Readlink(link); target == h.store.Dir+"/"+lockFile {
			count++
		}
	}
	return count
}

func TestWaitersShareTheResultOfOneProbe(t *testing.T) {
	healthy, lost := device.GPU{UUID: "GPU-a"}, device.GPU{Index: 1, Fault: "lost"}
	for _, c := range []struct {
		name, behaviour string
		gpus            []device.GPU
		err             string
	}{
		{name: "a complete inventory is shared", gpus: []device.GPU{healthy}},
		{name: "a partial inventory is shared", behaviour: "partial", gpus: []device.GPU{healthy, lost}},
		{name: "a failure is shared", behaviour: "fail", err: "in front: the cause: the remedy"},
		{name: "a crash is shared", behaviour: "crash", err: "panic: in the library"},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := newHost(t)
			fixture.File(t, h.root+"/behaviour", c.behaviour)
			fixture.File(t, h.root+"/gate", "")
			const count = 10
			inventories, errs := make([]*Inventory, count), make([]error, count)
			var readers sync.WaitGroup
			for i := range count {
				readers.Go(func() { inventories[i], errs[i] = h.store.Current(t.Context()) })
			}
			// The probe is held at the gate until every reader waits for it.
			require.Eventually(t, func() bool { return h.waiters() == count }, time.Minute, time.Millisecond)
			require.NoError(t, os.Remove(h.root+"/gate"))
			readers.Wait()

			require.Len(t, h.probes(), 1)
			require.Equal(t, slices.Repeat(inventories[:1], count), inventories)
			require.Equal(t, slices.Repeat(errs[:1], count), errs)
			if c.err != "" {
				require.ErrorContains(t, errs[0], c.err)
				return
			}
			require.NoError(t, errs[0])
			require.Equal(t, c.gpus, inventories[0].GPUs)
		})
	}
}

func TestAPartialInventoryServesAWaiterEvenAfterItsLifeIsOver(t *testing.T) {
	h := newHost(t)
	fixture.File(t, h.root+"/behaviour", "partial")
	asked := Now()
	partial := h.current()
	h.age(PartialLife)
	shared, err := h.store.stored(t.Context(), math.MinInt64, asked-int64(PartialLife))
	require.NoError(t, err)
	require.Equal(t, partial, shared)
}

func TestAFailureIsNotServedToLaterCallers(t *testing.T) {
	h := newHost(t)
	for _, age := range []time.Duration{0, -time.Hour} {
		fixture.File(t, h.root+"/behaviour", "fail")
		_, err := h.store.Refresh(t.Context())
		require.Error(t, err)
		// A time in the future comes from an earlier boot.
		h.age(age)
		fixture.File(t, h.root+"/behaviour", "")
		_, err = h.store.Refresh(t.Context())
		require.NoError(t, err)
	}
}

func TestWarningsAreStoredWithTheInventory(t *testing.T) {
	h := newHost(t)
	fixture.File(t, h.root+"/behaviour", "warn")
	for range 2 {
		inv := h.current()
		require.Equal(t, []string{"two; lines: the remedy: try this"}, inv.Warnings)
		require.Equal(t, []problem.Problem{{Cause: "two; lines", Remedy: "the remedy: try this"}}, WarningsOf(inv))
	}
	require.Len(t, h.probes(), 1)
}

func TestAFailureKeepsItsCauseAndRemedyApart(t *testing.T) {
	const crashed, crashRemedy = `the GPU probe .* saying "panic: in the library[^"]*"$`, "^check that nvidia-smi works .* release$"
	for _, c := range []struct{ name, behaviour, cause, remedy string }{
		{"colons do not move the split", "fail", "^in front: the cause$", "^the remedy: try this$"},
		{"a plain error gets no remedy", "fail without a remedy", "^open x: permission denied$", "^$"},
		{"a crash is quoted", "crash", "^" + crashed, crashRemedy},
		{"a warning from before a crash joins the cause", "warn and crash", "^no modeset: load it; then " + crashed, crashRemedy},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := newHost(t)
			fixture.File(t, h.root+"/behaviour", c.behaviour)
			asked := Now()
			_, fromProbe := h.store.Current(t.Context())
			_, fromFile := h.store.stored(t.Context(), 0, asked)
			for _, err := range []error{fromProbe, fromFile} {
				require.Error(t, err)
				require.Regexp(t, c.cause, problem.Of(err).Cause)
				require.Regexp(t, c.remedy, problem.Of(err).Remedy)
			}
		})
	}
}

func TestAStuckReadCannotBlockTheCheckForEver(t *testing.T) {
	h := newHost(t)
	h.current()
	stuck := h.root + "/proc/devices"
	require.NoError(t, errors.Join(os.Remove(stuck), unix.Mkfifo(stuck, 0o600)))
	silentWriter, err := os.OpenFile(stuck, os.O_RDWR, 0)
	require.NoError(t, err)
	defer silentWriter.Close()

	h.store.Timeout = 20 * time.Millisecond
	_, err = h.store.Current(t.Context())
	require.ErrorContains(t, err, "did not finish within 20ms")
}

func TestACancelledProbeIsKilledAndWaitersTimeOut(t *testing.T) {
	h := newHost(t)
	fixture.File(t, h.root+"/behaviour", "hang")
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() {
		_, err := h.store.Current(ctx)
		result <- err
	}()
	require.Eventually(t, func() bool { return len(h.probes()) == 1 }, time.Minute, time.Millisecond)

	waiter := h.store
	waiter.Timeout = 20 * time.Millisecond
	_, err := waiter.Current(t.Context())
	require.ErrorContains(t, err, "did not finish within 20ms")

	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
	require.Len(t, h.probes(), 1)
	require.NoDirExists(t, "/proc/"+h.probes()[0].Name())
}
