// Package memlimit puts a starting container's GPU memory limits on its cgroups.
//
// A container's variables and its allocation limit its own cgroup. A share limits all containers
// that have it together, so it goes on their pod's cgroup. To work out that limit, each container's
// cgroup carries a record of what the container has. A record disappears with its cgroup, so nothing
// needs cleaning up.
package memlimit

import (
	"fmt"
	"slices"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
)

// Terms are what bounds one container on one GPU.
type Terms struct {
	// MemoryLimits come from the container's variables and its allocation.
	request.MemoryLimits
	Shares []hookargs.Share `json:"shares,omitempty"`
}

// with adds the terms that another hook of the same container has applied. No hook can raise the
// limit that another has set, so their order does not matter.
func (t Terms) with(other Terms) Terms {
	return Terms{
		MemoryLimits: request.MemoryLimits{Soft: max(t.Soft, other.Soft), Hard: min(t.Hard, other.Hard)},
		Shares:       distinctShares(t, other),
	}
}

func (t Terms) has(share hookargs.Share) bool {
	return slices.ContainsFunc(t.Shares, func(own hookargs.Share) bool { return own.ID == share.ID })
}

// isBelowShares reports whether the container's own limit is lower than its shares.
func (t Terms) isBelowShares() bool {
	return t.Hard < Sum(t.Shares)
}

func distinctShares(containers ...Terms) []hookargs.Share {
	var all Terms
	for _, container := range containers {
		for _, share := range container.Shares {
			if !all.has(share) {
				all.Shares = append(all.Shares, share)
			}
		}
	}
	return all.Shares
}

// Sum returns the bytes of the shares, and counts a share once however often it is listed.
func Sum(shares []hookargs.Share) (bytes uint64) {
	for _, share := range distinctShares(Terms{Shares: shares}) {
		bytes += share.Bytes
	}
	return bytes
}

// plan holds the limits to set for one container on one GPU. A cgroup whose field is nil gets none.
type plan struct {
	container, pod *request.MemoryLimits
}

// ownLimits returns the limits of the container by itself.
func (t Terms) ownLimits() *request.MemoryLimits {
	hard := t.Hard
	if len(t.Shares) > 0 {
		hard = min(hard, Sum(t.Shares))
	}
	return &request.MemoryLimits{Soft: min(t.Soft, hard), Hard: hard}
}

// planInPod is for a container that has shares. others are the pod's other running containers that
// have shares of the same GPU.
func planInPod(controller kernel.Controller, own Terms, others []Terms) (plan, error) {
	all := append([]Terms{own}, others...)
	total := Sum(distinctShares(all...))
	if controller == kernel.DMem {
		// The container's cgroup gets a limit too, because CUDA reports that one as the GPU's size.
		return plan{container: own.ownLimits(), pod: &request.MemoryLimits{Hard: total}}, nil
	}

	// Under misc, a container that has a limit of its own is not charged to its pod. So it gets one
	// only if it asks for less than its shares, and that amount is taken off the pod's limit.
	var reserved uint64
	needsRest := false
	for _, container := range all {
		if container.isBelowShares() {
			reserved += container.Hard
		} else {
			needsRest = true
		}
	}
	if reserved > total || (reserved == total && needsRest) {
		return plan{}, problem.Causef("the limits of the pod's containers would reserve %d MiB of its share of %d MiB, which leaves too little", reserved>>20, total>>20).
			Remedyf("lower or unset %s in them, because the misc cgroup controller cannot nest limits", request.MemoryLimitVariable)
	}
	result := plan{pod: &request.MemoryLimits{Hard: total - reserved}}
	if own.isBelowShares() {
		result.container = own.ownLimits()
	}
	return result, nil
}

// looseInPod returns a warning if the pod's limits let containers use more than their shares, or "".
// That happens if the containers have different shares, because one cgroup holds their sum.
func looseInPod(controller kernel.Controller, uuid string, containers []Terms) string {
	shares := distinctShares(containers...)
	differ, overlap := false, false
	for _, share := range shares {
		holders := 0
		for _, container := range containers {
			if container.has(share) {
				holders++
			}
		}
		differ, overlap = differ || holders < len(containers), overlap || holders > 1
	}
	// Under dmem, a share that only one container has is bounded by that container's cgroup.
	if !differ || (controller == kernel.DMem && !overlap) {
		return ""
	}
	return fmt.Sprintf("the pod's containers have %d different shares of %s, and only their sum of %d MiB is enforced: give each claim a pod of its own",
		len(shares), uuid, Sum(shares)>>20)
}

// looseAcrossPods returns a warning for each of the container's shares that another pod has too.
func looseAcrossPods(own Terms, elsewhere []Terms) []string {
	var warnings []string
	for _, share := range own.Shares {
		if slices.ContainsFunc(elsewhere, func(other Terms) bool { return other.has(share) }) {
			warnings = append(warnings, fmt.Sprintf("another pod has the same share of %s, and each pod can use all of its %d MiB: give each pod a claim of its own",
				share.UUID, share.Bytes>>20))
		}
	}
	return warnings
}
