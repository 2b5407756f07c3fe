package grant

import (
	"maps"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request"
)

func TestVariablesLowerAnAllocatedLimitAndNeverRaiseIt(t *testing.T) {
	type limits = request.MemoryLimits
	inv := &inventory.Inventory{LimitsMemory: true, GPUs: []device.GPU{{UUID: "a", MemoryBytes: 100}, {Index: 1, UUID: "b", MemoryBytes: 200}}}
	for _, c := range []struct {
		name      string
		variables *limits
		expected  map[limits][]string
	}{
		{"without variables, only the allocation counts", nil, map[limits][]string{{Hard: 40}: {"a"}}},
		{"a lower limit counts", &limits{Soft: 5, Hard: 30}, map[limits][]string{{Soft: 5, Hard: 30}: {"a", "b"}}},
		{"a higher one counts only on another GPU", &limits{Soft: 50, Hard: 150}, map[limits][]string{{Soft: 40, Hard: 40}: {"a"}, {Soft: 50, Hard: 150}: {"b"}}},
	} {
		t.Run(c.name, func(t *testing.T) {
			granted, err := Decide(request.Request{All: true, Memory: c.variables, AllocatedMemory: map[string]uint64{"a": 40}}, inv, Policy{})
			require.NoError(t, err)
			require.Equal(t, c.expected, maps.Collect(granted.GPUsByLimits()))
		})
	}
}
