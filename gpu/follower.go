package gpu

import (
	"context"
	"errors"
	"slices"
	"time"

	"nvshim/gpu/internal/inventory"
)

// retryInterval paces the probes of a host whose driver does not work yet.
const retryInterval = 3 * time.Second

// Follower serves a program that wants the inventory every second or so. It is
// not safe for concurrent use.
type Follower struct {
	// Interval is the longest time between two probes of a host that has MIG on or a
	// GPU in trouble. No cheap fact shows every change of those.
	Interval time.Duration
	// Always extends that to every host.
	Always bool
	// UsesIndices shortens the interval to a few seconds while NVML has dropped a GPU, because
	// the indices of the others change when that GPU returns.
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
	take := CurrentInventory
	if f.due || f.expired(age) {
		take = Probe
	} else if f.latest != nil {
		if holds, err := settings.store().Holds(ctx, f.latest); holds || errors.Is(err, context.Canceled) {
			return f.latest, err
		}
	}
	f.latest, f.err = take(ctx, settings)
	f.probed, f.due = time.Now(), f.due && f.err != nil
	return f.latest, f.err
}

func (f *Follower) expired(age time.Duration) bool {
	if f.latest == nil {
		return false
	}
	unsettled := f.Always || slices.ContainsFunc(f.latest.GPUs, func(g GPU) bool { return g.MIGEnabled || g.Fault != "" || g.Trouble != "" })
	return (unsettled && age >= f.Interval) || (f.UsesIndices && f.latest.Renumbered() && age >= inventory.PartialLife)
}
