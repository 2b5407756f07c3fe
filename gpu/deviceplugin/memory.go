package deviceplugin

import (
	"fmt"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/pipeline"
	"nvshim/internal/problem"
)

// giveMemory gives each of the picked devices its replicas' memory. It returns those that can be
// shared in that way, and those that are offered whole instead. The others are not offered.
func (o *offer) giveMemory(sharing Sharing, picked []unit) (shared, whole []unit) {
	for _, u := range picked {
		u.memory = sharing.Memory
		if err := checkRoom(u.Device, sharing); err != nil {
			o.refuse(fmt.Errorf("not offering %s as %s, because %w", u.UUID(), sharing.Rename, err))
			continue
		}
		err := o.checkLimits(u.Device)
		switch {
		case err == nil:
			u.isLimited = true
			shared = append(shared, u)
		case sharing.Fallback == FallbackSchedulingOnly:
			o.warn("the replicas of %s have no memory limit, because %s", u.UUID(), err)
			shared = append(shared, u)
		case sharing.Fallback == FallbackWhole:
			o.warn("offering %s whole as %s, because %s", u.UUID(), sharing.Name, err)
			u.memory = 0
			whole = append(whole, u)
		default:
			o.refuse(fmt.Errorf("not offering %s with a memory limit, because %w, or set the entry's fallback to %s or %s",
				sharing.Rename, err, FallbackWhole, FallbackSchedulingOnly))
		}
	}
	return shared, whole
}

// checkRoom fails if the replicas together would have more memory than the device is known to have.
func checkRoom(d device.Device, sharing Sharing) error {
	total := d.GPU.MemoryBytes
	if d.MIG != nil {
		total = d.MIG.MemoryBytes
	}
	most := total / uint64(sharing.Replicas)
	if total == 0 || sharing.Memory <= most {
		return nil
	}
	return problem.Causef("its %d MiB are less than %d replicas of %d MiB", total>>20, sharing.Replicas, sharing.Memory>>20).
		Remedyf("under sharing.timeSlicing, set memory to %dMi or less, or have fewer replicas", most>>20)
}

func (o *offer) checkLimits(d device.Device) error {
	// Until a probe has succeeded, every device is unhealthy anyway.
	if o.Inventory == nil {
		return nil
	}
	return pipeline.Pipeline{Root: o.allocator.kernel}.CheckLimits(*d.GPU, o.Inventory)
}

// limitsOf adds up the memory of the units that have a limit, by UUID.
func limitsOf(units []unit) map[string]uint64 {
	limits := map[string]uint64{}
	for _, u := range units {
		if u.isLimited {
			limits[u.UUID()] += u.memory
		}
	}
	return limits
}

// describeMemory labels a resource whose replicas have memory. A pod may get any of the replicas,
// so the labels promise only what holds for all.
func (l labels) describeMemory(prefix string, units []unit) {
	var least uint64
	for _, u := range units {
		if u.memory > 0 && (least == 0 || u.memory < least) {
			least = u.memory
		}
	}
	if least == 0 {
		return
	}
	l.setNumber(prefix+"replica-memory", int(least>>20))
	l.set(prefix+"memory-limit", "enforced")
	if slices.ContainsFunc(units, func(u unit) bool { return u.replicas > 0 && !u.isLimited }) {
		l.set(prefix+"memory-limit", FallbackSchedulingOnly)
	}
}
