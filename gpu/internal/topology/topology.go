// Package topology chooses GPUs that are well linked to each other. It does no I/O.
package topology

import (
	"slices"

	"nvshim/gpu/internal/device"
)

// maxCandidates is how many of the free GPUs are considered. The search tries every set of
// them, so its cost grows exponentially with this number.
const maxCandidates = 18

// BestLinked returns count of the free GPUs, or all if there are fewer. They are those that make
// the best-linked set together with the required GPUs. Among equally good sets, it takes the one
// with the weakest links to the GPUs that stay free. So a single GPU comes from a pair that is
// broken already.
func BestLinked(required, free []*device.GPU, count int) []*device.GPU {
	count = max(0, min(count, len(free)))
	free = free[:min(len(free), max(maxCandidates, count))]
	s := search{between: make([][]int, len(free)), toRequired: make([]int, len(free)), toFree: make([]int, len(free))}
	for i, gpu := range free {
		for _, other := range free {
			score := linkScore(gpu, other)
			s.between[i] = append(s.between[i], score)
			s.toFree[i] += score
		}
		for _, other := range required {
			s.toRequired[i] += linkScore(gpu, other)
		}
	}
	s.extend(make([]int, 0, count), 0, 0, 0)
	var best []*device.GPU
	for _, i := range s.best {
		best = append(best, free[i])
	}
	return best
}

// linkScore rates the link between two GPUs. One NVLink counts for more than any path over PCIe.
func linkScore(from, to *device.GPU) int {
	worstToBest := []device.PCIePath{
		device.SameSystem, device.SameNUMANode, device.HostBridge, device.SeveralSwitches, device.OneSwitch, device.SameBoard,
	}
	for _, link := range from.Links {
		if link.To == to.Index {
			return 100*link.NVLinks + 10*(1+slices.Index(worstToBest, link.PCIe))
		}
	}
	return 0
}

// search tries every set of the free GPUs, and refers to each GPU by its position among them.
type search struct {
	// between holds the score of each pair. toRequired and toFree hold, for each GPU, the sum of
	// its scores to all required GPUs and to all free GPUs.
	between            [][]int
	toRequired, toFree []int

	best                []int
	bestInside, bestCut int
}

// extend fills set to its capacity in every possible way, with the GPUs from next on. inside is
// the score of the links within the set, and cut that of the links from it to the other free GPUs.
func (s *search) extend(set []int, next, inside, cut int) {
	if len(set) == cap(set) {
		if s.best == nil || inside > s.bestInside || (inside == s.bestInside && cut < s.bestCut) {
			s.best, s.bestInside, s.bestCut = slices.Clone(set), inside, cut
		}
		return
	}
	missing := cap(set) - len(set)
	for i := next; i <= len(s.between)-missing; i++ {
		toSet := 0
		for _, member := range set {
			toSet += s.between[i][member]
		}
		s.extend(append(set, i), i+1, inside+toSet+s.toRequired[i], cut+s.toFree[i]-2*toSet)
	}
}
