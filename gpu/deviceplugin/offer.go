package deviceplugin

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
)

const (
	resourcePrefix = "nvidia.com/"
	// GPUResource is the name of whole GPUs, unless the Config gives them another.
	GPUResource = resourcePrefix + "gpu"

	replicaSeparator = "::"
)

// unit is what kubelet counts as one: a GPU, a MIG device, or a replica of either.
type unit struct {
	id  string
	gpu *device.GPU
	mig *device.MIGDevice // nil for a whole GPU
	// replicas is 0 unless the device is shared.
	replicas int
	healthy  bool
}

func (d unit) uuid() string {
	if d.mig != nil {
		return d.mig.UUID
	}
	return d.gpu.UUID
}

func (d unit) index() string {
	if d.mig != nil {
		return fmt.Sprint(d.gpu.Index, ":", d.mig.Index)
	}
	return strconv.Itoa(d.gpu.Index)
}

// offer is all that the plugin has to give at one moment. It is never changed.
type offer struct {
	inventory *inventory.Inventory
	// gpus include those that no longer answer, as they were last seen.
	gpus      []device.GPU
	faults    map[string]string // by the UUID of a GPU or MIG device
	resources map[string][]unit
	// warnings tell where the Config does not fit the host.
	warnings []string
}

func makeOffer(config Config, inv *inventory.Inventory, gpus []device.GPU, faults map[string]string) *offer {
	o := &offer{inventory: inv, gpus: gpus, faults: faults, resources: map[string][]unit{}}
	for _, gpu := range o.strangers() {
		// An unlisted GPU has no index in nvidia-smi, so a number would mislead. The text of
		// its fault names it by bus id.
		if gpu.Unlisted {
			o.warn("one GPU is not offered: %s", gpu.Fault)
		} else {
			o.warn("GPU %d is not offered: %s", gpu.Index, gpu.Fault)
		}
	}
	for _, gpu := range gpus {
		if gpu.Advice != "" {
			o.warn("GPU %d stays in service, but %s", gpu.Index, gpu.Advice)
		}
	}
	excluded := o.uuidsOf(config.Exclude, "the exclusions")
	for i := range gpus {
		if !slices.Contains(excluded, gpus[i].UUID) {
			o.addGPU(config, &gpus[i], excluded)
		}
	}
	if config.MIGStrategy == MIGSingle {
		for name, devices := range o.resources {
			if isMixed(devices) {
				o.warn("the MIG strategy is single, but the devices of %s differ, so a pod may get any of them: use the strategy mixed", name)
			}
		}
	}
	for _, sharing := range config.Sharing {
		o.share(sharing)
	}
	return o
}

// strangers are the GPUs that have never answered, and so have no UUID.
func (o *offer) strangers() []device.GPU {
	if o.inventory == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(o.inventory.GPUs), func(gpu device.GPU) bool {
		return gpu.Fault == "" || slices.ContainsFunc(o.gpus, func(known device.GPU) bool { return known.BusID == gpu.BusID })
	})
}

func (o *offer) warn(format string, args ...any) {
	o.warnings = append(o.warnings, fmt.Sprintf(format, args...))
}

// uuidsOf passes over unknown ids, because one file may serve many nodes.
func (o *offer) uuidsOf(ids []string, source string) []string {
	gpus := o.withUsualIndices()
	var uuids []string
	for _, id := range ids {
		found, err := device.Find(id, source, gpus)
		if err != nil {
			o.warn("passing over an id: %v", err)
			continue
		}
		uuids = append(uuids, found.UUID())
	}
	return uuids
}

// withUsualIndices returns all GPUs, numbered as if NVML had dropped none. The Config was
// written for those indices, and an exclusion must not move to another GPU.
func (o *offer) withUsualIndices() []device.GPU {
	all := slices.Concat(o.gpus, o.strangers())
	if o.inventory == nil || !o.inventory.Renumbered() {
		return all
	}
	slices.SortFunc(all, func(a, b device.GPU) int { return strings.Compare(a.BusID, b.BusID) })
	for i := range all {
		all[i].Index = i
	}
	return all
}

func (o *offer) addGPU(config Config, gpu *device.GPU, excluded []string) {
	name := nameFor(config.GPUNames, gpu.Model, GPUResource, false)
	healthy := o.faults[gpu.UUID] == ""
	if !gpu.MIGEnabled || config.MIGStrategy == MIGNone {
		if gpu.MIGEnabled {
			o.warn("GPU %d is in MIG mode, so CUDA cannot use it whole: set the MIG strategy to single or mixed", gpu.Index)
		}
		o.resources[name] = append(o.resources[name], unit{id: gpu.UUID, gpu: gpu, healthy: healthy})
		return
	}
	for i, mig := range gpu.MIG {
		if slices.Contains(excluded, mig.UUID) {
			continue
		}
		if config.MIGStrategy == MIGMixed {
			// A compute instance that shares its memory with others isolates nothing.
			if mig.Profile == "" || strings.Contains(mig.Profile, "c.") {
				o.warn("not offering %s: its profile %q does not fill a GPU instance", mig.UUID, mig.Profile)
				continue
			}
			name = resourcePrefix + "mig-" + profileLabel(mig.Profile)
		}
		migName := nameFor(config.MIGNames, mig.Profile, name, true)
		o.resources[migName] = append(o.resources[migName], unit{id: mig.UUID, gpu: gpu, mig: &gpu.MIG[i], healthy: healthy && o.faults[mig.UUID] == ""})
	}
}

func profileLabel(profile string) string {
	return strings.NewReplacer("+", ".", ",", ".").Replace(profile)
}

// nameFor matches a pattern against any part of text, unless whole is set: the
// profile 1g.5gb is part of 1g.5gb+me.
func nameFor(namings []Naming, text, fallback string, whole bool) string {
	for _, naming := range namings {
		expression := strings.ReplaceAll(regexp.QuoteMeta(naming.Pattern), `\*`, ".*")
		if whole {
			expression = "^" + expression + "$"
		}
		if matched, _ := regexp.MatchString(expression, text); matched {
			return naming.Name
		}
	}
	return fallback
}

func isMixed(devices []unit) bool {
	return slices.ContainsFunc(devices, func(d unit) bool { return d.profile() != devices[0].profile() })
}

func (d unit) profile() string {
	if d.mig == nil {
		return ""
	}
	return d.mig.Profile
}

func (o *offer) share(sharing Sharing) {
	picked := o.uuidsOf(sharing.IDs, "the devices to share")
	var kept, replicas []unit
	for i, d := range o.resources[sharing.Name] {
		if d.replicas > 0 || (sharing.Count > 0 && i >= sharing.Count) || (sharing.IDs != nil && !slices.Contains(picked, d.uuid())) {
			kept = append(kept, d)
			continue
		}
		d.replicas = sharing.Replicas
		for n := range sharing.Replicas {
			d.id = d.uuid() + replicaSeparator + strconv.Itoa(n)
			replicas = append(replicas, d)
		}
	}
	if len(replicas) == 0 {
		o.warn("time-slicing names %s, but this node has no such device", sharing.Name)
		return
	}
	if o.resources[sharing.Name] = kept; kept == nil {
		delete(o.resources, sharing.Name)
	}
	o.resources[sharing.Rename] = append(o.resources[sharing.Rename], replicas...)
}

// byID returns the devices of a resource.
func (o *offer) byID(resource string) map[string]unit {
	devices := make(map[string]unit, len(o.resources[resource]))
	for _, d := range o.resources[resource] {
		devices[d.id] = d
	}
	return devices
}
