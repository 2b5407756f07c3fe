package monitor

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// XidCount says how often a GPU has raised one Xid since the monitor started.
type XidCount struct {
	UUID string
	Xid  uint64
	// Ignored is set if the Xid takes no device out of service.
	Ignored bool
	Total   uint64
	Last    time.Time
}

type xidKey struct {
	uuid string
	xid  uint64
}

// xidCounter counts each Xid once, although watchers that overlap both report it. An Xid carries
// nothing to recognise it by. So each watcher has its own tally, and the highest tally is the total.
type xidCounter struct {
	policy XidPolicy
	// mu guards counts.
	mu     sync.Mutex
	counts map[xidKey]XidCount
}

// Xids returns a count for each Xid that a GPU has raised, in no particular order.
func (m *Monitor) Xids() []XidCount {
	m.xids.mu.Lock()
	defer m.xids.mu.Unlock()
	return slices.Collect(maps.Values(m.xids.counts))
}

// newSource returns the function that counts the Xids of a watcher that is about to start.
func (c *xidCounter) newSource() func(uuid string, xid uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	tally := map[xidKey]uint64{}
	for key, count := range c.counts {
		tally[key] = count.Total
	}
	return func(uuid string, xid uint64) {
		c.mu.Lock()
		defer c.mu.Unlock()
		key := xidKey{uuid, xid}
		count := c.counts[key]
		// The tally lacks the Xids that came while this watcher was starting. A report that comes
		// long after the last one is not its duplicate, so the tally can catch up.
		if time.Since(count.Last) > overlap {
			tally[key] = count.Total
		}
		tally[key]++
		if tally[key] > count.Total {
			c.counts[key] = XidCount{UUID: uuid, Xid: xid, Ignored: c.policy.ignores(xid), Total: tally[key], Last: time.Now()}
		}
	}
}
