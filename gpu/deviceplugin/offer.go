package deviceplugin

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/monitor"
	"nvshim/internal/problem"
)

const (
	resourcePrefix = "nvidia.com/"
	// GPUResource is the name of whole GPUs, unless the Config gives them another.
	GPUResource = resourcePrefix + "gpu"

	// MaxUnits is the most that one resource can have on a node, counting each replica.
	//
	// kubelet receives a resource's whole list in one gRPC message, and leaves gRPC's limit at
	// 4 MiB (https://github.com/kubernetes/kubernetes/issues/109304). The entry of a replica
	// takes up to 69 bytes, or 73 if its id includes its memory.
	MaxUnits = 56 * 1024

	replicaSeparator = "::"
)

// unit is what kubelet counts as one: a GPU, a MIG device, or a replica of either.
type unit struct {
	device.Device
	id string
	// replicas is 0 unless the device is shared.
	replicas int
	healthy  bool
	// memory is a replica's part of the device in bytes, or 0. isLimited is set if the driver enforces it.
	memory    uint64
	isLimited bool
}

// replicaID includes the memory, so that a change of that figure changes the ids. The device then
// takes no new pod until those with the old figure have ended, and is never promised twice.
func (u unit) replicaID(number int) string {
	id := u.UUID() + replicaSeparator + strconv.Itoa(number)
	if u.memory > 0 {
		id += "-" + strconv.FormatUint(u.memory>>20, 10)
	}
	return id
}

// offer holds the resources that the plugin has at one moment. It is never changed once it is made.
type offer struct {
	monitor.State
	resources map[string][]unit
	// allocator has the Config that the offer was made from.
	allocator allocator
	// withheld says, by UUID, which old id keeps a device from taking new pods.
	withheld map[string]string
	// warnings say where the Config does not fit the host.
	warnings []string
	// refusals say which devices are not offered until the Config is corrected.
	refusals []error
	// replaced is closed when there is a newer offer.
	replaced chan struct{}
}

func makeOffer(config Config, state monitor.State) *offer {
	return allocator{config: config, kernel: kernel.Host}.offer(state)
}

func (a allocator) offer(state monitor.State) *offer {
	config := a.config
	o := &offer{State: state, allocator: a, resources: map[string][]unit{}, replaced: make(chan struct{})}
	for _, gpu := range o.Unidentified() {
		// An unlisted GPU has no index in nvidia-smi, so a number would mislead. The text of
		// its fault names it by bus id.
		if gpu.Unlisted {
			o.warn("one GPU is not offered: %s", gpu.Fault)
		} else {
			o.warn("GPU %d is not offered: %s", gpu.Index, gpu.Fault)
		}
	}
	excluded := o.excludedUUIDs(config.Exclude)
	var devices []device.Device
	for i, gpu := range o.GPUs {
		if gpu.Advice != "" {
			o.warn("GPU %d stays in service, but %s", gpu.Index, gpu.Advice)
		}
		if !excluded[gpu.UUID] {
			devices = append(devices, o.devicesOf(&o.GPUs[i], config.MIGStrategy, excluded)...)
		}
	}
	o.addByName(config, devices)
	for _, name := range slices.Sorted(maps.Keys(o.resources)) {
		if config.MIGStrategy == MIGSingle && isMixed(o.resources[name]) {
			o.warn("the MIG strategy is single, but the devices of %s differ, so a pod may get any of them: use the strategy mixed", name)
		}
	}
	for _, sharing := range config.Sharing {
		o.share(sharing)
	}
	return o
}

func (o *offer) warn(format string, args ...any) {
	o.warnings = append(o.warnings, fmt.Sprintf(format, args...))
}

// refuse adds a refusal, unless another device has had the same one.
func (o *offer) refuse(refusal error) {
	if !slices.ContainsFunc(o.refusals, func(err error) bool { return err.Error() == refusal.Error() }) {
		o.refusals = append(o.refusals, refusal)
	}
}

// excludedUUIDs returns every device that an id could mean, so the start of several UUIDs
// excludes them all. An id that names nothing here is no error, because one file may serve many
// nodes, and a device that is absent is not offered either.
func (o *offer) excludedUUIDs(ids []string) map[string]bool {
	all := device.All(o.WithUsualIndices())
	excluded := map[string]bool{}
	for _, id := range ids {
		found := false
		for _, d := range all {
			if d.IsNamed(id) || device.Matches(id, d.Index(), d.UUID(), d.GPU.BusID) {
				excluded[d.UUID()], found = true, true
			}
		}
		if !found {
			o.warn(`the exclusion %.80q names no working device of this node: if it should, compare it with "nvshim list"`, id)
		}
	}
	return excluded
}

// devicesOf returns what the MIG strategy offers of a GPU: the GPU itself, or its MIG devices.
func (o *offer) devicesOf(gpu *device.GPU, strategy string, excluded map[string]bool) []device.Device {
	if !gpu.MIGEnabled {
		return []device.Device{{GPU: gpu}}
	}
	if strategy == MIGNone {
		if slices.ContainsFunc(gpu.MIG, func(mig device.MIGDevice) bool { return excluded[mig.UUID] }) {
			o.warn("GPU %d is not offered, because it holds an excluded MIG device: set the MIG strategy to single or mixed", gpu.Index)
			return nil
		}
		o.warn("GPU %d is in MIG mode, so CUDA cannot use it whole: set the MIG strategy to single or mixed", gpu.Index)
		return []device.Device{{GPU: gpu}}
	}
	var devices []device.Device
	for i, mig := range gpu.MIG {
		switch {
		case excluded[mig.UUID]:
		case strategy == MIGMixed && (mig.Profile == "" || strings.Contains(mig.Profile, "c.")):
			// A compute instance that shares its memory with others isolates nothing.
			o.warn("not offering %s: its profile %q does not fill a GPU instance", mig.UUID, mig.Profile)
		default:
			devices = append(devices, device.Device{GPU: gpu, MIG: &gpu.MIG[i]})
		}
	}
	return devices
}

// isMixed reports whether the units differ in their MIG profile.
func isMixed(units []unit) bool {
	return slices.ContainsFunc(units, func(u unit) bool { return profileOf(u.Device) != profileOf(units[0].Device) })
}

// profileOf returns "" for a whole GPU.
func profileOf(d device.Device) string {
	if d.MIG == nil {
		return ""
	}
	return d.MIG.Profile
}

// share replaces the devices that sharing picks with their replicas.
func (o *offer) share(sharing Sharing) {
	named := map[string]bool{}
	for _, id := range sharing.IDs {
		d, err := device.Find(id, "the devices to share", o.WithUsualIndices())
		if err != nil {
			o.warn("time-slicing skips a device: %s", problem.Of(err).Cause)
			continue
		}
		named[d.UUID()] = true
	}
	var kept, picked []unit
	for i, u := range o.resources[sharing.Name] {
		wanted := (sharing.Count == 0 || i < sharing.Count) && (sharing.IDs == nil || named[u.UUID()])
		if wanted && u.replicas == 0 {
			picked = append(picked, u)
		} else {
			kept = append(kept, u)
		}
	}
	if len(picked) == 0 {
		o.warn("time-slicing names %s, but this node has no such device", sharing.Name)
		return
	}
	if sharing.Memory > 0 {
		var whole []unit
		picked, whole = o.giveMemory(sharing, picked)
		kept = append(kept, whole...)
	}
	o.resources[sharing.Name] = kept
	if kept == nil {
		delete(o.resources, sharing.Name)
	}
	if len(picked) == 0 {
		return
	}

	units := o.resources[sharing.Rename]
	most := (MaxUnits - len(units)) / len(picked)
	if sharing.Replicas > most {
		o.refusals = append(o.refusals, problem.Causef(
			"not offering %d devices as %s: with %d replicas each, that resource would have more than the %d that kubelet can receive",
			len(picked), sharing.Rename, sharing.Replicas, MaxUnits,
		).Remedyf("under sharing.timeSlicing, set replicas to %d or fewer, or share fewer devices under one name", most))
		return
	}
	units = slices.Grow(units, len(picked)*sharing.Replicas)
	for _, u := range picked {
		u.replicas = sharing.Replicas
		for n := range sharing.Replicas {
			u.id = u.replicaID(n)
			units = append(units, u)
		}
	}
	o.resources[sharing.Rename] = units
}

// byID returns the units of a resource.
func (o *offer) byID(resource string) map[string]unit {
	units := make(map[string]unit, len(o.resources[resource]))
	for _, u := range o.resources[resource] {
		units[u.id] = u
	}
	return units
}
