package monitor

import (
	"maps"
	"sync"

	"nvshim/gpu/internal/inventory"
)

// samples holds the latest figures of each GPU, by UUID.
type samples struct {
	// mu guards both maps. A stored value is replaced, and never changed.
	mu      sync.Mutex
	loads   map[string]inventory.Load
	details map[string]inventory.Details
}

// Loads returns the latest sample of each watched GPU, by UUID.
func (m *Monitor) Loads() map[string]inventory.Load {
	m.samples.mu.Lock()
	defer m.samples.mu.Unlock()
	return maps.Clone(m.samples.loads)
}

// Details returns the latest details of each GPU, by UUID. For a GPU that is out of service, only
// the memory errors are kept up to date.
func (m *Monitor) Details() map[string]inventory.Details {
	m.samples.mu.Lock()
	defer m.samples.mu.Unlock()
	return maps.Clone(m.samples.details)
}

func (s *samples) add(o inventory.Observation) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if o.Load != nil {
		s.loads[o.UUID] = *o.Load
	}
	if o.Details == nil {
		return
	}
	details := *o.Details
	// A GPU in trouble may have stopped answering, and its last memory errors may tell why.
	if o.Trouble != "" && details.Errors == (inventory.MemoryErrors{}) {
		details.Errors = s.details[o.UUID].Errors
	}
	s.details[o.UUID] = details
}

// expire drops the figures that describe a moment. Memory errors stay true, so it keeps those.
func (s *samples) expire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.loads)
	for uuid, details := range s.details {
		s.details[uuid] = inventory.Details{Errors: details.Errors}
	}
}
