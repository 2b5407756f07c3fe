package gpu

import (
	"context"
	"errors"
	"slices"
	"time"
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

	latest *Inventory
	err    error
	probed time.Time
}

// Inventory returns the same pointer until there has been another probe.
func (f *Follower) Inventory(ctx context.Context, settings Settings) (*Inventory, error) {
	age := time.Since(f.probed)
	if f.err != nil && age < retryInterval {
		return nil, f.err
	}
	take := CurrentInventory
	if f.latest != nil {
		unsettled := f.Always || slices.ContainsFunc(f.latest.GPUs, func(g GPU) bool { return g.MIGEnabled || g.Fault != "" || g.Trouble != "" })
		if unsettled && age >= f.Interval {
			take = Probe
		} else if holds, err := settings.store().Holds(ctx, f.latest); holds || errors.Is(err, context.Canceled) {
			return f.latest, err
		}
	}
	f.latest, f.err = take(ctx, settings)
	f.probed = time.Now()
	return f.latest, f.err
}
