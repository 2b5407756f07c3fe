// Package request reads what a container asks for, and through which source. It does no I/O,
// and leaves it to package policy to decide which source counts.
package request

import (
	"slices"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

const (
	// DevicesVariable is the environment variable that names GPUs.
	DevicesVariable = "NVIDIA_VISIBLE_DEVICES"

	// ManagementDevice is the value of DevicesVariable for a container that watches the host's
	// GPUs. It stands for "all", plus the faulty GPUs and the MIG devices that are made later.
	ManagementDevice = "management.nvidia.com/gpu=all"

	// MaxItems is the longest list of devices or channels that is accepted.
	MaxItems = 4096
)

// Request asks for the driver and for GPUs. The zero value asks for the driver alone.
type Request struct {
	// Source says where the devices were named. It is used in messages.
	Source string `json:"source"`
	All    bool   `json:"all,omitempty"`
	// IDs are as the source spelled them, without a CDI kind. They are empty if All is set.
	IDs []string `json:"ids,omitempty"`
	// Management is set for ManagementDevice.
	Management bool `json:"management,omitempty"`

	// Allocated holds the UUIDs that kubelet allocated to the container. If there are any, the
	// container gets them too, and loses each GPU node in its spec that it was not granted.
	Allocated []string `json:"allocated,omitempty"`
	// AllocatedMemory holds, by GPU UUID, the hard limit in bytes that comes with the allocation.
	// Memory can lower such a limit, and never raises it.
	AllocatedMemory map[string]uint64 `json:"allocatedMemory,omitempty"`
	// OtherNodes are the paths of the nodes that a device plugin allocated without naming a UUID,
	// and of those that DRA claims added. The container keeps them, even if Allocated is not empty.
	OtherNodes []string `json:"otherNodes,omitempty"`
	// Minors and CapabilityMinors are those of the nodes that a pod's spec had before the edit.
	// They name its devices only if Allocated is empty.
	Minors           []uint32 `json:"minors,omitempty"`
	CapabilityMinors []uint32 `json:"capabilityMinors,omitempty"`
	// NodesOnly asks for the devices' nodes without the driver. The container has got the
	// driver through CDI, or has declined it.
	NodesOnly bool `json:"nodesOnly,omitempty"`

	// Capabilities is left unparsed, because only a host with strict_capabilities refuses a bad one.
	Capabilities string        `json:"capabilities,omitempty"`
	Requirements []Requirement `json:"requirements,omitempty"`
	Memory       *MemoryLimits `json:"memory,omitempty"`
	Extras
}

// New makes the request for a list of devices. The variables that give access to further
// devices are read from trustedEnv. Those that give no access are read from the container's
// own environment, env.
func New(list List, trustedEnv, env ocispec.Env) (*Request, error) {
	if len(list.IDs) > MaxItems {
		return nil, problem.Invalidf("%s names %d devices, over the limit of %d", list.Source, len(list.IDs), MaxItems).Remedyf("name each device once")
	}
	ids, variables, channels := splitOtherKinds(list.IDs)
	r := &Request{Source: list.Source}
	r.readDevices(ids)
	if err := r.readExtras(slices.Concat(trustedEnv, variables), slices.Concat(list.Channels, channels)); err != nil {
		return nil, err
	}
	if err := r.readNeeds(env); err != nil {
		return nil, err
	}
	return r, nil
}

// readDevices lets the first "all" or "none" override the rest of the list.
func (r *Request) readDevices(ids []string) {
	for _, id := range ids {
		name := withoutKind(id)
		all := strings.EqualFold(name, "all")
		if all || strings.EqualFold(name, "none") {
			r.IDs, r.All, r.Management = nil, all, id == ManagementDevice
			return
		}
		r.IDs = append(r.IDs, name)
	}
}

// List spells the devices as a value of DevicesVariable.
func (r *Request) List() string {
	switch {
	case r.All:
		return "all"
	case len(r.IDs) == 0:
		return "none"
	default:
		return strings.Join(r.IDs, ",")
	}
}

// NamesMIG reports whether the request singles out a MIG device.
func (r *Request) NamesMIG() bool {
	return len(r.CapabilityMinors) > 0 || slices.ContainsFunc(slices.Concat(r.IDs, r.Allocated), device.IsMIG)
}
