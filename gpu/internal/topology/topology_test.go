package topology

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
)

// pairedGPUs returns the GPUs with the given indices, on a host where each pair of neighbours has
// NVLinks and each four share a PCIe switch.
func pairedGPUs(indices ...int) []*device.GPU {
	var gpus []*device.GPU
	for _, i := range indices {
		gpu := &device.GPU{Index: i}
		for j := range 32 {
			link := device.Link{To: j, PCIe: device.SameSystem}
			if j/4 == i/4 {
				link.PCIe = device.OneSwitch
			}
			if j == i^1 {
				link.NVLinks = 2
			}
			if j != i {
				gpu.Links = append(gpu.Links, link)
			}
		}
		gpus = append(gpus, gpu)
	}
	return gpus
}

func upTo(count int) []int {
	indices := make([]int, count)
	for i := range indices {
		indices[i] = i
	}
	return indices
}

func TestBestLinked(t *testing.T) {
	for _, c := range []struct {
		claim          string
		required, free []int
		count          int
		expected       []int
	}{
		{claim: "a single GPU comes from a broken pair", free: []int{0, 1, 2, 4, 5}, count: 1, expected: []int{2}},
		{claim: "NVLinks count for more than a switch", free: []int{0, 2, 4, 5}, count: 2, expected: []int{4, 5}},
		{claim: "without NVLinks the nearest over PCIe win", free: []int{0, 4, 6}, count: 2, expected: []int{4, 6}},
		{claim: "a required GPU gets its partner", required: []int{4}, free: []int{2, 5, 6}, count: 1, expected: []int{5}},
		{claim: "two pairs come from one switch", free: []int{0, 1, 4, 5, 6, 7}, count: 4, expected: []int{4, 5, 6, 7}},
		{claim: "too few free GPUs are all taken", free: []int{3}, count: 2, expected: []int{3}},
		{claim: "nothing is added to a set that is too large", required: []int{0, 1}, free: []int{2}, count: -1},
		{claim: "a count above the bound of the search is met", free: upTo(32), count: 20, expected: upTo(20)},
	} {
		t.Run(c.claim, func(t *testing.T) {
			var indices []int
			for _, gpu := range BestLinked(pairedGPUs(c.required...), pairedGPUs(c.free...), c.count) {
				indices = append(indices, gpu.Index)
			}
			require.Equal(t, c.expected, indices)
		})
	}
}

func TestGPUsWithoutLinksAreTakenInOrder(t *testing.T) {
	free := []*device.GPU{{Index: 0}, {Index: 1}, {Index: 2}}
	require.Equal(t, free[:2], BestLinked(nil, free, 2))
}
