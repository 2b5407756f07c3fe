// Package gpu gives containers NVIDIA GPUs by editing their OCI bundles. It
// knows nothing of how those containers are run.
//
// Data flows one way, as plain values, through one internal package per step:
//
//	request (what the spec asks for)
//	  → grant (what the inventory allows)
//	    → edits (nodes, mounts, hook)
//	      → config.json
package gpu

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
)

const (
	probeProgram = "nvshim"
	shimProgram  = "containerd-shim-nvidia-v2"

	// Eight cold GPUs can take NVML tens of seconds, and kubelet gives up on a
	// start after two minutes.
	defaultProbeTimeout = time.Minute
)

// Inventory describes the host's GPUs and driver.
type Inventory = inventory.Inventory

// GPU is one physical GPU of an Inventory.
type GPU = device.GPU

// CurrentInventory returns the stored inventory if it is still true, and the
// result of a probe otherwise.
func CurrentInventory(ctx context.Context, settings Settings) (*Inventory, error) {
	return settings.store().Current(ctx)
}

// RecentInventory is CurrentInventory for showing to a person. No cheap fact shows that MIG
// mode was turned on or off, so as root on a host whose GPUs have that mode, it probes unless
// the last probe is only seconds old.
func RecentInventory(ctx context.Context, settings Settings) (*Inventory, error) {
	inv, err := CurrentInventory(ctx, settings)
	if err != nil || os.Geteuid() != 0 || !slices.ContainsFunc(inv.GPUs, func(g GPU) bool { return g.MIGCapable }) {
		return inv, err
	}
	recent, err := settings.store().Recent(ctx)
	if err != nil && ctx.Err() == nil {
		// Containers still start from the stored inventory.
		inv.Warnings = append(inv.Warnings, "this is the result of an earlier probe, because a new one failed: "+err.Error())
		return inv, nil
	}
	return recent, err
}

// Probe takes the inventory anew.
func Probe(ctx context.Context, settings Settings) (*Inventory, error) {
	return settings.store().Refresh(ctx)
}

func (s Settings) store() inventory.Store {
	store := inventory.Store{
		Dir:         kernel.StateDir,
		Kernel:      kernel.Host,
		FindProbe:   findProbe,
		Locations:   driver.Locations{Root: s.DriverRoot, SearchPaths: s.SearchPaths},
		LoadModules: !s.NoModuleLoading,
		Timeout:     s.ProbeTimeout,
	}
	if store.Timeout == 0 {
		store.Timeout = defaultProbeTimeout
	}
	return store
}

func findProbe() (string, error) {
	if program := findProgram(probeProgram); program != "" {
		return program, nil
	}
	return "", errors.New("cannot probe the GPUs because nvshim was not found: install it beside the shim or on containerd's PATH")
}

// FindShim returns the path of the shim, which is the hook too.
func FindShim() (string, error) {
	if program := findProgram(shimProgram); program != "" {
		return program, nil
	}
	return "", errors.New(shimProgram + " was not found: install it beside nvshim or on PATH")
}

// findProgram prefers the one that was installed with this executable.
func findProgram(name string) string {
	if self, err := os.Executable(); err == nil {
		if program, err := exec.LookPath(filepath.Join(filepath.Dir(self), name)); err == nil {
			return program
		}
	}
	if program, err := exec.LookPath(name); err == nil {
		return program
	}
	return ""
}
