package request

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

// An earlier release, or another runtime, would ignore AllocatedMemoryVariable and start the
// container without its limit. So an answer that has the variable also has one of two guards, on
// which such a start fails.
const (
	// AllocatedMemoryVariable holds a plugin's hard limits, as a list of UUID=MiB. Only its value
	// in kubelet's record counts. A pod can change the value in its spec, but cannot unset it.
	AllocatedMemoryVariable = "NVSHIM_ALLOCATED_MEMORY"

	// GuardMount is the destination of a mount that no OCI runtime can make, so it appears in the
	// runtime's error. The shim takes the mount out of the spec.
	GuardMount = "/proc/this-GPU-memory-limit-needs-a-current-nvshim-runtime"
	// GuardDevice is a CDI device that exists only in a file whose hook applies the limits.
	GuardDevice = "memory-limit"
)

// IsGuard reports whether m is the mount at GuardMount.
func IsGuard(m specs.Mount) bool {
	return m.Destination == GuardMount
}

// FormatAllocatedMemory returns the value of AllocatedMemoryVariable for limits in bytes, by UUID.
func FormatAllocatedMemory(limits map[string]uint64) string {
	var entries []string
	for _, uuid := range slices.Sorted(maps.Keys(limits)) {
		entries = append(entries, fmt.Sprint(uuid, "=", limits[uuid]>>20))
	}
	return strings.Join(entries, ",")
}

// MayHaveAllocatedMemory is false for a spec whose allocation certainly has no limit.
func MayHaveAllocatedMemory(spec *ocispec.Spec) bool {
	_, set := spec.Process.Env.Lookup(AllocatedMemoryVariable)
	return set || slices.ContainsFunc(spec.Mounts, IsGuard)
}

// Memory returns the hard limits that come with the allocation, in bytes by GPU UUID. It fails if
// the container's spec shows a limit that kubelet's record lacks. recordErr says why that record
// could not be read, or is nil.
func (a Allocation) Memory(spec *ocispec.Spec, recordErr error) (map[string]uint64, error) {
	if len(a.UUIDs) > 0 || !MayHaveAllocatedMemory(spec) {
		return a.recordedMemory()
	}
	// Without a GPU that a plugin may have passed, the variable is only the pod's or the image's own.
	pod, _ := spec.Pod()
	nodes, _ := spec.UnclaimedGPUNodes()
	if (pod == nil || len(nodes) == 0) && !slices.ContainsFunc(spec.Mounts, IsGuard) {
		return a.recordedMemory()
	}
	lost := problem.Causef("cannot limit the GPU memory, because the container has %s, but kubelet's checkpoint has no GPU for it", AllocatedMemoryVariable).
		Remedyf("check the kubelet_dir setting, and recreate the pod")
	return nil, cmp.Or[error](recordErr, lost)
}

func (a Allocation) recordedMemory() (map[string]uint64, error) {
	var limits map[string]uint64
	for _, answer := range a.answers {
		for _, entry := range items(answer.Env.Get(AllocatedMemoryVariable)) {
			uuid, size, _ := strings.Cut(entry, "=")
			mebibytes, err := strconv.ParseUint(size, 10, 32)
			if err != nil || mebibytes == 0 || !slices.Contains(a.UUIDs, uuid) {
				return nil, problem.Causef("cannot read the GPU memory limit %.80q in %s", entry, AllocationSource).
					Remedyf("install the device plugin's release of the runtime on this node")
			}
			if limits == nil {
				limits = map[string]uint64{}
			}
			limits[uuid] += mebibytes << 20
		}
	}
	return limits, nil
}
