// Package monitor keeps track of which of the host's GPUs can take new work.
//
// One loop owns all state. It takes in the results of probes, the watcher's Xids and an
// operator's releases, and sends a State whenever a device may have changed. NVML runs only
// in child processes, so a driver that hangs or crashes cannot stop the program that serves
// kubelet.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"nvshim/gpu"
	"nvshim/gpu/internal/inventory"
)

const (
	// tick is the time between two rounds of the checks that cost only a few system calls.
	tick = 500 * time.Millisecond
	// failureGrace is how long probes may fail before all GPUs go out of service.
	failureGrace = 5 * time.Second
)

// ErrNotProbed is the State.Err of a host whose first probe is still running.
var ErrNotProbed = errors.New("waiting for the first probe")

// Config has no defaults, so it must be complete.
type Config struct {
	// LoadSettings returns the host's settings. It is called twice a second.
	LoadSettings func() (gpu.Settings, error)
	// ProbeInterval is the time between probes, and the least time that a faulty GPU stays out.
	ProbeInterval time.Duration
	// HealthFile is where faults are stored, so that they outlast a restart.
	HealthFile string
	Xids       XidPolicy
	// UsesIndices is set if the caller gives out GPU indices. See gpu.Follower.
	UsesIndices bool
	// Watcher is the path of nvshim. It is empty if this program is nvshim.
	Watcher string
}

// Monitor watches the GPUs of one host. Only Loads, Details and Xids may be called while Run is
// running.
type Monitor struct {
	config Config
	// lock tells "nvshim health clear" that a monitor is running. It may be nil.
	lock   *os.File
	health *health
	// states holds the latest State until it is received.
	states   chan State
	warnings Warnings

	// lastGood is the last probe that succeeded. Until there is one, its inventory is nil.
	lastGood probeResult
	// err becomes State.Err.
	err error
	// failingSince is zero unless the last probe has failed. settingsFail is set if the settings
	// are the likely cause.
	failingSince time.Time
	settingsFail bool

	watcher *watcher
	// nextWatcher is the earliest time at which a watcher may be started.
	nextWatcher  time.Time
	observations chan inventory.Observation
	// inspection is the run that reads the memory errors of the GPUs that are out of service, or nil.
	// Each good probe sets inspectionDue.
	inspection    *inspection
	inspectionDue bool

	// The goroutines that read from the watchers use these too, so each has its own lock.
	samples samples
	xids    xidCounter
}

// Open reads the stored faults. The caller must close the result.
func Open(config Config) (*Monitor, error) {
	lock, err := lockHealth(config.HealthFile, unix.LOCK_SH)
	if err != nil {
		log.L.WithError(err).Warn(`"nvshim health clear" will not reach this plugin`)
	}
	m := &Monitor{
		config:       config,
		lock:         lock,
		states:       make(chan State, 1),
		warnings:     Warnings{},
		err:          ErrNotProbed,
		observations: make(chan inventory.Observation),
		samples:      samples{loads: map[string]inventory.Load{}, details: map[string]inventory.Details{}},
		xids:         xidCounter{policy: config.Xids, counts: map[xidKey]XidCount{}},
	}
	m.health, err = loadHealth(config.HealthFile, config.ProbeInterval)
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// Close lets other programs change the health file.
func (m *Monitor) Close() {
	m.lock.Close()
}

// States returns the channel on which Run sends. A receiver that falls behind gets only the
// latest State. Run closes the channel when it returns.
func (m *Monitor) States() <-chan State {
	return m.states
}

// Run monitors the GPUs until ctx ends.
func (m *Monitor) Run(ctx context.Context) {
	probes, probeDue := make(chan probeResult), make(chan struct{}, 1)
	go follow(ctx, m.config, probeDue, probes)
	m.loop(ctx, probes, probeDue)
}

// loop returns when probes is closed. It asks for a probe by sending on probeDue.
func (m *Monitor) loop(ctx context.Context, probes <-chan probeResult, probeDue chan<- struct{}) {
	defer close(m.states)
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case result, open := <-probes:
			if !open {
				m.awaitWatchers()
				return
			}
			m.takeProbe(result)
			m.publish()
		case observation := <-m.observations:
			if !m.takeObservation(observation) {
				continue
			}
			m.publish()
		case <-ticker.C:
		}
		if ctx.Err() != nil {
			continue
		}
		if m.save() && m.health.serveRequests() && len(probeDue) == 0 {
			probeDue <- struct{}{}
		}
		m.keepInspecting(ctx)
		m.keepWatching(ctx)
	}
}

func (m *Monitor) takeProbe(result probeResult) {
	if result.err == nil {
		m.lastGood, m.err, m.failingSince = result, nil, time.Time{}
		m.warnings.Set("probe", result.inventory.Warnings)
		m.health.review(result.inventory)
		m.inspectionDue = true
		return
	}

	// Unreadable settings say nothing about the hardware. Nor do settings that have never worked,
	// such as a mistyped driver_root. They stop new work, but no fault is stored for them, so the
	// GPUs return as soon as the file is corrected.
	settingsFail := result.unreadable || !reflect.DeepEqual(result.settings, m.lastGood.settings)
	if m.failingSince.IsZero() || settingsFail != m.settingsFail {
		m.failingSince, m.settingsFail = time.Now(), settingsFail
	}
	if !result.unreadable {
		// The devices that an operator has released have failed this probe, so they stay out.
		clear(m.health.released)
	}
	graceOver := time.Since(m.failingSince) > failureGrace
	if graceOver || m.err != nil {
		m.err = result.err
	}
	if graceOver && !settingsFail {
		m.health.takeAllOut(result.err.Error())
	}
}

// takeObservation reports whether a device has become unhealthy.
func (m *Monitor) takeObservation(o inventory.Observation) bool {
	m.samples.add(o)
	if o.NoXids {
		m.warnings.SetError(o.UUID, fmt.Errorf("%s does not report Xids, so only probes can find its faults", o.UUID))
	}
	switch {
	case o.Trouble != "":
		return m.health.takeOut(o.UUID, o.Trouble)
	case o.Xid == 0:
		return false
	case m.config.Xids.ignores(o.Xid):
		log.L.Infof("%s raised Xid %d, which does not make it unhealthy", o.UUID, o.Xid)
		return false
	default:
		return m.health.takeXid(o.UUID, o.Xid, o.GPUInstance)
	}
}

// save reports whether the health file is up to date.
func (m *Monitor) save() bool {
	err := m.health.save()
	m.warnings.SetError("health file", err)
	return err == nil
}

func (m *Monitor) publish() {
	// The file is written first, so that every fault that kubelet knows of outlasts a crash.
	m.save()
	state := State{Inventory: m.lastGood.inventory, Settings: m.lastGood.settings, Err: m.err}
	if state.Inventory != nil {
		state.GPUs, state.Faults = m.health.gpus()
	}
	select {
	case <-m.states:
	default:
	}
	m.states <- state
}
