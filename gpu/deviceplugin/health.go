package deviceplugin

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/containerd/log"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
)

const (
	relapseWindow = time.Hour
	maxRelapses   = 7
)

// health knows which GPUs and MIG devices are out, across restarts. Only the plugin's loop
// uses it.
type health struct {
	path string
	// quiet is how long after a first fault a probe can clear it.
	quiet  time.Duration
	faults map[string]fault // by the UUID of a GPU or MIG device
	// cleared holds each device's last fault, with the time that it ended.
	cleared map[string]fault
	// released holds, by UUID, when an operator asked for a device back, on the clock of
	// inventory.Now. An entry lasts until a later probe has been reviewed.
	released map[string]int64
	// requested holds the UUIDs whose request has been taken up and not yet removed.
	requested map[string]bool
	// seen are the GPUs of the last inventory that answered, and facts are that inventory's.
	seen  []device.GPU
	facts inventory.KernelFacts
	// unsaved is set while the file is behind.
	unsaved bool
}

type fault struct {
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
	// Relapses counts the faults in a row that came soon after a return. A probe runs
	// no work, so some faults escape it, and each relapse doubles the time out.
	Relapses int `json:"relapses,omitempty"`
	// GPU is the faulty GPU, or the faulty MIG device's. It keeps the GPU listed while that
	// does not answer.
	GPU device.GPU `json:"gpu"`
	// NeedsReset is set if time and a passed probe do not end the fault.
	NeedsReset bool `json:"needsReset,omitempty"`
	// Life says which reset of the GPU came last before the fault. A fault from an earlier
	// release has none until the GPU has answered a probe.
	Life life `json:"life,omitzero"`
	// DriverAsked is set once the driver has asked for a reset too. When it says that
	// no recovery is needed, the reset has happened.
	DriverAsked bool `json:"driverAsked,omitempty"`
}

// life identifies the time from one reset of a GPU to the next. A boot and a load of the
// module count as resets.
type life struct {
	BootID     string `json:"bootID"`
	ModuleLoad uint64 `json:"moduleLoad"`
	Binding    uint64 `json:"binding"`
}

func lifeOf(gpu device.GPU, facts inventory.KernelFacts) life {
	l := life{BootID: facts.BootID, ModuleLoad: facts.ModuleLoad}
	if i := slices.IndexFunc(facts.Bindings, func(b kernel.Binding) bool { return b.BusID == gpu.BusID }); i >= 0 {
		l.Binding = facts.Bindings[i].Inode
	}
	return l
}

// name is how the log speaks of the device with the given UUID.
func (f fault) name(uuid string) string {
	if uuid == f.GPU.UUID {
		return fmt.Sprintf("GPU %d (%s)", f.GPU.Index, uuid)
	}
	return fmt.Sprintf("%s of GPU %d", uuid, f.GPU.Index)
}

func (f fault) condition() string {
	if f.NeedsReset {
		return `until it is reset, or released with "nvshim health clear"`
	}
	return "until it passes a probe"
}

func loadHealth(path string, quiet time.Duration) (*health, error) {
	faults, err := readFaults(path)
	if err != nil {
		return nil, err
	}
	for uuid, f := range faults {
		log.L.Warnf("%s is still out %s: %s", uuid, f.condition(), f.Reason)
	}
	return &health{path: path, quiet: quiet, faults: faults, cleared: map[string]fault{}, released: map[string]int64{}}, nil
}

func (h *health) findSeen(uuid string) (device.GPU, bool) {
	if i := slices.IndexFunc(h.seen, func(gpu device.GPU) bool { return gpu.UUID == uuid }); i >= 0 {
		return h.seen[i], true
	}
	return device.GPU{}, false
}

// takeOut reports whether that changed anything.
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
	affected := slices.DeleteFunc(slices.Clone(gpu.MIG), func(mig device.MIGDevice) bool { return instance == nil || mig.GPUInstance != *instance })
	// A reset is of the whole GPU, which has to be idle and unwatched for it.
	if len(affected) == 0 || f.NeedsReset {
		return h.add(uuid, f)
	}
	for _, mig := range affected {
		changed = h.add(mig.UUID, f) || changed
	}
	return changed
}

// add keeps a device's first fault, unless only the later one needs a reset.
func (h *health) add(uuid string, f fault) bool {
	if earlier, out := h.faults[uuid]; out && (earlier.NeedsReset || !f.NeedsReset) {
		return false
	}
	log.L.Warnf("%s is unhealthy: %s; it is out %s", f.name(uuid), f.Reason, f.condition())
	f.Since, f.Life = time.Now(), lifeOf(f.GPU, h.facts)
	if last, found := h.cleared[uuid]; found && time.Since(last.Since) < relapseWindow {
		f.Relapses = min(last.Relapses+1, maxRelapses)
	}
	h.faults[uuid] = f
	// The operator knew only of the earlier fault.
	delete(h.released, uuid)
	h.unsaved = true
	return true
}

// takeAllOut is for a driver that no longer works at all.
func (h *health) takeAllOut(reason string) {
	for _, gpu := range h.seen {
		h.takeOut(gpu.UUID, reason)
	}
}

// review takes a probe's result into account.
func (h *health) review(inv *inventory.Inventory) {
	answering := slices.DeleteFunc(slices.Clone(inv.GPUs), func(gpu device.GPU) bool { return gpu.Fault != "" })
	for _, gpu := range h.seen {
		if slices.ContainsFunc(answering, func(now device.GPU) bool { return now.UUID == gpu.UUID }) {
			continue
		}
		reason := "it is gone"
		if i := slices.IndexFunc(inv.GPUs, func(now device.GPU) bool { return now.BusID == gpu.BusID }); i >= 0 {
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

func (h *health) reviewFault(uuid string, f fault, inv *inventory.Inventory) {
	gpu, answers := h.findSeen(f.GPU.UUID)
	begun := time.Now().Add(-time.Duration(inventory.Now() - inv.Begun))
	// A fault in the future means that the clock was set back.
	waited := begun.Sub(f.Since) >= h.quiet<<min(max(f.Relapses, 0), maxRelapses) || f.Since.After(time.Now())
	asked, released := h.released[uuid]
	released = released && inv.Begun >= asked
	if answers && f.Life == (life{}) {
		f.Life = lifeOf(gpu, h.facts)
		h.faults[uuid], h.unsaved = f, true
	}
	wasReset := f.Life != lifeOf(gpu, h.facts) || (f.NeedsReset && f.DriverAsked && gpu.NeedsNoRecovery)

	switch {
	case !answers:
		// A GPU that the probe could not identify may be this one.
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

// gpus returns all that are listed, in index order, and by UUID why devices are out.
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
	if h.unsaved = err != nil; err != nil {
		return fmt.Errorf("a restart would forget which GPUs are faulty: %w", err)
	}
	return nil
}
