package dra

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/topology"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// entry is a device that a claim can name.
type entry struct {
	source device.Device
	claim.Device
	isExcluded bool
}

// makeOffer also replaces n.entries. If hostErr is set, every device has that fault.
func (n *Node) makeOffer(o Observation, hostErr error) Offer {
	records, recordsErr := n.config.Records.Records()
	numbers, err := storeNumbers(n.config.Records, o.GPUs, records)
	if err != nil {
		n.entries = nil
		return Offer{Err: err}
	}
	offer := Offer{Err: cmp.Or(o.Err, hostErr, recordsErr, n.plugins.refresh())}
	warn := func(format string, args ...any) {
		offer.Warnings = append(offer.Warnings, fmt.Sprintf(format, args...))
	}
	for _, gpu := range o.Unidentified() {
		warn("the GPU at %s is not offered: %s", gpu.BusID, gpu.Fault)
	}
	n.entries = []entry{}
	groups := topology.NVLinkGroups(o.Inventory.GPUs)
	// The scheduler tries the devices in the order of the offer, which should not move with the indices.
	gpus := slices.SortedFunc(slices.Values(o.GPUs), func(a, b device.GPU) int { return numbers[a.UUID] - numbers[b.UUID] })
	for _, d := range device.All(gpus) {
		if whyNot := whyNotOffered(d); whyNot != "" {
			warn("%s is not offered, because %s", d.UUID(), whyNot)
			continue
		}
		if d.MIG == nil && d.GPU.MIGEnabled {
			continue
		}
		e := entry{source: d, Device: describe(d, numbers[d.GPU.UUID], o.Inventory), isExcluded: o.Excluded[d.UUID()] || o.Excluded[d.GPU.UUID]}
		if first, linked := groups[d.UUID()]; linked {
			e.Texts[nvlinkAttribute] = gpuName(numbers[first])
		}
		n.addFault(&e, offer.Err)
		whyNotEnforced := n.addShares(&e)
		n.entries = append(n.entries, e)

		use, isHeld := n.plugins.of(d)
		switch {
		case e.isExcluded:
		case use != "":
			warn("%s is not offered, because %s", e.Name, use)
			offer.AwaitsPluginPods = offer.AwaitsPluginPods || isHeld
		default:
			offer.Devices = append(offer.Devices, e.Device)
			if whyNotEnforced != "" {
				warn("%s %s", e.Name, whyNotEnforced)
			}
		}
	}
	return offer
}

func whyNotOffered(d device.Device) string {
	switch {
	case d.MIG == nil && d.GPU.MIGEnabled && len(d.GPU.MIG) == 0:
		return "it is in MIG mode and has no MIG device"
	case d.MIG == nil:
		return ""
	case d.MIG.Profile == "" || d.MIG.Placement == nil:
		return "the driver does not tell its profile and placement"
	case strings.Contains(d.MIG.Profile, "c."):
		// A compute instance that shares its memory with others isolates nothing.
		return "its profile " + d.MIG.Profile + " does not fill a GPU instance"
	default:
		return ""
	}
}

func (n *Node) addFault(e *entry, nodeErr error) {
	e.Fault = n.state.WhyUnhealthy(e.source)
	if xid, isXid := strings.CutPrefix(e.Fault, "Xid "); isXid {
		e.Xid = xid
	}
	e.IsLost = !slices.ContainsFunc(n.state.Inventory.GPUs, func(gpu device.GPU) bool { return gpu.UUID == e.source.GPU.UUID })
	if e.Fault == "" && nodeErr != nil {
		e.Fault = nodeErr.Error()
	}
}

// addShares decides how the device is shared. It returns the rest of a warning if sharing is on and the
// device cannot enforce it.
func (n *Node) addShares(e *entry) (warning string) {
	e.Shares = claim.NoShares
	if !n.config.Sharing || e.MemoryBytes == 0 {
		return ""
	}
	host, persistent := pipeline.Pipeline{Root: n.config.Root}, *e.source.GPU
	persistent.Persistent = new(true)
	switch err := host.CheckLimits(*e.source.GPU, n.state.Inventory); {
	case err == nil:
		e.Shares = claim.Enforced
		return ""
	// Persistence mode can be off for a moment, as after a boot. A claim that has chosen this device for
	// its enforced shares may be on its way then, and must not get less.
	case n.config.SchedulingOnly && host.CheckLimits(persistent, n.state.Inventory) != nil:
		e.Shares = claim.SchedulingOnly
		return "offers shares that only steer the scheduler: " + problem.Of(err).Cause
	default:
		return "is offered whole, because it cannot enforce shares: " + err.Error()
	}
}
