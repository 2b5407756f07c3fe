package monitor

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/containerd/log"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/inventory"
)

const (
	// silenceLimit is how long the watcher may send nothing before it counts as hung.
	silenceLimit = 2 * time.Minute
	// restartDelay is the time between the end of a watcher and the start of the next.
	restartDelay = 5 * time.Second
	// overlap is how long a watcher runs beside its successor, so that no Xid is missed between
	// them. It is ample for NVML to start while another process has it loaded.
	overlap = 5 * time.Second
)

// watcher is the child process that keeps NVML loaded, to receive Xids and take samples.
type watcher struct {
	// subject names the driver and the GPUs that are watched. A new subject needs a new watcher.
	subject string
	stop    context.CancelFunc
	// ended yields the reason once the child has exited.
	ended chan error
}

// keepWatching keeps a watcher running for the healthy GPUs. The watcher does not open the others,
// so that they can be reset.
func (m *Monitor) keepWatching(ctx context.Context) {
	healthy, _ := m.watcherArguments()
	var subject, nvml string
	if len(healthy) > 0 {
		inv := m.lastGood.inventory
		nvml = inv.Driver.Library(driver.NVML)
		subject = fmt.Sprint(nvml, inv.Facts.Kernel.ModuleLoad, healthy)
	}

	old := m.watcher
	if old != nil && len(old.ended) > 0 {
		log.L.WithError(<-old.ended).Warn("starting another GPU watcher soon")
		m.watcher, m.nextWatcher = nil, time.Now().Add(restartDelay)
		// The samples would go stale until then.
		m.samples.expire()
		return
	}
	if (old != nil && old.subject == subject) || time.Now().Before(m.nextWatcher) {
		return
	}
	if old == nil && m.inspection.goesFirst() {
		return
	}
	m.watcher = nil
	if subject != "" {
		ctx, stop := context.WithCancel(ctx)
		w := &watcher{subject: subject, stop: stop, ended: make(chan error, 1)}
		countXid := m.xids.newSource()
		forward := func(o inventory.Observation) error {
			if o.Xid != 0 {
				countXid(o.UUID, o.Xid)
			}
			select {
			case m.observations <- o:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		go func() { w.ended <- m.runWatcher(ctx, nvml, healthy, forward) }()
		m.watcher = w
	}
	if old != nil {
		time.AfterFunc(overlap, old.stop)
	}
}

// watcherArguments names the GPUs that answered the last probe, as a watcher takes them.
func (m *Monitor) watcherArguments() (healthy, outOfService []string) {
	for _, gpu := range m.health.seen {
		argument := gpu.UUID + "=" + device.NodePath(gpu.Minor)
		if _, out := m.health.faults[gpu.UUID]; out {
			outOfService = append(outOfService, argument)
		} else {
			healthy = append(healthy, argument)
		}
	}
	return healthy, outOfService
}

// awaitWatchers waits for the killed watchers to exit, but not for long: they may be stuck in the
// kernel.
func (m *Monitor) awaitWatchers() {
	await := func(ended <-chan error) {
		select {
		case err := <-ended:
			log.L.Debug(err)
		case <-time.After(time.Second):
		}
	}
	if m.watcher != nil {
		await(m.watcher.ended)
	}
	if m.inspection != nil {
		await(m.inspection.ended)
	}
}

// runWatcher passes each of a new watcher's messages to take. It kills the watcher when take fails.
func (m *Monitor) runWatcher(ctx context.Context, nvmlPath string, gpus []string, take func(inventory.Observation) error) error {
	reader, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	defer reader.Close()
	ctx, kill := context.WithCancel(ctx)
	defer kill()
	// /proc/self/exe still leads to this program after an upgrade has replaced its file.
	child := exec.CommandContext(ctx, cmp.Or(m.config.Watcher, "/proc/self/exe"), append([]string{inventory.WatchVerb, nvmlPath}, gpus...)...)
	child.Args[0], child.Stderr, child.ExtraFiles = "nvshim", os.Stderr, []*os.File{writer}
	// In its own process group the child gets no Ctrl-C, which would look like a crash.
	child.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	err = child.Start()
	writer.Close()
	if err != nil {
		return err
	}

	decoder := json.NewDecoder(reader)
	for err == nil {
		var observation inventory.Observation
		_ = reader.SetReadDeadline(time.Now().Add(silenceLimit))
		err = decoder.Decode(&observation)
		if err == nil {
			err = take(observation)
		}
	}
	kill()
	_ = child.Wait()
	return fmt.Errorf("the GPU watcher stopped (%w)", err)
}
