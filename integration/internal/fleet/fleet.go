// Package fleet runs a Kubernetes cluster of several nodes in a sandbox. The control plane runs in
// the sandbox itself. Each node is a nested system with the machine's systemd as PID 1, which runs
// containerd and kubelet. No node has the product until a test installs it.
package fleet

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
)

// Kind is the hardware and driver with which a node starts.
type Kind int

const (
	// WithGPUs is a node with four simulated GPUs and their driver.
	WithGPUs Kind = iota
	// WithoutDriver is a node with four simulated GPUs on its PCI bus, and no driver until LoadDriver.
	WithoutDriver
	// WithoutGPUs is a node with neither.
	WithoutGPUs
)

const (
	systemd = "/lib/systemd/systemd"
	// bootLimit bounds each wait during a node's boot.
	bootLimit = 90 * time.Second
)

// Missing returns what the nodes need and the machine lacks, beyond cluster.Missing.
func Missing() []string {
	return slices.DeleteFunc([]string{systemd, "dbus-daemon", "nsenter", "setpriv"}, func(program string) bool {
		_, err := exec.LookPath(program)
		return err == nil
	})
}

// Configure adds what a fleet needs to the config of its sandbox.
func Configure(config *sandbox.Config) {
	config.ShowMachine, config.Disk = true, true
}

// Fleet is a running cluster. Several nodes may be added at the same time.
type Fleet struct {
	// ControlPlane has no kubelet of its own.
	ControlPlane *cluster.Cluster

	programs node.Programs
	gates    []cluster.Gate

	// mu guards the fields below.
	mu     sync.Mutex
	images []string
	nodes  []*Node
	added  int
}

// Start starts the control plane. Each node will have the given image archives, one of which must
// hold localhost/pause:1.
func Start(programs node.Programs, gates []cluster.Gate, images ...string) (*Fleet, error) {
	if err := cluster.Prepare(); err != nil {
		return nil, err
	}
	// The sandbox routes between the nodes.
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0); err != nil {
		return nil, err
	}
	controlPlane, err := cluster.StartControlPlane(gates...)
	return &Fleet{ControlPlane: controlPlane, programs: programs, gates: gates, images: images}, err
}

// Add boots a new node, and returns when pods can run on it.
func (f *Fleet) Add(name string, kind Kind) (*Node, error) {
	f.mu.Lock()
	f.added++
	n := &Node{Name: name, number: f.added, kind: kind, programs: f.programs, gates: f.gates}
	f.mu.Unlock()

	if err := errors.Join(n.createVolumes(), n.boot(n.install)); err != nil {
		return nil, fmt.Errorf("boot the node %s: %w", name, err)
	}
	f.mu.Lock()
	f.nodes = append(f.nodes, n)
	images := f.images
	f.mu.Unlock()

	if err := n.awaitContainerd(); err != nil {
		return nil, err
	}
	for _, archive := range images {
		if err := n.Import(archive); err != nil {
			return nil, err
		}
	}
	// A DaemonSet's pod arrives as soon as kubelet registers, and must find its image.
	if _, err := n.Run("systemctl", "enable", "--now", "kubelet"); err != nil {
		return nil, err
	}
	return n, cluster.AwaitNodeNamed(name, bootLimit)
}

// Import gives the images of an archive to every node, including those added later. It must not
// overlap with Add.
func (f *Fleet) Import(archive string) error {
	f.mu.Lock()
	f.images = append(f.images, archive)
	f.mu.Unlock()
	var errs []error
	for _, n := range f.Nodes() {
		errs = append(errs, n.Import(archive))
	}
	return errors.Join(errs...)
}

// Nodes returns those that have booted, even if they never became ready.
func (f *Fleet) Nodes() []*Node {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.nodes)
}
