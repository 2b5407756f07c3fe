package monitor

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/inventory"
)

func TestWhatOutlastsASample(t *testing.T) {
	damage := inventory.MemoryErrors{ECC: &inventory.ErrorCounts{Uncorrectable: 1}}
	first := inventory.Details{Celsius: new(uint32(70)), Errors: damage}
	report := func(o inventory.Observation) func(*samples) {
		o.UUID = "GPU-a"
		return func(s *samples) { s.add(o) }
	}
	for _, c := range []struct {
		claim    string
		event    func(*samples)
		expected inventory.Details
	}{
		{"the details outlast a sample that has none", report(inventory.Observation{Load: &inventory.Load{}}), first},
		{"nothing outlasts newer details", report(inventory.Observation{Details: &inventory.Details{}}), inventory.Details{}},
		{"memory errors outlast a GPU that stops answering", report(inventory.Observation{Trouble: "lost", Details: &inventory.Details{}}), inventory.Details{Errors: damage}},
		{"memory errors outlast their watcher", (*samples).expire, inventory.Details{Errors: damage}},
	} {
		t.Run(c.claim, func(t *testing.T) {
			m := open(t, XidPolicy{})
			m.takeObservation(inventory.Observation{UUID: "GPU-a", Details: &first})
			c.event(&m.samples)
			require.Equal(t, c.expected, m.Details()["GPU-a"])
		})
	}
}
