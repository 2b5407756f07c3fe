package deviceplugin

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"time"

	"nvshim/gpu"
	"nvshim/gpu/internal/dra"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/monitor"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// The times after which a DRA driver whose container was given no driver ends, to get a new container.
// The longer one applies while the kernel module is not loaded. It is long enough for kubelet to forget
// its back-off, so that the driver is there to unprepare claims nearly all the time.
const driverlessLife, modulelessLife = 30 * time.Second, 11 * time.Minute

// startLimit is how long the DRA driver may wait for Kubernetes before it reports that as a problem.
const startLimit = 10 * time.Second

// DRA runs the node's side of the DRA driver in the plugin's place. The two have the same monitor,
// metrics, labels and status file. It is meant for the program nvshim-dra, which speaks to Kubernetes.
type DRA struct {
	*dra.Node
	// plugin has no servers. It holds what the metrics and the status file are made from.
	plugin *plugin
	gpus   *monitor.Monitor
	// ended holds the units that two answers of kubelet in a row have not confirmed. One answer is not
	// enough, because a kubelet that has just started lists no pods.
	ended map[kubelet.Unit]bool
}

// OpenDRA takes over the node's claims. Of config, it uses the fields about health, exclusions, kubelet's
// sockets, metrics and the status. The caller must close the result.
func OpenDRA(config Config, options claim.Options) (*DRA, error) {
	nvshim := program.Find("nvshim", program.OwnFolder())
	if nvshim == "" {
		return nil, problem.Causef("nvshim was not found").Remedyf("install it beside nvshim-dra")
	}
	programs, err := hostPrograms(options, nvshim)
	if err != nil {
		return nil, err
	}
	config.MIGStrategy = MIGMixed
	d := &DRA{plugin: newPlugin(config)}
	d.Node, err = dra.Open(dra.Config{Options: options, Root: kernel.Host, Kubelet: d.plugin.checkpoint.dir, Records: claim.Folder(config.HealthFile), Programs: programs})
	if err != nil {
		return nil, err
	}
	watching := config.forMonitor()
	watching.Watcher = nvshim
	d.gpus, err = monitor.Open(watching)
	if err != nil {
		d.Node.Close()
		return nil, err
	}
	return d, nil
}

// hostPrograms returns the host's folder of the hooks' programs.
func hostPrograms(options claim.Options, nvshim string) (string, error) {
	switch {
	case options.HostPrograms != "":
		return options.HostPrograms, nil
	case inGPUContainer():
		return "", problem.Causef("a driver in a container cannot see the host's paths").Remedyf("set --host-programs, --host-state, --host-cgroups and --host-settings")
	}
	shim, err := gpu.FindShim()
	if err == nil && filepath.Dir(shim) != filepath.Dir(nvshim) {
		err = problem.Causef("%s and %s are in different folders", shim, nvshim).Remedyf("install them together")
	}
	return filepath.Dir(shim), err
}

// Close leaves the claims prepared.
func (d *DRA) Close() {
	d.gpus.Close()
	d.Node.Close()
}

// Run follows the GPUs until ctx ends. It asks serverState twice a second for what the cluster lacks,
// and for the reason why Kubernetes is not being served.
func (d *DRA) Run(ctx context.Context, serverState func() (missing []string, notReady error)) error {
	p := d.plugin
	stopHTTP, err := p.serveHTTP(d.gpus, d.Node)
	if err != nil {
		return err
	}
	defer stopHTTP()
	defer p.shutDown()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go d.gpus.Run(ctx)

	started := time.Now()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	observed := dra.Observation{State: monitor.State{Err: monitor.ErrNotProbed}}
	var offer dra.Offer
	for {
		d.followPluginPods(offer.AwaitsPluginPods)
		observed.Ended = d.ended
		offer = d.Update(observed)
		missing, notReady := serverState()
		p.warnings.Set("offer", offer.Warnings)
		p.warnings.Set("cluster", missing)
		p.status.current.Missing = missing
		// The first answers of kubelet and the API server take a moment, which is worth no event on the Node.
		isStarting := errors.Is(offer.Err, monitor.ErrNotProbed) || (notReady != nil && time.Since(started) < startLimit)
		notReady = cmp.Or(offer.Err, notReady, whyNoneOffered(offer))
		if !isStarting {
			p.warnings.SetError("readiness", notReady)
		}
		p.reportAs(isStarting, notReady)

		select {
		case state, open := <-d.gpus.States():
			if !open {
				return err
			}
			observed = d.take(state)
		case <-ticker.C:
		}
		if needsNewContainer(time.Since(started)) && ctx.Err() == nil {
			err = explainInPod(nil)
			stop()
		}
	}
}

func whyNoneOffered(offer dra.Offer) error {
	switch {
	case len(offer.Devices) > 0:
		return nil
	case len(offer.Warnings) > 0:
		return errors.New("the node has no device to offer: " + offer.Warnings[0])
	default:
		return errors.New("the node has no device to offer")
	}
}

func needsNewContainer(age time.Duration) bool {
	return explainInPod(nil) != nil && (age > modulelessLife || (age > driverlessLife && gpu.IsDriverLoaded()))
}

// take publishes a state for the metrics and the status file.
func (d *DRA) take(state monitor.State) dra.Observation {
	p := d.plugin
	if state.Inventory == nil {
		state.Err = explainInPod(state.Err)
	}
	// The labels describe the devices as the plugin would offer them.
	o := makeOffer(p.config, state)
	p.offer.Store(o)
	p.status.current.Unhealthy = unhealthyIn(state, p.config.HealthFile)
	if state.Inventory == nil {
		return dra.Observation{State: state}
	}
	machine, _ := os.ReadFile(p.config.MachineTypeFile)
	p.status.current.Labels = labelsOf(o, MIGMixed, string(machine)).withPrefix()
	exclusions := offer{State: state}
	excluded := exclusions.excludedUUIDs(p.config.Exclude)
	p.warnings.Set("exclusions", exclusions.warnings)
	return dra.Observation{State: state, Excluded: excluded}
}

// followPluginPods finds out which of the allocations in kubelet's checkpoint are over. With no plugin
// left, nothing makes kubelet write that file again.
func (d *DRA) followPluginPods(isAwaited bool) {
	c := &d.plugin.checkpoint
	if c.refresh() {
		d.ended, c.unconfirmed = nil, nil
	}
	if !isAwaited || time.Since(c.asked) < pruneInterval {
		return
	}
	earlier := c.unconfirmed
	_, err := c.prune(d.plugin.config.PodResourcesSocket)
	d.plugin.warnings.SetError("holders", err)
	if err == nil {
		d.ended = maps.Clone(c.unconfirmed)
		maps.DeleteFunc(d.ended, func(unit kubelet.Unit, _ bool) bool { return !earlier[unit] })
	}
}
