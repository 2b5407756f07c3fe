package deviceplugin

import (
	"slices"

	"nvshim/gpu/internal/device"
)

// maxCandidates bounds the search for the best set of whole GPUs.
const maxCandidates = 18

// prefer picks size of the available devices, the required ones among them. It may
// return fewer, and kubelet then chooses the rest.
func (o *offer) prefer(resource string, available, required []string, size int, pack bool) []string {
	state := map[string]bool{} // true for the required
	for _, id := range available {
		state[id] = false
	}
	for _, id := range required {
		state[id] = true
	}
	var chosen, free []unit
	inUse := map[*device.GPU]int{}
	whole := true
	for _, d := range o.resources[resource] {
		whole = whole && d.mig == nil && d.replicas == 0
		switch isRequired, listed := state[d.id]; {
		case isRequired:
			chosen = append(chosen, d)
		case listed && d.healthy:
			free = append(free, d)
		default:
			inUse[d.gpu]++
		}
	}

	switch missing := min(size-len(chosen), len(free)); {
	case missing <= 0:
	case whole:
		chosen = bestLinked(chosen, free[:min(len(free), max(maxCandidates, missing))], missing)
	default:
		chosen = spread(chosen, free, missing, inUse, pack)
	}
	ids := make([]string, len(chosen))
	for i, d := range chosen {
		ids[i] = d.id
	}
	return ids
}

// linkScore makes one NVLink count for more than any path over PCIe.
func linkScore(from, to *device.GPU) int {
	paths := []device.PCIePath{device.SameSystem, device.SameNUMANode, device.HostBridge, device.SeveralSwitches, device.OneSwitch, device.SameBoard}
	for _, link := range from.Links {
		if link.To == to.Index {
			return 100*link.NVLinks + 10*(1+slices.Index(paths, link.PCIe))
		}
	}
	return 0
}

// bestLinked adds the free GPUs that make the best-linked set. Of equal sets, it takes
// the one that cuts the least off those that stay free, so a single GPU comes from
// a pair that is broken already.
func bestLinked(chosen, free []unit, missing int) []unit {
	search := linkSearch{between: make([][]int, len(free)), toChosen: make([]int, len(free)), toFree: make([]int, len(free))}
	for i, d := range free {
		for _, other := range free {
			score := linkScore(d.gpu, other.gpu)
			search.between[i], search.toFree[i] = append(search.between[i], score), search.toFree[i]+score
		}
		for _, other := range chosen {
			search.toChosen[i] += linkScore(d.gpu, other.gpu)
		}
	}
	search.extend(make([]int, 0, missing), 0, 0, 0)
	for _, i := range search.best {
		chosen = append(chosen, free[i])
	}
	return chosen
}

// linkSearch tries every set. Its numbers are places among the free GPUs.
type linkSearch struct {
	between          [][]int
	toChosen, toFree []int

	best                []int
	bestInside, bestCut int
}

// extend fills set to its capacity with GPUs from next on.
func (s *linkSearch) extend(set []int, next, inside, cut int) {
	if len(set) == cap(set) {
		if s.best == nil || inside > s.bestInside || (inside == s.bestInside && cut < s.bestCut) {
			s.best, s.bestInside, s.bestCut = slices.Clone(set), inside, cut
		}
		return
	}
	for i := next; i <= len(s.between)-(cap(set)-len(set)); i++ {
		toSet := 0
		for _, member := range set {
			toSet += s.between[i][member]
		}
		s.extend(append(set, i), i+1, inside+toSet+s.toChosen[i], cut+s.toFree[i]-2*toSet)
	}
}

// spread adds replicas or MIG devices one by one, from the emptiest GPU or, with
// pack, the fullest. A second replica of one device comes last: it gives the
// container nothing more.
func spread(chosen, free []unit, missing int, inUse map[*device.GPU]int, pack bool) []unit {
	taken := map[string]int{}
	take := func(d unit) {
		taken[d.uuid()]++
		inUse[d.gpu]++
	}
	for _, d := range chosen {
		take(d)
	}
	for range missing {
		best, bestRank := 0, [2]int{}
		for i, d := range free {
			rank := [2]int{taken[d.uuid()], inUse[d.gpu]}
			if pack {
				rank[1] = -rank[1]
			}
			if i == 0 || slices.Compare(rank[:], bestRank[:]) < 0 {
				best, bestRank = i, rank
			}
		}
		take(free[best])
		chosen = append(chosen, free[best])
		free = slices.Delete(free, best, best+1)
	}
	return chosen
}
