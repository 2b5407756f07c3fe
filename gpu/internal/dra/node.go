// Package dra is the half of the DRA driver that knows the node: which devices it offers, and what
// preparing a claim does on the host. Package cmd/internal/draserver speaks to Kubernetes for it.
//
// A prepared claim is a record on disk and a CDI file. The record is written first and removed last,
// so a driver that is killed at any step leaves no device in use without a record. Nothing here runs
// NVML: the monitor's last state has all that is needed.
package dra

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"sync"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/monitor"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// Config has no defaults, so it must be complete.
type Config struct {
	claim.Options
	Root    kernel.Root
	Kubelet kubelet.Dir
	Records claim.Dir
	// Programs is the host's folder of the shim and nvshim, which the CDI files name as hooks.
	Programs string
}

// Node is safe for concurrent use.
type Node struct {
	config Config
	bootID string
	// lock keeps a second driver from the records.
	lock *os.File

	// mu guards the rest, and the files of the claims.
	mu    sync.Mutex
	state monitor.State
	// onHost is the state's inventory with the host's paths of the driver. It is nil if there is none.
	onHost  *inventory.Inventory
	entries []entry
	// awaitsHolders is false if there is certainly no released record.
	awaitsHolders bool
	plugins       pluginUse
	offer         Offer
	// changed is closed and replaced when the offer or the set of prepared claims changes.
	changed chan struct{}
}

// Offer is what the node has at one moment. It is never changed once it is made.
type Offer struct {
	Devices []claim.Device
	// Err says why the node can prepare no claim. It is monitor.ErrNotProbed until the first probe has ended.
	Err error
	// Warnings say which devices are left out or cannot be shared, and why.
	Warnings []string
	// AwaitsPluginPods is set if a device is left out because a device plugin has allocated it.
	AwaitsPluginPods bool
}

// Open takes over the node's claims. The caller must close the result.
func Open(config Config) (*Node, error) {
	bootID, err := config.Root.BootID()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll(string(config.Records), 0o700), os.MkdirAll(config.CDIFolder, 0o755)); err != nil {
		return nil, problem.Causef("cannot make the driver's folders (%w)", err).Remedyf("run it as root")
	}
	lock, err := os.Open(string(config.Records))
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		lock.Close()
		return nil, problem.Causef("another nvshim dra serves this node (cannot lock %s: %w)", config.Records, err).Remedyf("stop one of the two")
	}
	n := &Node{
		config: config, bootID: bootID, lock: lock, awaitsHolders: true, plugins: pluginUse{dir: config.Kubelet},
		offer: Offer{Err: monitor.ErrNotProbed}, changed: make(chan struct{}),
	}
	n.removeDrafts()
	return n, nil
}

// removeDrafts removes the temporary files of a driver that was killed while it wrote one.
func (n *Node) removeDrafts() {
	const draft = ".tmp-"
	for _, pattern := range []string{filepath.Join(string(n.config.Records), draft+"*"), filepath.Join(n.config.CDIFolder, draft+cdiFilePrefix+"*")} {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			_ = os.Remove(path)
		}
	}
}

// Close lets another driver take over. The claims stay prepared.
func (n *Node) Close() {
	n.lock.Close()
}

// Devices returns the devices on offer, and a channel that is closed when they may have changed.
// known is false until the first probe has ended.
func (n *Node) Devices() (devices []claim.Device, known bool, changed <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.offer.Devices, !errors.Is(n.offer.Err, monitor.ErrNotProbed), n.changed
}

// Observation is what the caller knows about the node.
type Observation struct {
	monitor.State
	// Excluded holds the UUIDs of the devices that the operator does not want offered.
	Excluded map[string]bool
	// Ended holds the units in kubelet's checkpoint whose pods have ended.
	Ended map[kubelet.Unit]bool
}

// Update makes a new offer, and brings the files of the prepared claims in line with a new inventory.
// It must be called about twice a second, because it also follows the device plugins and the containers that are ending.
func (n *Node) Update(o Observation) Offer {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.forgetReleased()
	isNewInventory := o.Inventory != n.state.Inventory || n.onHost == nil
	n.state, n.plugins.ended = o.State, o.Ended
	offer := Offer{Err: o.Err}
	if o.Inventory != nil {
		var err error
		if isNewInventory {
			n.onHost, err = n.withHostPaths(o.Inventory)
		}
		offer = n.makeOffer(o, err)
		if isNewInventory && n.onHost != nil && n.entries != nil {
			n.rewriteCDIFiles()
		}
	}
	if isNewInventory || !reflect.DeepEqual(offer, n.offer) {
		n.announce()
	}
	n.offer = offer
	return offer
}

func (n *Node) announce() {
	close(n.changed)
	n.changed = make(chan struct{})
}

// withHostPaths replaces the paths at which a pod sees the driver by those that the engine needs. The
// host has an inventory, because the shim has given the pod the driver from it.
func (n *Node) withHostPaths(inv *inventory.Inventory) (*inventory.Inventory, error) {
	if n.config.HostState == "" {
		return inv, nil
	}
	// The host loses its inventory if a probe fails after a partial one. The last paths still hold then.
	for _, known := range []*inventory.Inventory{inventory.LastIn(n.config.HostState), n.onHost} {
		if known != nil && known.Driver.Version == inv.Driver.Version {
			onHost := *inv
			onHost.Driver = known.Driver
			return &onHost, nil
		}
	}
	return nil, problem.Causef("%s does not say where the host has driver %s", n.config.HostState, inv.Driver.Version).
		Remedyf(`mount the host's %s there, or run "nvshim probe" on the node`, kernel.StateDir)
}
