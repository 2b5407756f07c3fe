package inventory

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/driver"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/kernel"
)

// The test binary doubles as nvshim. Its job's driver root is the fake
// host, whose "behaviour" file says what the probe does.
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
	facts, err := ReadKernelFacts(kernel.Root(root))
	inv := &Inventory{
		Format: Format,
		Facts:  Facts{Kernel: facts, Locations: job.Locations, Folders: StampFolders([]string{root + "/lib", root + "/absent"})},
		GPUs:   []GPU{{UUID: "GPU-a"}},
	}
	switch behaviour, _ := os.ReadFile(root + "/behaviour"); string(behaviour) {
	case "hang":
		time.Sleep(time.Hour)
	case "fail":
		return nil, errors.New("the cause: the remedy")
	case "crash":
		panic("in the library")
	case "partial":
		inv.GPUs = append(inv.GPUs, GPU{Index: 1, Fault: "lost"})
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
	for name, change := range map[string]func(){
		"reboot":         write("/proc/sys/kernel/random/boot_id", "second boot"),
		"module version": write("/proc/driver/nvidia/version", "NVRM version: 560.1\n"),
		"module reload": func() {
			require.NoError(t, os.Rename(h.root+"/sys/module/nvidia", h.root+"/sys/old"))
			write("/sys/module/nvidia/refcnt", "0")()
		},
		"uvm unloaded":   write("/proc/devices", "195 nvidia\n"),
		"minor":          write("/proc/driver/nvidia/gpus/0000:06:00.0/information", "Device Minor: 1\n"),
		"GPU added":      write("/proc/driver/nvidia/gpus/0000:07:00.0/information", "Device Minor: 2\n"),
		"MIG":            write("/proc/driver/nvidia/capabilities/gpu0/mig/gi1/ci0/access", ""),
		"SELinux":        write("/sys/fs/selinux/enforce", "1"),
		"folder changed": write("/lib/libnew.so", ""),
		"folder made":    write("/absent/libnew.so", ""),
		"settings":       func() { h.store.Locations.SearchPaths = []string{"/opt"} },
		"other format":   write("/state/inventory.json", `{"format": 2}`),
	} {
		before := len(h.probes())
		change()
		require.Equal(t, h.current(), h.current())
		require.Len(t, h.probes(), before+1, name)
	}
}

func TestConcurrentReadersShareOneProbe(t *testing.T) {
	h := newHost(t)
	var readers sync.WaitGroup
	for range 30 {
		readers.Go(func() {
			_, err := h.store.Current(t.Context())
			assert.NoError(t, err)
		})
	}
	readers.Wait()
	require.Len(t, h.probes(), 1)
}

func TestAPartialProbeIsUsedButNotKept(t *testing.T) {
	h := newHost(t)
	h.current()
	fixture.File(t, h.root+"/behaviour", "partial")
	_, err := h.store.Refresh(t.Context())
	require.NoError(t, err)
	require.Len(t, h.current().GPUs, 2)
	require.Len(t, h.probes(), 3)
}

func TestFailuresComeBackAsOneLine(t *testing.T) {
	h := newHost(t)
	for behaviour, message := range map[string]string{"fail": `^the cause: the remedy$`, "crash": `^the GPU probe .* saying "panic: in the library.*release$`} {
		fixture.File(t, h.root+"/behaviour", behaviour)
		_, err := h.store.Current(t.Context())
		require.Regexp(t, message, err)
	}
}

func TestAStuckDriverCannotBlockTheCheckForEver(t *testing.T) {
	h := newHost(t)
	h.current()
	information := h.root + "/proc/driver/nvidia/gpus/0000:06:00.0/information"
	require.NoError(t, errors.Join(os.Remove(information), unix.Mkfifo(information, 0o600)))
	silentWriter, err := os.OpenFile(information, os.O_RDWR, 0)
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
