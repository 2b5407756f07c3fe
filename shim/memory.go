package shim

import (
	goruntime "runtime"
	"runtime/debug"
	"time"
)

const (
	// idleDelay is how long after a call the daemon returns memory to the host.
	idleDelay = 2 * time.Second
	// worthCollecting is the heap below which a first collection, with the collector's
	// own threads and tables, would cost more memory than it frees.
	worthCollecting = 2 << 20
)

// trimWhenIdle returns memory once calls of busy pause: an idle Go program collects
// no garbage for minutes.
func trimWhenIdle() (busy func()) {
	idle := time.AfterFunc(idleDelay, trim)
	return func() { idle.Reset(idleDelay) }
}

func trim() {
	var memory goruntime.MemStats
	if goruntime.ReadMemStats(&memory); memory.NumGC == 0 && memory.HeapAlloc < worthCollecting {
		return
	}
	// What lies in a sync.Pool survives one collection.
	goruntime.GC()
	debug.FreeOSMemory()
}
