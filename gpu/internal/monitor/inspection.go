package monitor

import (
	"context"
	"errors"
	"time"

	"github.com/containerd/log"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/inventory"
)

// headStart is the longest that an inspection delays the first watcher.
const headStart = 5 * time.Second

var errInspected = errors.New("each GPU has been sampled")

// inspection is a watcher that ends after one sample of each GPU that is out of service. Such a GPU
// must stay closed so that it can be reset, but its memory errors are what an operator looks at
// first. It may also have been out since before this program started.
type inspection struct {
	begun time.Time
	// ended yields the reason once the child has exited.
	ended chan error
}

// goesFirst reports whether the first watcher has to wait. The GPUs that are out of service are
// then closed again by the time that the others are seen to be watched.
func (i *inspection) goesFirst() bool {
	return i != nil && time.Since(i.begun) < headStart
}

// keepInspecting starts an inspection after each probe. Only one runs at a time, so a GPU that
// hangs its reader does not collect more of them.
func (m *Monitor) keepInspecting(ctx context.Context) {
	if m.inspection != nil && len(m.inspection.ended) > 0 {
		if err := <-m.inspection.ended; !errors.Is(err, errInspected) {
			log.L.WithError(err).Warn("cannot read the memory errors of the GPUs that are out of service")
		}
		m.inspection = nil
	}
	if m.inspection != nil || !m.inspectionDue {
		return
	}
	m.inspectionDue = false
	_, gpus := m.watcherArguments()
	if len(gpus) == 0 {
		return
	}
	sampled := map[string]bool{}
	take := func(o inventory.Observation) error {
		if o.Details != nil {
			m.samples.add(inventory.Observation{UUID: o.UUID, Trouble: o.Trouble, Details: &inventory.Details{Errors: o.Details.Errors}})
		}
		if o.Load != nil || o.Trouble != "" {
			sampled[o.UUID] = true
		}
		if len(sampled) == len(gpus) {
			return errInspected
		}
		return nil
	}
	nvml := m.lastGood.inventory.Driver.Library(driver.NVML)
	i := &inspection{begun: time.Now(), ended: make(chan error, 1)}
	go func() { i.ended <- m.runWatcher(ctx, nvml, gpus, take) }()
	m.inspection = i
}
