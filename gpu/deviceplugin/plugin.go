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
	"slices"
	"sync/atomic"
	"time"

	"nvshim/gpu/cdi"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/monitor"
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
	config    Config
	allocator allocator

	// The loop writes offer and notReady, and the servers read them.
	offer    atomic.Pointer[offer]
	notReady atomic.Pointer[error]

	// Only the loop uses the rest.
	servers  map[string]*server // by resource
	labels   labelWriter
	warnings monitor.Warnings
	// prepared is the last inventory for which prepareHost has succeeded.
	prepared *inventory.Inventory
}

// Run serves until ctx ends. It waits for a driver and for kubelet, and fails only
// on problems that waiting cannot solve.
func Run(ctx context.Context, config Config) error {
	p := newPlugin(config)
	// A pod does not see the host's paths, so it refers to the host's own CDI file.
	if inGPUContainer() {
		p.allocator.cdiKind = cdi.Kind
		if config.usesCDI() && (config.GDS || config.MOFED || config.GDRCopy || len(config.IMEXChannels) > 0) {
			return problem.Causef("the host's CDI file has no GDS, MOFED, GDRCopy or IMEX devices").
				Remedyf("use the envvar strategy alone, or run the plugin on the host")
		}
	}
	gpus, err := monitor.Open(monitor.Config{
		LoadSettings:  config.LoadSettings,
		ProbeInterval: config.ProbeInterval,
		HealthFile:    config.HealthFile,
		Xids:          monitor.XidPolicy{Ignored: config.IgnoredXids, IgnoreAll: config.IgnoreAllXids, Critical: config.CriticalXids},
		UsesIndices:   config.IDsByIndex,
	})
	if err != nil {
		return err
	}
	defer gpus.Close()
	stopHTTP, err := p.serveHTTP(gpus)
	if err != nil {
		return err
	}
	defer stopHTTP()
	go gpus.Run(ctx)
	p.loop(ctx, gpus.States())
	return nil
}

func newPlugin(config Config) *plugin {
	p := &plugin{
		config:    config,
		allocator: allocator{config: config, kernel: kernel.Host, cdiKind: ownCDIKind},
		servers:   map[string]*server{},
		labels:    labelWriter{config: config},
		warnings:  monitor.Warnings{},
	}
	p.offer.Store(makeOffer(config, monitor.State{Err: monitor.ErrNotProbed}))
	p.notReady.Store(new(monitor.ErrNotProbed))
	return p
}

// loop returns when states is closed.
func (p *plugin) loop(ctx context.Context, states <-chan monitor.State) {
	defer p.shutDown()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var state monitor.State
	for {
		select {
		case next, open := <-states:
			if !open {
				return
			}
			state = next
			p.publish(state)
		case <-ticker.C:
			// If the host could not be prepared for the last state, try again.
			if state.Err == nil && state.Inventory != p.prepared && p.ensurePrepared(state) == nil {
				p.publish(state)
			}
		}
		if ctx.Err() != nil {
			continue
		}
		o := p.offer.Load()
		err := p.keepRegistered(ctx, o)
		if err == nil && len(o.resources) == 0 {
			err = errors.New("the node has no device to offer")
		}
		err = cmp.Or(o.Err, errors.Join(o.refusals...), err)
		p.warnings.SetError("readiness", err)
		p.notReady.Store(&err)
	}
}

// publish replaces the offer with one for the given state.
func (p *plugin) publish(state monitor.State) {
	if state.Inventory == nil {
		state.Err = explainInPod(state.Err)
	} else if state.Err == nil {
		state.Err = p.ensurePrepared(state)
	}
	o := makeOffer(p.config, state)
	close(p.offer.Swap(o).replaced)
	if state.Inventory != nil {
		p.warnings.Set("offer", o.warnings)
		p.warnings.SetError("labels", p.labels.write(o))
	}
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
	if len(p.config.IMEXChannels) > 0 && p.config.IMEXRequired && p.allocator.channels() == nil {
		return problem.Causef("IMEX channels are required, but the driver has none").Remedyf("upgrade the driver, or turn imex.required off")
	}
	if !p.config.usesCDI() || p.allocator.cdiKind != ownCDIKind {
		return nil
	}
	options := cdi.Options{Kind: ownCDIKind, GDS: p.config.GDS, MOFED: p.config.MOFED, GDRCopy: p.config.GDRCopy}
	if p.allocator.channels() != nil {
		options.IMEXChannels = p.config.IMEXChannels
	}
	spec, err := cdi.Generate(state.Inventory, state.Settings, options)
	if err != nil {
		return err
	}
	_, err = spec.Write(p.config.CDIFile)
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
		s, err := startServer(ctx, resource, &p.offer, p.allocator)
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
}
