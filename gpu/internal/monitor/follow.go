package monitor

import (
	"context"
	"time"

	"nvshim/gpu"
	"nvshim/gpu/internal/inventory"
)

// probeResult holds either an inventory or an error.
type probeResult struct {
	settings  gpu.Settings
	inventory *inventory.Inventory
	err       error
}

// follow sends each new inventory and each failure, and closes results when ctx ends.
// A value on probeDue makes it probe at once.
func follow(ctx context.Context, config Config, probeDue <-chan struct{}, results chan<- probeResult) {
	defer close(results)
	follower := gpu.Follower{Interval: config.ProbeInterval, Always: true, UsesIndices: config.UsesIndices}
	var last probeResult
	for {
		settings, err := config.LoadSettings()
		result := probeResult{settings: settings, err: err}
		if err == nil {
			result.inventory, result.err = follower.Inventory(ctx, settings)
		}
		if ctx.Err() != nil {
			return
		}
		if result.err != nil || result.inventory != last.inventory {
			results <- result
		}
		last = result
		select {
		case <-ctx.Done():
		case <-probeDue:
			follower.ProbeNext()
		case <-time.After(tick):
		}
	}
}
