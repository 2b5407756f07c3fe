package grant

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request"
)

const noGPURemedy = `check "nvshim list" and the kernel log, or set NVIDIA_VISIBLE_DEVICES=void to run without a GPU`

// device is a GPU, by its place in the inventory, or one of its MIG devices.
type device struct {
	gpu int
	mig string // a UUID
}

func resolve(id, source string, gpus []inventory.GPU) (device, error) {
	spelling := normalize(id)
	var prefixed []device
	var prefixedUUIDs []string
	for i, gpu := range gpus {
		if gpu.Fault != "" {
			if index, named := indexIn(spelling); (named && index == gpu.Index) || (gpu.BusID != "" && spelling == normalize(gpu.BusID)) {
				return device{}, fmt.Errorf("GPU %d is not usable (%s): request another GPU, and look for its Xid error in the kernel log", gpu.Index, gpu.Fault)
			}
			continue
		}
		for _, c := range candidates(i, gpu) {
			if spelling == strings.ToLower(c.uuid) || slices.Contains(c.spellings, spelling) {
				return c.device, nil
			}
			if startsUUID(spelling, c.uuid) {
				prefixed, prefixedUUIDs = append(prefixed, c.device), append(prefixedUUIDs, c.uuid)
			}
		}
	}
	switch len(prefixed) {
	case 0:
		if source == request.AllocationSource {
			return device{}, fmt.Errorf(`%.80q of %s is no longer a usable device: delete the pod, and check "nvshim list"`, id, source)
		}
		return device{}, fmt.Errorf("unknown GPU %.80q in %s: %s", id, source, remedyForUnknown(id, gpus))
	case 1:
		return prefixed[0], nil
	default:
		return device{}, fmt.Errorf("ambiguous GPU %.80q in %s: write more of %s", id, source, strings.Join(prefixedUUIDs, " or "))
	}
}

// indexIn returns the GPU's index in a normalized id that names a device by one.
func indexIn(spelling string) (index int, named bool) {
	gpu, mig, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(spelling, "gpu"), "mig"), ":")
	number, err := strconv.ParseUint(gpu, 10, 31)
	return int(number), err == nil && !strings.Contains(mig, ":")
}

// shiftWarning returns "" unless id is an index that leads to another GPU than usual,
// because NVML has dropped one before it.
func shiftWarning(id string, found inventory.GPU, gpus []inventory.GPU) string {
	dropped := slices.IndexFunc(gpus, func(gpu inventory.GPU) bool { return gpu.Unlisted && gpu.BusID < found.BusID })
	if _, named := indexIn(normalize(id)); !named || dropped < 0 {
		return ""
	}
	return fmt.Sprintf("the index %d leads to %s only while NVML does not list %s: name GPUs by UUID", found.Index, found.UUID, gpus[dropped].BusID)
}

// resolveNodes returns the devices whose nodes the container has already.
func resolveNodes(req request.Request, gpus []inventory.GPU) ([]device, error) {
	var named []device
	for _, minor := range req.Minors {
		i := slices.IndexFunc(gpus, func(gpu inventory.GPU) bool { return gpu.Fault == "" && gpu.Minor == int(minor) })
		if i < 0 {
			return nil, fmt.Errorf(`/dev/nvidia%d of %s is not a usable GPU: delete the pod, and check "nvshim list" and the kernel log`, minor, req.Source)
		}
		named = append(named, device{gpu: i})
		for _, mig := range gpus[i].MIG {
			missing := func(minor uint32) bool { return !slices.Contains(req.CapabilityMinors, minor) }
			if len(mig.CapabilityMinors) == 2 && !slices.ContainsFunc(mig.CapabilityMinors, missing) {
				named = append(named, device{gpu: i, mig: mig.UUID})
			}
		}
	}
	return named, nil
}

// Find returns the UUID of the GPU or MIG device that an id names.
func Find(id, source string, gpus []inventory.GPU) (string, error) {
	found, err := resolve(id, source, gpus)
	if err != nil {
		return "", err
	}
	return cmp.Or(found.mig, gpus[found.gpu].UUID), nil
}

// Names reports whether id names the device with the given index, UUID and bus id.
func Names(id, index, uuid, busID string) bool {
	spelling := normalize(strings.TrimSpace(id))
	return slices.Contains([]string{index, "gpu" + index, "mig" + index}, spelling) || (busID != "" && spelling == normalize(busID)) || startsUUID(spelling, uuid)
}

func startsUUID(spelling, uuid string) bool {
	return len(spelling) > len("gpu-") && strings.HasPrefix(strings.ToLower(uuid), spelling)
}

// candidate is a device and the normalized ids that name it.
type candidate struct {
	device
	uuid      string
	spellings []string
}

func candidates(place int, gpu inventory.GPU) []candidate {
	whole := candidate{device: device{gpu: place}, uuid: gpu.UUID, spellings: []string{strconv.Itoa(gpu.Index), fmt.Sprint("gpu", gpu.Index)}}
	if gpu.BusID != "" {
		whole.spellings = append(whole.spellings, normalize(gpu.BusID))
	}
	all := []candidate{whole}
	for _, mig := range gpu.MIG {
		pair := fmt.Sprintf("%d:%d", gpu.Index, mig.Index)
		// Drivers before 470 gave MIG devices no UUID of their own.
		old := fmt.Sprintf("mig-%s/%d/%d", strings.ToLower(gpu.UUID), mig.GPUInstance, mig.ComputeInstance)
		all = append(all, candidate{device: device{gpu: place, mig: mig.UUID}, uuid: mig.UUID, spellings: []string{pair, "mig" + pair, old}})
	}
	return all
}

// normalize drops case, and the leading zeros of indices and of a PCI address's
// fields.
func normalize(id string) string {
	id = strings.ToLower(id)
	fields := strings.Split(id, ":")
	base := 10
	if len(fields) == 3 {
		// A GPU is always function 0.
		base, fields[2] = 16, strings.TrimSuffix(fields[2], ".0")
	}
	for i, field := range fields {
		number, err := strconv.ParseUint(field, base, 32)
		if err != nil {
			return id
		}
		fields[i] = strconv.FormatUint(number, base)
	}
	return strings.Join(fields, ":")
}

func remedyForUnknown(id string, gpus []inventory.GPU) string {
	if id == request.MountFolder {
		return "the device plugin lists devices as mounts, so turn the accept_volume_mounts setting on"
	}
	var choices []string
	for _, gpu := range gpus {
		if gpu.Fault == "" {
			choices = append(choices, fmt.Sprintf("%d (%s)", gpu.Index, gpu.UUID))
		}
		for _, mig := range gpu.MIG {
			choices = append(choices, fmt.Sprintf("%d:%d (%s)", gpu.Index, mig.Index, mig.UUID))
		}
	}
	if len(choices) == 0 {
		return "this host has no usable GPU; " + noGPURemedy
	}
	// Seven MIG devices on each of eight GPUs would drown the message.
	const shown = 16
	if len(choices) > shown {
		choices = append(choices[:shown], `and the others in "nvshim list"`)
	}
	remedy := `use "all", "none", or an index or UUID from ` + strings.Join(choices, ", ")
	// A GPU that does not answer does not tell its UUID.
	if i := slices.IndexFunc(gpus, func(gpu inventory.GPU) bool { return gpu.Fault != "" }); i >= 0 {
		remedy += fmt.Sprintf("; it may be GPU %d, which is not usable (%s)", gpus[i].Index, gpus[i].Fault)
	}
	return remedy
}
