// Package gpu gives containers NVIDIA GPUs by editing their OCI bundles. It knows nothing of
// how those containers are run.
//
// This package reads and writes the bundle. Package internal/pipeline decides on the edits, and
// its comment shows the steps.
package gpu

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/problem"
	"nvshim/internal/program"
	"nvshim/internal/rootless"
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

// RecentInventory is CurrentInventory for showing to a person. Only NVML shows that MIG mode
// was turned on or off. So when root calls it on a host whose GPUs support MIG, it probes unless
// the last probe is only seconds old.
func RecentInventory(ctx context.Context, settings Settings) (*Inventory, error) {
	inv, err := CurrentInventory(ctx, settings)
	if err != nil || rootless.Active() || !slices.ContainsFunc(inv.GPUs, func(g GPU) bool { return g.MIGCapable }) {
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
	// Root never looks into a user's folder, whatever its environment says.
	if rootless.Active() {
		store.Dir, store.RootsDir = "", kernel.StateDir
		if dir := rootless.RuntimeDir(); dir != "" {
			store.Dir = filepath.Join(dir, filepath.Base(kernel.StateDir))
		}
	}
	return store
}

// findProbe and FindShim prefer the program that was installed with this executable.
func findProbe() (string, error) {
	if path := program.Find(probeProgram, program.OwnFolder()); path != "" {
		return path, nil
	}
	return "", problem.Causef("cannot probe the GPUs because nvshim was not found").Remedyf("install it beside the shim or on containerd's PATH")
}

// FindShim returns the path of the shim, which is also the hook.
func FindShim() (string, error) {
	if path := program.Find(shimProgram, program.OwnFolder()); path != "" {
		return path, nil
	}
	return "", problem.Causef("%s was not found", shimProgram).Remedyf("install it beside nvshim or on PATH")
}
