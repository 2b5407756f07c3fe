package monitor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/containerd/log"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
)

const (
	// relapseWindow is how soon after a device's return a new fault counts as a relapse.
	relapseWindow = time.Hour
	// maxRelapses bounds the waiting period at 128 times its first length.
	maxRelapses = 7
)

// health knows which GPUs and MIG devices are out of service, and remembers that across
// restarts. Only the monitor's loop uses it.
type health struct {
	path string
	// waitingPeriod is how long a device stays out after a first fault, even if it passes probes.
	waitingPeriod time.Duration
	faults        map[string]fault // by the UUID of a GPU or MIG device
	// cleared holds each device's last fault, with the time that it ended.
	cleared map[string]fault
	// released holds, by UUID, when an operator asked for a device back, on the clock of
	// inventory.Now. An entry lasts until a later probe has been reviewed.
	released map[string]int64
	// requested holds the UUIDs whose request has been taken up and not yet removed.
	requested map[string]bool
	// seen are the GPUs that answered the last probe, and facts are the kernel's at that probe.
	seen  []device.GPU
	facts inventory.KernelFacts
	// unsaved is set while the file lacks a change to faults.
	unsaved bool
}

type fault struct {
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
	// Relapses counts the faults in a row that came soon after a return. A probe runs
	// no work, so some faults escape it, and each relapse doubles the waiting period.
	Relapses int `json:"relapses,omitempty"`
	// GPU is the faulty GPU, or the faulty MIG device's. It keeps the GPU listed while that
	// does not answer.
	GPU device.GPU `json:"gpu"`
	// NeedsReset is set if time and a passed probe do not end the fault.
	NeedsReset bool `json:"needsReset,omitempty"`
	// LastReset identifies the GPU's last reset before the fault. A fault that an earlier
	// release stored has none until the GPU has answered a probe.
	LastReset resetID `json:"life,omitzero"`
	// DriverAsked is set once the driver has asked for a reset too. When the driver later says
	// that no recovery is needed, the reset has happened.
	DriverAsked bool `json:"driverAsked,omitempty"`
}

// resetID changes with each reset of a GPU. A boot and a load of the module count as resets.
type resetID struct {
	BootID     string `json:"bootID"`
	ModuleLoad uint64 `json:"moduleLoad"`
	Binding    uint64 `json:"binding"`
}

func lastReset(gpu device.GPU, facts inventory.KernelFacts) resetID {
	id := resetID{BootID: facts.BootID, ModuleLoad: facts.ModuleLoad}
	for _, binding := range facts.Bindings {
		if binding.BusID == gpu.BusID {
			id.Binding = binding.Inode
		}
	}
	return id
}

// name describes the faulty device, which has the given UUID, for the log.
func (f fault) name(uuid string) string {
	if uuid == f.GPU.UUID {
		return fmt.Sprintf("GPU %d (%s)", f.GPU.Index, uuid)
	}
	return fmt.Sprintf("%s of GPU %d", uuid, f.GPU.Index)
}

// returnCondition says, for the log, how long the device stays out.
func (f fault) returnCondition() string {
	if f.NeedsReset {
		return `until it is reset, or released with "nvshim health clear"`
	}
	return "until it passes a probe"
}

func loadHealth(path string, waitingPeriod time.Duration) (*health, error) {
	faults, err := readFaults(path)
	if err != nil {
		return nil, err
	}
	for uuid, f := range faults {
		log.L.Warnf("%s is still out %s: %s", uuid, f.returnCondition(), f.Reason)
	}
	return &health{path: path, waitingPeriod: waitingPeriod, faults: faults, cleared: map[string]fault{}, released: map[string]int64{}}, nil
}

func (h *health) findSeen(uuid string) (device.GPU, bool) {
	for _, gpu := range h.seen {
		if gpu.UUID == uuid {
			return gpu, true
		}
	}
	return device.GPU{}, false
}

// takeOut takes a whole GPU out of service, and reports whether that changed anything.
func (h *health) takeOut(uuid, reason string) bool {
	gpu, known := h.findSeen(uuid)
	return known && h.add(uuid, fault{Reason: reason, GPU: gpu})
}

// takeXid takes out what an Xid on the GPU affects, and reports whether that changed
// anything. instance is the GPU instance that the driver has named, or nil.
func (h *health) takeXid(uuid string, xid uint64, instance *int) (changed bool) {
	gpu, known := h.findSeen(uuid)
	if !known {
		return false
	}
	f := fault{Reason: fmt.Sprint("Xid ", xid), GPU: gpu, NeedsReset: needsReset(xid)}
	// The compute instances of a GPU instance share its memory, and so its faults.
	affected := slices.DeleteFunc(slices.Clone(gpu.MIG), func(mig device.MIGDevice) bool {
		return instance == nil || mig.GPUInstance != *instance
	})
	// Only a whole GPU can be reset, and for that it must be idle and not watched.
	if len(affected) == 0 || f.NeedsReset {
		return h.add(uuid, f)
	}
	for _, mig := range affected {
		changed = h.add(mig.UUID, f) || changed
	}
	return changed
}

// add records a fault, and reports whether it did. A device that is already out keeps its first
// fault, unless only the new one needs a reset.
func (h *health) add(uuid string, f fault) bool {
	earlier, out := h.faults[uuid]
	if out && (earlier.NeedsReset || !f.NeedsReset) {
		return false
	}
	log.L.Warnf("%s is unhealthy: %s; it is out %s", f.name(uuid), f.Reason, f.returnCondition())
	f.Since, f.LastReset = time.Now(), lastReset(f.GPU, h.facts)
	last, found := h.cleared[uuid]
	if found && time.Since(last.Since) < relapseWindow {
		f.Relapses = min(last.Relapses+1, maxRelapses)
	}
	h.faults[uuid] = f
	// An operator who has released the device knew only of the earlier fault.
	delete(h.released, uuid)
	h.unsaved = true
	return true
}

// takeAllOut takes every GPU out of service, because the driver no longer works at all.
func (h *health) takeAllOut(reason string) {
	for _, gpu := range h.seen {
		h.takeOut(gpu.UUID, reason)
	}
}

// review adds the faults that a probe has found, and clears those that are over.
func (h *health) review(inv *inventory.Inventory) {
	answering := slices.DeleteFunc(slices.Clone(inv.GPUs), func(gpu device.GPU) bool { return gpu.Fault != "" })
	for _, gpu := range h.seen {
		if slices.ContainsFunc(answering, func(now device.GPU) bool { return now.UUID == gpu.UUID }) {
			continue
		}
		reason := "it is gone"
		i := slices.IndexFunc(inv.GPUs, func(now device.GPU) bool { return now.BusID == gpu.BusID })
		if i >= 0 {
			reason = cmp.Or(inv.GPUs[i].Fault, reason)
		}
		h.takeOut(gpu.UUID, reason)
	}
	h.seen, h.facts = answering, inv.Facts.Kernel
	for _, gpu := range answering {
		if gpu.Trouble != "" {
			h.takeOut(gpu.UUID, gpu.Trouble)
		}
	}
	for uuid, f := range h.faults {
		h.reviewFault(uuid, f, inv)
	}
	maps.DeleteFunc(h.released, func(_ string, asked int64) bool { return inv.Begun >= asked })
}

// reviewFault clears a fault if the probe shows that it is over.
func (h *health) reviewFault(uuid string, f fault, inv *inventory.Inventory) {
	gpu, answers := h.findSeen(f.GPU.UUID)
	begun := time.Now().Add(-time.Duration(inventory.Now() - inv.Begun))
	waitingPeriod := h.waitingPeriod << min(max(f.Relapses, 0), maxRelapses)
	// A fault in the future means that the clock was set back.
	waited := begun.Sub(f.Since) >= waitingPeriod || f.Since.After(time.Now())
	asked, released := h.released[uuid]
	released = released && inv.Begun >= asked
	if answers && f.LastReset == (resetID{}) {
		f.LastReset = lastReset(gpu, h.facts)
		h.faults[uuid], h.unsaved = f, true
	}
	wasReset := f.LastReset != lastReset(gpu, h.facts) || (f.NeedsReset && f.DriverAsked && gpu.NeedsNoRecovery)

	switch {
	case !answers:
		// Keep the fault while any GPU is unidentified, because that GPU may be the faulty one.
		if len(h.seen) == len(inv.GPUs) && (waited || released) {
			h.clear(uuid, "has left the node")
		}
	case uuid != gpu.UUID && !slices.ContainsFunc(gpu.MIG, func(mig device.MIGDevice) bool { return mig.UUID == uuid }):
		h.clear(uuid, "has been destroyed")
	case gpu.Trouble != "":
		if gpu.AsksForReset && !f.DriverAsked {
			f.DriverAsked = true
			h.faults[uuid], h.unsaved = f, true
		}
	case released:
		h.clear(uuid, "was released by an operator, has passed a probe and is healthy again")
		delete(h.cleared, uuid)
	case wasReset:
		h.clear(uuid, "was reset, has passed a probe and is healthy again")
	case waited && !f.NeedsReset:
		h.clear(uuid, "has passed a probe and is healthy again")
	}
}

func (h *health) clear(uuid, why string) {
	f := h.faults[uuid]
	log.L.Infof("%s %s", f.name(uuid), why)
	delete(h.faults, uuid)
	h.cleared[uuid] = fault{Since: time.Now(), Relapses: f.Relapses}
	h.unsaved = true
}

// gpus returns the values of State.GPUs and State.Faults.
func (h *health) gpus() ([]device.GPU, map[string]string) {
	gpus, reasons := slices.Clone(h.seen), map[string]string{}
	for _, uuid := range slices.Sorted(maps.Keys(h.faults)) {
		f := h.faults[uuid]
		reasons[uuid] = f.Reason
		if uuid == f.GPU.UUID && !slices.ContainsFunc(gpus, func(gpu device.GPU) bool { return gpu.UUID == uuid }) {
			gpus = append(gpus, f.GPU)
		}
	}
	// A GPU that NVML has dropped shares its last index with the one after it.
	slices.SortStableFunc(gpus, func(a, b device.GPU) int { return cmp.Or(a.Index-b.Index, cmp.Compare(a.BusID, b.BusID)) })
	return gpus, reasons
}

func (h *health) save() error {
	if !h.unsaved {
		return nil
	}
	err := writeFaults(h.path, h.faults)
	if err != nil {
		return fmt.Errorf("a restart would forget which GPUs are faulty: %w", err)
	}
	h.unsaved = false
	return nil
}
