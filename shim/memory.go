package shim

import (
	goruntime "runtime"
	"runtime/debug"
	"time"
)

// idleDelay is how long after its last call the daemon returns memory to the host.
const idleDelay = 2 * time.Second

// trimWhenIdle returns unused memory to the host whenever busy has not been called for idleDelay.
// By itself, an idle Go program collects no garbage for minutes. A daemon that answers Stats every
// 10 seconds, as it does under kubelet, has an RssAnon of 4.2 MiB with this and 7.4 MiB without.
func trimWhenIdle() (busy func()) {
	idle := time.AfterFunc(idleDelay, trim)
	return func() { idle.Reset(idleDelay) }
}

func trim() {
	// Leave the first collection to Go. Until then the heap is small, and the collector's own
	// tables would cost more than it frees. runtime.ReadMemStats would allocate 0.6 MiB of them.
	var stats debug.GCStats
	debug.ReadGCStats(&stats)
	if stats.NumGC == 0 {
		return
	}
	// Collect twice, because the contents of a sync.Pool survive one collection.
	goruntime.GC()
	debug.FreeOSMemory()
}
