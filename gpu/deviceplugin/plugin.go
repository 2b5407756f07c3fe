// Package deviceplugin offers the host's GPUs to kubelet.
//
// One loop turns each state of the GPU monitor into an offer, and keeps the resources registered
// with kubelet. The gRPC and HTTP servers answer from the latest offer, so no answer ever waits
// for the driver.
package deviceplugin

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/containerd/log"

	"nvshim/gpu/cdi"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/monitor"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

const (
	// tick is the time between two checks of the registration with kubelet, and between two
	// attempts to prepare the host.
	tick = 500 * time.Millisecond
	// ownCDIKind is the kind in the plugin's own CDI file. NVIDIA's plugin uses the same.
	ownCDIKind = "k8s.device-plugin.nvidia.com/gpu"
)

type plugin struct {
	// config is the Config that the plugin was started with. It never changes, so any goroutine
	// may read it. The Config in force is allocator.config.
	config Config

	// The loop writes offer and notReady, and the servers read them.
	offer    atomic.Pointer[offer]
	notReady atomic.Pointer[error]

	// Only the loop uses the rest.
	allocator  allocator
	servers    map[string]*server // by resource
	checkpoint checkpoint
	claimed    claimed
	labels     labelWriter
	status     statusWriter
	warnings   monitor.Warnings
	// prepared is the last inventory for which prepareHost has succeeded with the Config in force.
	prepared *inventory.Inventory
}

// Run serves until ctx ends. It waits for a driver and for kubelet, and fails only
// on problems that waiting cannot solve.
func Run(ctx context.Context, config Config) error {
	return RunWithUpdates(ctx, config, nil)
}

// RunWithUpdates is Run for a Config that can change. After an update that has an error or that
// cannot work here, the last good Config stays in force. The channel must not be closed.
func RunWithUpdates(ctx context.Context, config Config, updates <-chan Update) error {
	p := newPlugin(config)
	// A pod does not see the host's paths, so it refers to the host's own CDI file.
	if inGPUContainer() {
		p.allocator.cdiKind = cdi.Kind
	}
	if err := p.check(config); err != nil {
		return err
	}
	watching := config.forMonitor()
	// An update may switch to indices, and they must be right from its first allocation.
	watching.UsesIndices = config.IDsByIndex || updates != nil
	gpus, err := monitor.Open(watching)
	if err != nil {
		return err
	}
	defer gpus.Close()
	stopHTTP, err := p.serveHTTP(gpus, nil)
	if err != nil {
		return err
	}
	defer stopHTTP()
	if config.DriverTimeout > 0 && !inGPUContainer() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, config.DriverTimeout)
		defer cancel()
	}
	go gpus.Run(ctx)
	p.loop(ctx, gpus.States(), updates)
	if config.DriverTimeout > 0 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return explainInPod(ctx.Err())
	}
	return nil
}

func (c Config) forMonitor() monitor.Config {
	return monitor.Config{
		LoadSettings:  c.LoadSettings,
		ProbeInterval: c.ProbeInterval,
		HealthFile:    c.HealthFile,
		Xids:          monitor.XidPolicy{Ignored: c.IgnoredXids, IgnoreAll: c.IgnoreAllXids, Critical: c.CriticalXids},
	}
}

func newPlugin(config Config) *plugin {
	p := &plugin{
		config:     config,
		allocator:  allocator{config: config, kernel: kernel.Host, cdiKind: ownCDIKind},
		servers:    map[string]*server{},
		checkpoint: checkpoint{dir: kubelet.Dir(filepath.Dir(config.KubeletSocket))},
		claimed:    claimed{dir: claim.Folder(config.HealthFile)},
		status:     statusWriter{path: config.StatusFile},
		warnings:   monitor.Warnings{},
	}
	p.offer.Store(makeOffer(config, monitor.State{Err: monitor.ErrNotProbed}))
	p.notReady.Store(new(monitor.ErrNotProbed))
	return p
}

// check fails for a Config that cannot work where the plugin runs.
func (p *plugin) check(c Config) error {
	if p.allocator.cdiKind == ownCDIKind {
		return nil
	}
	return c.CheckForPod()
}

// CheckForPod fails for a Config that cannot work in a pod, where the plugin uses the host's CDI file.
func (c Config) CheckForPod() error {
	if c.usesCDI() && (c.GDS || c.MOFED || c.GDRCopy || len(c.IMEXChannels) > 0) {
		return problem.Causef("the host's CDI file has no GDS, MOFED, GDRCopy or IMEX devices").
			Remedyf("use the envvar strategy alone, or run the plugin on the host")
	}
	return nil
}

// loop returns when states is closed.
func (p *plugin) loop(ctx context.Context, states <-chan monitor.State, updates <-chan Update) {
	defer p.shutDown()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	state := monitor.State{Err: monitor.ErrNotProbed}
	p.publish(state)
	p.report(state.Err)
	for {
		select {
		case next, open := <-states:
			if !open {
				return
			}
			state = next
			p.publish(state)
		case update := <-updates:
			if p.takeUpdate(update) {
				p.publish(state)
			}
		case <-ticker.C:
			// If the host could not be prepared for the last state, try again.
			nowPrepared := state.Err == nil && state.Inventory != p.prepared && p.ensurePrepared(state) == nil
			if p.checkpoint.refresh() || p.claimed.refresh() || nowPrepared {
				p.publish(state)
			}
		}
		if ctx.Err() != nil {
			continue
		}
		o := p.offer.Load()
		p.awaitHolders(o)
		err := p.keepRegistered(ctx, o)
		if err == nil && len(o.resources) == 0 {
			err = errors.New("the node has no device to offer")
		}
		err = cmp.Or(o.Err, errors.Join(o.refusals...), err)
		p.warnings.SetError("readiness", err)
		p.report(err)
	}
}

// takeUpdate reports whether the update's Config is now in force.
func (p *plugin) takeUpdate(update Update) bool {
	if err := cmp.Or(update.Err, p.check(update.Config)); err != nil {
		log.L.Warnf("keeping the last good config: %v", err)
		p.status.current.ConfigError = err.Error()
		return false
	}
	log.L.Info("reloaded the config")
	p.allocator.config, p.prepared, p.status.current.ConfigError = update.Config, nil, ""
	return true
}

// publish replaces the offer with one for the given state.
func (p *plugin) publish(state monitor.State) {
	config := p.allocator.config
	p.checkpoint.refresh()
	p.claimed.refresh()
	switch {
	case errors.Is(state.Err, monitor.ErrNotProbed):
	case state.Inventory == nil:
		state.Err = explainInPod(state.Err)
	case state.Err == nil:
		state.Err = cmp.Or(p.ensurePrepared(state), p.checkpoint.err, p.claimed.err)
	}
	o := makeOffer(config, state)
	o.allocator = p.allocator
	o.withhold(union(p.checkpoint.held, p.claimed.held))
	close(p.offer.Swap(o).replaced)
	p.status.current.Unhealthy = unhealthyIn(state, p.config.HealthFile)
	if state.Inventory != nil {
		machine, _ := os.ReadFile(config.MachineTypeFile)
		l := labelsOf(o, config.MIGStrategy, string(machine))
		p.status.current.Labels = l.withPrefix()
		p.warnings.Set("offer", o.warnings)
		p.warnings.SetError("labels", p.labels.write(config, l))
	}
}

// report gives /healthz and the status file the reason why the plugin is not ready, or nil.
func (p *plugin) report(notReady error) {
	p.reportAs(errors.Is(notReady, monitor.ErrNotProbed), notReady)
}

func (p *plugin) reportAs(isStarting bool, notReady error) {
	status := &p.status.current
	status.Starting, status.NotReady = isStarting, ""
	if notReady != nil {
		status.NotReady = notReady.Error()
	}
	p.warnings.SetError("status", p.status.write())
	p.notReady.Store(&notReady)
}

// explainInPod replaces a probe's error if the plugin's pod was simply not given the driver,
// because the remedy in that error is meant for a host.
func explainInPod(err error) error {
	if os.Getenv("KUBERNETES_SERVICE_HOST") == "" || inGPUContainer() {
		return err
	}
	return problem.Causef("the runtime gave this pod no driver").
		Remedyf("run the pod with the RuntimeClass, trust it through trusted_pods or trusted_namespaces, and give it CAP_SYS_ADMIN if accept_env_when_unprivileged is false")
}

// inGPUContainer reports whether the runtime has mounted the host's driver for this process.
func inGPUContainer() bool {
	_, err := os.Stat(driver.Folder)
	return err == nil
}

// ensurePrepared prepares the host, unless that has already succeeded for the state's inventory.
// It need not compare the settings, because new settings always come with a new inventory.
func (p *plugin) ensurePrepared(state monitor.State) error {
	if state.Inventory == p.prepared {
		return nil
	}
	if err := p.prepareHost(state); err != nil {
		return err
	}
	p.prepared = state.Inventory
	return nil
}

// prepareHost checks for IMEX channels and writes the CDI file, where the config needs them. If
// it fails, the devices are unhealthy until a later attempt succeeds.
func (p *plugin) prepareHost(state monitor.State) error {
	config := p.allocator.config
	if len(config.IMEXChannels) > 0 && config.IMEXRequired && p.allocator.channels() == nil {
		return problem.Causef("IMEX channels are required, but the driver has none").Remedyf("upgrade the driver, or turn imex.required off")
	}
	if !config.usesCDI() || p.allocator.cdiKind != ownCDIKind {
		return nil
	}
	options := cdi.Options{Kind: ownCDIKind, GDS: config.GDS, MOFED: config.MOFED, GDRCopy: config.GDRCopy}
	if p.allocator.channels() != nil {
		options.IMEXChannels = config.IMEXChannels
	}
	spec, err := cdi.Generate(state.Inventory, state.Settings, options)
	if err != nil {
		return err
	}
	_, err = spec.Write(config.CDIFile)
	return err
}

// keepRegistered registers a server for each resource of the offer. The server of a
// resource that has gone keeps running, to tell kubelet that the resource has no devices.
func (p *plugin) keepRegistered(ctx context.Context, o *offer) error {
	stopped := false
	for resource, s := range p.servers {
		if s.mustRegisterAgain() {
			s.stop()
			delete(p.servers, resource)
			stopped = true
		}
	}
	// Wait one round, so that kubelet sees the old server end before the new one starts.
	if stopped {
		return errors.New("registering with kubelet again")
	}
	for _, resource := range slices.Sorted(maps.Keys(o.resources)) {
		if p.servers[resource] != nil {
			continue
		}
		s, err := startServer(ctx, resource, &p.offer, p.config.KubeletSocket)
		if err != nil {
			return err
		}
		p.servers[resource] = s
	}
	return nil
}

func (p *plugin) shutDown() {
	for _, s := range p.servers {
		s.stop()
	}
	p.labels.remove()
	p.status.current.Stopped = true
	p.warnings.SetError("status", p.status.write())
}
