package gpu

import (
	"context"
	"errors"
	"slices"
	"time"

	"nvshim/gpu/internal/inventory"
)

// retryInterval is the time between probes on a host whose driver does not work yet.
const retryInterval = 3 * time.Second

// Follower keeps the inventory current for a program that asks for it about once a second. It is
// not safe for concurrent use.
type Follower struct {
	// Interval is the longest time between two probes on a host that has a GPU in MIG mode or an
	// unhealthy GPU. Such a GPU can change in ways that only a probe shows.
	Interval time.Duration
	// Always makes the Follower probe at every Interval on any other host too.
	Always bool
	// UsesIndices is for a program that must number the GPUs as a container's start does. The
	// numbers change when NVML drops a GPU, and again when that GPU returns. So the Follower
	// also uses the result of another process's probe that finds a GPU dropped, and then probes every few
	// seconds until the GPU is back.
	UsesIndices bool

	latest *Inventory
	err    error
	probed time.Time
	due    bool
}

// ProbeNext makes the next call of Inventory probe.
func (f *Follower) ProbeNext() {
	f.due = true
}

// Inventory returns the same pointer until there has been another probe.
func (f *Follower) Inventory(ctx context.Context, settings Settings) (*Inventory, error) {
	age := time.Since(f.probed)
	if f.err != nil && age < retryInterval {
		return nil, f.err
	}
	f.due = f.due || f.expired(age)
	take := CurrentInventory
	if f.due {
		take = Probe
	} else if f.latest != nil && !f.indicesMoved(settings) {
		if holds, err := settings.store().Holds(ctx, f.latest); holds || errors.Is(err, context.Canceled) {
			return f.latest, err
		}
	}
	f.latest, f.err = take(ctx, settings)
	// A probe that has failed stays due, since the stored inventory would hide the failure.
	f.probed, f.due = time.Now(), f.due && f.err != nil
	return f.latest, f.err
}

// indicesMoved reports whether a probe by another process has found a GPU dropped since
// f.latest was taken. It is always false for a program that does not use indices.
func (f *Follower) indicesMoved(settings Settings) bool {
	return f.UsesIndices && settings.store().RenumberedSince(f.latest)
}

func (f *Follower) expired(age time.Duration) bool {
	if f.latest == nil {
		return false
	}
	unsettled := f.Always || slices.ContainsFunc(f.latest.GPUs, func(g GPU) bool { return g.MIGEnabled || g.Fault != "" || g.Trouble != "" })
	return (unsettled && age >= f.Interval) || (f.UsesIndices && f.latest.Renumbered() && age >= inventory.PartialLife)
}
