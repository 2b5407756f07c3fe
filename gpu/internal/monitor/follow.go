package monitor

import (
	"context"
	"reflect"
	"time"

	"nvshim/gpu"
	"nvshim/gpu/internal/inventory"
)

// probeResult holds either an inventory or an error.
type probeResult struct {
	settings  gpu.Settings
	inventory *inventory.Inventory
	err       error
	// unreadable is set if err is about reading the settings. No probe has run in that case.
	unreadable bool
}

// follow sends each new inventory and each failure, and closes results when ctx ends.
// A value on probeDue makes it probe at once.
func follow(ctx context.Context, config Config, probeDue <-chan struct{}, results chan<- probeResult) {
	defer close(results)
	unused := gpu.Follower{Interval: config.ProbeInterval, Always: true, UsesIndices: config.UsesIndices}
	follower := unused
	var last probeResult
	for first := true; ; first = false {
		settings, err := config.LoadSettings()
		result := probeResult{settings: settings, err: err, unreadable: err != nil}
		if err == nil {
			if !first && (last.unreadable || !reflect.DeepEqual(settings, last.settings)) {
				// The follower would repeat its last answer, which was for the earlier settings.
				follower = unused
				follower.ProbeNext()
			}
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
