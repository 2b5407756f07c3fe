package dra

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/monitor"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// passing marks an error that the next change of the node may end.
type passing struct{ error }

// Prepare returns the CDI name of the device of each of the claim's results. It can be repeated.
//
// While the first probe runs, or another claim's container still holds a device,
// it waits for as long as ctx allows. After a failure, kubelet would take a minute to try again.
func (n *Node) Prepare(ctx context.Context, c claim.Claim) ([]string, error) {
	if err := checkUID(c.UID); err != nil {
		return nil, err
	}
	for {
		n.mu.Lock()
		names, err := n.prepare(ctx, c)
		changed := n.changed
		n.mu.Unlock()
		if _, mayPass := errors.AsType[passing](err); !mayPass {
			return names, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, err
		}
	}
}

func (n *Node) prepare(ctx context.Context, c claim.Claim) ([]string, error) {
	if err := n.checkInventory(ctx); err != nil {
		return nil, err
	}
	others, err := n.config.Records.Records()
	if err := cmp.Or(err, n.plugins.refresh()); err != nil {
		return nil, err
	}
	var earlier claim.Record
	if i := slices.IndexFunc(others, func(r claim.Record) bool { return r.UID == c.UID }); i >= 0 {
		earlier = others[i]
		others = slices.Delete(others, i, i+1)
	}

	record := claim.Record{Format: claim.Format, Ref: c.Ref, BootID: n.bootID}
	for _, result := range c.Results {
		h, err := n.hold(result, earlier, others)
		if err != nil {
			return nil, err
		}
		record.Holdings = append(record.Holdings, h)
	}
	for _, h := range earlier.Occupied(n.bootID) {
		if !slices.ContainsFunc(record.Holdings, func(now claim.Holding) bool { return now.Result == h.Result }) {
			record.Superseded = append(record.Superseded, h)
		}
	}
	file, err := n.render(record)
	if err != nil {
		return nil, err
	}
	if !reflect.DeepEqual(record, earlier) {
		if err := n.config.Records.Save(record); err != nil {
			return nil, err
		}
	}
	return file.names, n.write(record, file)
}

// checkInventory fails unless the inventory describes the host as it is now. The monitor notices a
// reload of the kernel module only at its next look, and the GPUs' minors may have changed with it.
func (n *Node) checkInventory(ctx context.Context) error {
	if errors.Is(n.offer.Err, monitor.ErrNotProbed) {
		return passing{n.offer.Err}
	}
	if n.offer.Err != nil {
		return n.offer.Err
	}
	inv := n.state.Inventory
	// A driver on a network filesystem can make this check hang, and Unprepare waits for it.
	store := inventory.Store{Kernel: n.config.Root, Locations: inv.Facts.Locations, Timeout: 5 * time.Second}
	if holds, _ := store.Holds(context.WithoutCancel(ctx), inv); !holds {
		return passing{errors.New("the GPUs or their driver have changed, and the next probe has not ended")}
	}
	return nil
}

// hold checks that the claim may have a result's device. earlier is the claim's own record, if it has one.
func (n *Node) hold(result claim.Result, earlier claim.Record, others []claim.Record) (claim.Holding, error) {
	toleratesFault := result.ToleratesFault || result.Admin
	result.ToleratesFault = false
	var before claim.Holding
	if i := slices.IndexFunc(earlier.Holdings, func(h claim.Holding) bool { return h.Result == result }); i >= 0 {
		before = earlier.Holdings[i]
	}
	e, err := n.find(result.Device, before.GPU)
	if err != nil {
		return claim.Holding{}, err
	}
	// kubelet prepares the claims of running pods again after its restart. Those keep what they have.
	if before.GPU != "" && earlier.BootID == n.bootID && !earlier.Released {
		before.UUID = e.source.UUID()
		return before, nil
	}

	h := claim.Holding{Result: result, UUID: e.source.UUID(), GPU: e.source.GPU.UUID}
	isPart := h.ShareID != "" && !h.Admin && h.ShareBytes < wholeShare(e.MemoryBytes)
	// Only the operator's choice lets a part go without its limit. In any other case the hook either
	// sets the limit or fails the container with the reason.
	h.Limited = isPart && (before.Limited || e.Shares != claim.SchedulingOnly)
	use, _ := n.plugins.of(e.source)
	switch {
	case isPart && h.ShareBytes == 0:
		return h, problem.Causef("the claim's share of %s has no memory", e.Name).Remedyf("delete the pod and its claim, and set capacity.requests.memory to 1Mi or more")
	case e.isExcluded:
		return h, problem.Causef("%s has been excluded on this node", e.Name).Remedyf(newClaim)
	case e.Fault != "" && !toleratesFault:
		return h, problem.Causef("%s is unhealthy (%s)", e.Name, e.Fault).Remedyf("wait until it returns, or " + newClaim)
	case h.Admin:
		return h, nil
	case use != "":
		return h, problem.Causef("%s is not free, because %s", e.Name, use).Remedyf(newClaim)
	}
	return h, n.checkRoom(h, e, others)
}

const newClaim = "delete the pod, so that its claim is allocated anew"

// wholeShare is the share that a claim gets if it names no amount. Shares come in whole MiB.
func wholeShare(memoryBytes uint64) uint64 {
	return memoryBytes &^ (1<<20 - 1)
}

// find returns the device with the given name. If gpu is not empty, it must be on that GPU.
func (n *Node) find(name, gpu string) (entry, error) {
	for _, e := range n.entries {
		if e.Name == name && !e.IsLost && (gpu == "" || gpu == e.source.GPU.UUID) {
			return e, nil
		}
	}
	return entry{}, problem.Causef("%.80q is no longer a usable device of this node", name).Remedyf(newClaim + `, and check "nvshim list" and the kernel log`)
}

// checkRoom fails if other claims still hold what h needs. The scheduler frees a claim's devices as
// soon as its pod is gone from the API server. After a forced deletion, that is before its containers have ended.
func (n *Node) checkRoom(h claim.Holding, e entry, others []claim.Record) error {
	needed := h.ShareBytes
	for _, record := range others {
		for _, other := range record.Occupied(n.bootID) {
			isSame := other.Device == h.Device
			// A whole GPU overlaps its MIG devices, which matters if MIG mode has changed.
			if !isSame && (other.GPU != h.GPU || (other.UUID != other.GPU && h.UUID != h.GPU)) {
				continue
			}
			needed += other.ShareBytes
			if !isSame || h.ShareID == "" || other.ShareID == "" || needed > e.MemoryBytes {
				return passing{problem.Causef("%s is still held by the claim %s", e.Name, record.Ref).
					Remedyf("wait until that claim's containers have ended, or remove %s on the node if they have", n.config.Records.Path(record.UID))}
			}
		}
	}
	return nil
}
