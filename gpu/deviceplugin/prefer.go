package deviceplugin

import (
	"cmp"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/topology"
)

// prefer picks size of the available units, including all required ones. It may return
// fewer, and kubelet then chooses the rest.
func (o *offer) prefer(resource string, available, required []string, size int, pack bool) []string {
	isRequired := make(map[string]bool, len(available))
	for _, id := range available {
		isRequired[id] = false
	}
	for _, id := range required {
		isRequired[id] = true
	}

	var chosen []string
	var pools []*pool
	var requiredGPUs []*device.GPU
	inUse := map[*device.GPU]int{}
	wholeGPUs, addsUp := true, false
	for _, u := range o.resources[resource] {
		wholeGPUs = wholeGPUs && u.MIG == nil && u.replicas == 0
		addsUp = addsUp || u.memory > 0
		// The replicas of a device are next to each other.
		if len(pools) == 0 || pools[len(pools)-1].Device != u.Device {
			pools = append(pools, &pool{Device: u.Device})
		}
		p := pools[len(pools)-1]
		mustTake, listed := isRequired[u.id]
		switch {
		case mustTake:
			chosen, requiredGPUs = append(chosen, u.id), append(requiredGPUs, u.GPU)
			p.taken++
			inUse[u.GPU]++
		case listed && u.healthy && o.withheld[u.UUID()] == "":
			p.free = append(p.free, u.id)
		default:
			inUse[u.GPU]++
		}
	}
	pools = slices.DeleteFunc(pools, (*pool).isEmpty)
	missing := size - len(chosen)
	if addsUp {
		return append(chosen, gather(pools, missing, inUse, pack)...)
	}
	if !wholeGPUs {
		return append(chosen, spread(pools, missing, inUse, pack)...)
	}

	var freeGPUs []*device.GPU
	for _, p := range pools {
		freeGPUs = append(freeGPUs, p.GPU)
	}
	for _, gpu := range topology.BestLinked(requiredGPUs, freeGPUs, missing) {
		chosen = append(chosen, gpu.UUID)
	}
	return chosen
}

// pool holds the units of one device while a container's units are chosen.
type pool struct {
	device.Device
	free []string
	// taken counts the units that have been chosen.
	taken int
}

func (p *pool) isEmpty() bool {
	return len(p.free) == 0
}

// spread takes replicas or MIG devices one by one. It prefers the device of which the container
// has the fewest, because a second replica of a device gives it nothing more. Among those it
// prefers the GPU with the fewest units in use or, with pack, the one with the most.
func spread(pools []*pool, count int, inUse map[*device.GPU]int, pack bool) []string {
	compare := func(a, b *pool) int { return cmp.Or(a.taken-b.taken, compareUse(a, b, inUse, pack)) }
	var ids []string
	for len(ids) < count && len(pools) > 0 {
		best := slices.MinFunc(pools, compare)
		ids, best.free = append(ids, best.free[0]), best.free[1:]
		best.taken++
		inUse[best.GPU]++
		if best.isEmpty() {
			pools = slices.DeleteFunc(pools, (*pool).isEmpty)
		}
	}
	return ids
}

// gather takes replicas that have memory from as few devices as it can, because a container that
// asks for several wants their sum.
func gather(pools []*pool, count int, inUse map[*device.GPU]int, pack bool) []string {
	var ids []string
	offers := func(p *pool) int { return min(len(p.free), count-len(ids)) }
	compare := func(a, b *pool) int {
		return cmp.Or(b.taken-a.taken, offers(b)-offers(a), compareUse(a, b, inUse, pack))
	}
	for len(ids) < count && len(pools) > 0 {
		best := slices.MinFunc(pools, compare)
		ids = append(ids, best.free[:offers(best)]...)
		pools = slices.DeleteFunc(pools, func(p *pool) bool { return p == best })
	}
	return ids
}

// compareUse puts the GPU with fewer units in use first or, with pack, the one with more.
func compareUse(a, b *pool, inUse map[*device.GPU]int, pack bool) int {
	if pack {
		return inUse[b.GPU] - inUse[a.GPU]
	}
	return inUse[a.GPU] - inUse[b.GPU]
}
