// Package deviceplugin offers the host's GPUs to kubelet.
//
// One loop owns all state. It hears of probes, of Xids and of the clock, and each
// time posts an offer on the board, from which the gRPC and HTTP servers answer.
// NVML runs in child processes only, so no answer ever waits for it.
package deviceplugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"nvshim/gpu"
	"nvshim/gpu/cdi"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
)

const (
	// tick paces the checks that cost a few system calls.
	tick = 500 * time.Millisecond
	// failureGrace lets a probe fail once without taking every GPU out.
	failureGrace = 5 * time.Second
	// ownCDIKind is the one that NVIDIA's plugin uses.
	ownCDIKind = "k8s.device-plugin.nvidia.com/gpu"
)

type plugin struct {
	config    Config
	board     *board
	health    *health
	allocator allocator

	// probed has a nil inventory until the first probe has succeeded.
	probed probeResult
	// hostObstacle says why the GPUs cannot be offered, or is nil.
	hostObstacle error
	failingSince time.Time
	servers      map[string]*server // by resource
	watcher      *watcher
	watcherPause time.Time // until which none is started
	observations chan inventory.Observation
	labels       labelWriter
	// said holds the last warnings of each topic, so that each is logged once.
	said map[string][]string
}

type probeResult struct {
	inventory *inventory.Inventory
	settings  gpu.Settings
	err       error
}

// Run serves until ctx ends. It waits for a driver and for kubelet, and fails only
// on what waiting cannot mend.
func Run(ctx context.Context, config Config) error {
	if lock, err := lockHealth(config.HealthFile, unix.LOCK_SH); err != nil {
		log.L.WithError(err).Warn(`"nvshim health clear" will not reach this plugin`)
	} else {
		defer lock.Close()
	}
	health, err := loadHealth(config.HealthFile, config.ProbeInterval)
	if err != nil {
		return err
	}
	p := &plugin{
		config: config, health: health, hostObstacle: errors.New("waiting for the first probe"),
		allocator:    allocator{config: config, kernel: kernel.Host, cdiKind: ownCDIKind},
		servers:      map[string]*server{},
		observations: make(chan inventory.Observation),
		labels:       labelWriter{config: config},
		said:         map[string][]string{},
	}
	p.board = newBoard(p.hostObstacle)
	// A pod does not see the host's paths, so it refers to the host's own CDI file.
	if hasHostsDriver() {
		p.allocator.cdiKind = cdi.Kind
		if config.usesCDI() && (config.GDS || config.MOFED || config.GDRCopy || len(config.IMEXChannels) > 0) {
			return errors.New("the host's CDI file has no GDS, MOFED, GDRCopy or IMEX devices: use the envvar strategy alone, or run the plugin on the host")
		}
	}
	stopHTTP, err := serveHTTP(config, p.board)
	if err != nil {
		return err
	}
	defer stopHTTP()
	p.loop(ctx)
	return nil
}

func (p *plugin) loop(ctx context.Context) {
	probes, probeDue := make(chan probeResult), make(chan struct{}, 1)
	go follow(ctx, p.config, probeDue, probes)
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case result, open := <-probes:
			if !open {
				p.shutDown()
				return
			}
			p.takeProbe(result)
		case observation := <-p.observations:
			if !p.takeObservation(observation) {
				continue
			}
			p.publish()
		case <-ticker.C:
		}
		if ctx.Err() == nil {
			saveErr := p.health.save()
			p.sayOnce("health", saveErr)
			if saveErr == nil && p.health.serveRequests() && len(probeDue) == 0 {
				probeDue <- struct{}{}
			}
			p.keepWatching(ctx)
			obstacle := cmp.Or(p.hostObstacle, p.keepRegistered(ctx))
			p.sayOnce("obstacle", obstacle)
			p.board.setObstacle(obstacle)
		}
	}
}

// follow sends each new inventory and each failure, and closes results when ctx ends.
// A value on probeDue makes it probe at once.
func follow(ctx context.Context, config Config, probeDue <-chan struct{}, results chan<- probeResult) {
	defer close(results)
	follower := gpu.Follower{Interval: config.ProbeInterval, Always: true, UsesIndices: config.IDsByIndex}
	var last *inventory.Inventory
	for {
		var result probeResult
		if result.settings, result.err = config.LoadSettings(); result.err == nil {
			result.inventory, result.err = follower.Inventory(ctx, result.settings)
		}
		if ctx.Err() != nil {
			return
		}
		if result.err != nil || result.inventory != last {
			results <- result
		}
		last = result.inventory
		select {
		case <-ctx.Done():
		case <-probeDue:
			follower.ProbeNext()
		case <-time.After(tick):
		}
	}
}

func (p *plugin) takeProbe(result probeResult) {
	if result.err == nil {
		result.err = p.prepareHost(result)
	}
	if result.err != nil {
		// The devices that an operator has released have failed this probe, so they stay out.
		clear(p.health.released)
		p.failingSince = cmp.Or(p.failingSince, time.Now())
	}
	switch {
	case result.err == nil:
		p.probed, p.hostObstacle, p.failingSince = result, nil, time.Time{}
		p.sayAll("probe", result.inventory.Warnings)
		p.health.review(result.inventory)
	case p.probed.inventory == nil:
		p.hostObstacle = explainInPod(result.err)
	case time.Since(p.failingSince) > failureGrace:
		p.hostObstacle = result.err
		p.health.takeAllOut(result.err.Error())
	}
	if p.probed.inventory != nil {
		p.publish()
	}
}

// explainInPod replaces the probe's advice, which is about a host, if the plugin's
// pod was simply not given the driver.
func explainInPod(err error) error {
	if os.Getenv("KUBERNETES_SERVICE_HOST") == "" || hasHostsDriver() {
		return err
	}
	return errors.New("the runtime gave this pod no driver: run it with the RuntimeClass, in one of the trusted_namespaces, and with CAP_SYS_ADMIN if accept_env_when_unprivileged is false")
}

// hasHostsDriver reports whether the plugin runs in a GPU container.
func hasHostsDriver() bool {
	_, err := os.Stat(driver.Folder)
	return err == nil
}

// prepareHost does what must precede the offer of a new inventory's devices.
func (p *plugin) prepareHost(result probeResult) error {
	if len(p.config.IMEXChannels) > 0 && p.config.IMEXRequired && p.allocator.channels() == nil {
		return errors.New("IMEX channels are required, but the driver has none: upgrade it, or turn imex.required off")
	}
	if !p.config.usesCDI() || p.allocator.cdiKind != ownCDIKind {
		return nil
	}
	options := cdi.Options{Kind: ownCDIKind, GDS: p.config.GDS, MOFED: p.config.MOFED, GDRCopy: p.config.GDRCopy}
	if p.allocator.channels() != nil {
		options.IMEXChannels = p.config.IMEXChannels
	}
	spec, err := cdi.Generate(result.inventory, result.settings, options)
	if err == nil {
		_, err = spec.Write(p.config.CDIFile)
	}
	return err
}

// takeObservation reports whether a device has become unhealthy.
func (p *plugin) takeObservation(o inventory.Observation) bool {
	if o.Load != nil {
		p.board.setLoad(o.UUID, *o.Load)
	}
	if o.Deaf {
		p.sayOnce(o.UUID, fmt.Errorf("%s does not report Xids, so only probes can find its faults", o.UUID))
	}
	switch {
	case o.Trouble != "":
		return p.health.takeOut(o.UUID, o.Trouble)
	case o.Xid == 0:
		return false
	case p.config.ignores(o.Xid):
		log.L.Infof("%s raised Xid %d, which costs no capacity", o.UUID, o.Xid)
		return false
	default:
		return p.health.takeXid(o.UUID, o.Xid, o.GPUInstance)
	}
}

func (p *plugin) publish() {
	// The file comes first, so that a fault which kubelet knows of outlasts a crash.
	p.sayOnce("health", p.health.save())
	gpus, faults := p.health.gpus()
	o := makeOffer(p.config, p.probed.inventory, gpus, faults)
	p.board.post(o)
	p.sayAll("offer", o.warnings)
	p.sayOnce("labels", p.labels.write(o))
}

// keepWatching has the healthy GPUs watched, and lets go of the others.
func (p *plugin) keepWatching(ctx context.Context) {
	o, _ := p.board.current()
	var healthy []string
	for _, g := range o.gpus {
		if o.faults[g.UUID] == "" {
			healthy = append(healthy, fmt.Sprint(g.UUID, "=/dev/nvidia", g.Minor))
		}
	}
	var subject, nvml string
	if len(healthy) > 0 {
		nvml = o.inventory.Driver.Library(driver.NVML)
		subject = fmt.Sprint(nvml, o.inventory.Facts.Kernel.ModuleLoad, healthy)
	}

	old := p.watcher
	if old != nil {
		select {
		case err := <-old.ended:
			log.L.WithError(err).Warn("starting another GPU watcher soon")
			p.watcher, p.watcherPause = nil, time.Now().Add(5*time.Second)
			p.board.clearLoads()
			return
		default:
		}
	}
	if (old != nil && old.subject == subject) || time.Now().Before(p.watcherPause) {
		return
	}
	if p.watcher = nil; subject != "" {
		p.watcher = startWatcher(ctx, subject, nvml, healthy, p.observations)
	}
	if old != nil {
		// The two overlap, so that no Xid falls between them.
		time.AfterFunc(handOver, old.stop)
	}
}

// handOver is ample for NVML to start while another process has it loaded.
const handOver = 5 * time.Second

// keepRegistered keeps the server of a resource that has gone, so that kubelet hears
// that it has no devices.
func (p *plugin) keepRegistered(ctx context.Context) error {
	stopped := false
	for resource, s := range p.servers {
		if s.outlived() {
			s.stop()
			delete(p.servers, resource)
			stopped = true
		}
	}
	// kubelet should hear of the old server's end before the new one's start.
	if stopped {
		return errors.New("registering with kubelet again")
	}
	o, _ := p.board.current()
	for _, resource := range slices.Sorted(maps.Keys(o.resources)) {
		if p.servers[resource] == nil {
			s, err := startServer(ctx, resource, p.board, p.allocator)
			if err != nil {
				return err
			}
			p.servers[resource] = s
		}
	}
	if len(o.resources) == 0 {
		return errors.New("the node has no device to offer")
	}
	return nil
}

func (p *plugin) shutDown() {
	for _, s := range p.servers {
		s.stop()
	}
	p.labels.remove()
	if p.watcher != nil {
		select {
		case err := <-p.watcher.ended:
			log.L.Debug(err)
		case <-time.After(time.Second): // it may be stuck in the kernel
		}
	}
}

func (p *plugin) sayOnce(topic string, err error) {
	var warnings []string
	if err != nil {
		warnings = []string{err.Error()}
	}
	p.sayAll(topic, warnings)
}

func (p *plugin) sayAll(topic string, warnings []string) {
	for _, warning := range warnings {
		if !slices.Contains(p.said[topic], warning) {
			log.L.Warn(warning)
		}
	}
	p.said[topic] = warnings
}
