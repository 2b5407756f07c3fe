package request

import (
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/ocispec"
)

// AllocationSource is the Source of a request that comes from kubelet's record.
const AllocationSource = "kubelet's allocation"

// Answer is kubelet's record of what one device plugin gave to one container. A pod can forge
// an answer's traces in its spec, but it cannot forge this record.
type Answer struct {
	Resource string
	// DeviceIDs are the plugin's own names for the devices that kubelet chose.
	DeviceIDs []string

	Env         ocispec.Env
	Mounts      []specs.Mount
	Annotations map[string]string
	CDIDevices  []string
	// Nodes are the paths of device nodes in the container.
	Nodes []string
}

// Allocation is what all device plugins together gave to one container.
type Allocation struct {
	// List names the devices and the IMEX channels.
	List
	// UUIDs holds those devices that are known by their UUIDs. Only for them is it certain which
	// device is meant, because a reboot can change indices and minors.
	UUIDs []string
	// OtherNodes are the device nodes of each answer that does not name its GPUs by UUID. Without
	// a UUID, there is no way to check that such a node is still the right one.
	OtherNodes []string
	// ByCDI is set if a plugin asked the engine to add the GPUs through CDI, and ByMounts if a
	// plugin named them in mounts.
	ByCDI, ByMounts bool
	// Env holds the variables that the plugins set.
	Env ocispec.Env

	answers []Answer
}

// NewAllocation sums up a container's answers. Those of plugins for other hardware add no device.
func NewAllocation(answers []Answer) Allocation {
	a := Allocation{List: List{Source: AllocationSource}, answers: answers}
	var idsBesideNodes []string
	driverAlone := false
	for _, answer := range answers {
		variable, mounted := variableList(answer.Env, nil), mountedList(answer.Mounts)
		cdiGPUs, cdiExtras := answer.cdiNames()
		a.Env = append(a.Env, answer.Env...)
		a.ByCDI, a.ByMounts = a.ByCDI || len(cdiGPUs) > 0, a.ByMounts || mounted.Asks()
		a.Channels = slices.Concat(a.Channels, mounted.Channels, variable.Channels)
		driverAlone = driverAlone || variable.SaysNone()

		gpus := answer.gpus(mounted, variable, List{IDs: cdiGPUs})
		switch {
		case len(gpus) > 0 && allUUIDs(gpus):
			a.UUIDs, a.IDs = append(a.UUIDs, gpus...), slices.Concat(a.IDs, gpus, cdiExtras)
		case len(answer.Nodes) > 0:
			a.OtherNodes, idsBesideNodes = append(a.OtherNodes, answer.Nodes...), append(idsBesideNodes, gpus...)
		case len(gpus) > 0:
			a.IDs = slices.Concat(a.IDs, gpus, cdiExtras)
		}
	}
	// After a reboot, an answer's index and its node may be two different GPUs. So the index
	// counts only if nothing else shows that the container was allocated a GPU.
	if len(a.IDs) == 0 {
		a.IDs = idsBesideNodes
	}
	if len(a.IDs) == 0 && driverAlone {
		a.IDs = []string{"none"}
	}
	// A plugin that lists devices as mounts puts their folder in its variables.
	a.Channels = slices.DeleteFunc(a.Channels, func(channel string) bool { return channel == MountFolder })
	return a
}

// gpus returns the answer's DeviceIDs if they are UUIDs, as those of NVIDIA's plugin and of
// ours are. Other plugins make up their own ids, so for them it returns the first of the
// answer's lists that names a GPU.
func (a Answer) gpus(lists ...List) []string {
	var listed, ids []string
	if i := slices.IndexFunc(lists, func(l List) bool { return l.Asks() && !l.SaysNone() }); i >= 0 {
		for _, id := range lists[i].IDs {
			listed = append(listed, withoutKind(id))
		}
	}
	for _, id := range a.DeviceIDs {
		// The replicas of a shared device are named UUID::0, UUID::1 and so on.
		uuid, _, _ := strings.Cut(id, "::")
		ids = append(ids, uuid)
	}
	isNVIDIAs := len(listed) > 0 || strings.HasPrefix(a.Resource, "nvidia.com/")
	if !isNVIDIAs || len(ids) == 0 || !allUUIDs(ids) {
		return listed
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// cdiNames returns the CDI names of GPUs, and those that stand for Extras.
func (a Answer) cdiNames() (gpus, extras []string) {
	for _, id := range slices.Concat(a.CDIDevices, annotatedList(a.Annotations).IDs) {
		others, _, _ := splitOtherKinds([]string{id})
		switch {
		case withoutKind(id) == GuardDevice:
		case withoutKind(id) != id:
			gpus = append(gpus, id)
		case len(others) == 0:
			extras = append(extras, id)
		}
	}
	return gpus, extras
}

func allUUIDs(ids []string) bool {
	return !slices.ContainsFunc(ids, func(id string) bool { return !device.IsUUID(id) })
}

// Without removes what the device plugins put in the spec, which leaves what the pod and its
// image asked for. A plugin's variable is only the way in which its allocation travels, and
// kubelet repeats it unchanged after a reboot, when an index may mean another GPU.
func (s Sources) Without(allocation Allocation) Sources {
	for _, answer := range allocation.answers {
		s.Annotations = s.Annotations.without(annotatedList(answer.Annotations))
		s.Mounts = s.Mounts.without(mountedList(answer.Mounts))
		variable := variableList(answer.Env, nil)
		if variable.Source == s.Variable.Source && slices.Equal(variable.IDs, s.Variable.IDs) {
			s.Variable.Source, s.Variable.IDs = "", nil
		}
		s.Variable.Channels = difference(s.Variable.Channels, variable.Channels)
	}
	return s
}

func (l List) without(other List) List {
	l.IDs, l.Channels = difference(l.IDs, other.IDs), difference(l.Channels, other.Channels)
	if len(l.IDs)+len(l.Channels) == 0 {
		return List{}
	}
	return l
}

func difference(items, unwanted []string) []string {
	return slices.DeleteFunc(slices.Clone(items), func(item string) bool { return slices.Contains(unwanted, item) })
}
