package device

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"nvshim/internal/problem"
)

// NoGPURemedy is the advice for a container that asks for a GPU on a host that has none.
const NoGPURemedy = `check "nvshim list" and the kernel log, or set NVIDIA_VISIBLE_DEVICES=void to run without a GPU`

// ErrUnknown is in the error of Find if the id names no device.
var ErrUnknown = errors.New("unknown GPU")

// Find returns the device that id names. The id may be an index, a PCI address, a UUID or
// the start of only one UUID. source tells an error's reader where the id was written.
func Find(id, source string, gpus []GPU) (Device, error) {
	spelling := normalize(id)
	index, byIndex := GPUIndexIn(id)
	for _, gpu := range gpus {
		if gpu.Fault != "" && ((byIndex && index == gpu.Index) || isBusID(spelling, gpu.BusID)) {
			return Device{}, problem.Causef("GPU %d is not usable (%s)", gpu.Index, gpu.Fault).
				Remedyf("request another GPU, and look for its Xid error in the kernel log")
		}
	}
	var matches []Device
	var matchingUUIDs []string
	for _, d := range All(gpus) {
		if d.IsNamed(id) {
			return d, nil
		}
		if startsUUID(spelling, d.UUID()) {
			matches, matchingUUIDs = append(matches, d), append(matchingUUIDs, d.UUID())
		}
	}
	switch len(matches) {
	case 0:
		return Device{}, problem.Invalidf("%w %.80q in %s", ErrUnknown, id, source).Remedyf("%s", remedyForUnknown(gpus))
	case 1:
		return matches[0], nil
	default:
		return Device{}, problem.Invalidf("ambiguous GPU %.80q in %s", id, source).Remedyf("write more of %s", strings.Join(matchingUUIDs, " or "))
	}
}

// IsNamed reports whether id is one of the device's full names. The start of a UUID is not one.
func (d Device) IsNamed(id string) bool {
	spelling := normalize(id)
	if isIndex(spelling, d.Index()) || strings.EqualFold(spelling, d.UUID()) {
		return true
	}
	if d.MIG == nil {
		return isBusID(spelling, d.GPU.BusID)
	}
	// Drivers before 470 gave MIG devices no UUID of their own, and named them like this.
	return strings.EqualFold(spelling, fmt.Sprintf("MIG-%s/%d/%d", d.GPU.UUID, d.MIG.GPUInstance, d.MIG.ComputeInstance))
}

// Matches reports whether id could name a device of which only the index, the UUID and the
// GPU's bus id are known. The start of the UUID matches too.
func Matches(id, index, uuid, busID string) bool {
	spelling := normalize(strings.TrimSpace(id))
	return isIndex(spelling, index) || isBusID(spelling, busID) || startsUUID(spelling, uuid)
}

// GPUIndexIn returns the GPU's index if id names a GPU or a MIG device by index.
func GPUIndexIn(id string) (index int, found bool) {
	gpu, mig, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(normalize(id), "gpu"), "mig"), ":")
	number, err := strconv.ParseUint(gpu, 10, 31)
	return int(number), err == nil && !strings.Contains(mig, ":")
}

// IsWellFormed reports whether id could name a device on some host.
func IsWellFormed(id string) bool {
	const index, busID, uuid = `(gpu)?\d+|(mig)?\d+:0?\d`, `[0-9a-f]+:[0-9a-f]+:[0-9a-f]+`, `(gpu|mig)-[0-9a-f-]+|mig-gpu-[0-9a-f-]+/\d+/\d+`
	matched, _ := regexp.MatchString("^("+index+"|"+busID+"|"+uuid+")$", normalize(id))
	// "41:00" is a PCI address that lacks its ".0", and not the first MIG device of GPU 41.
	return matched && (!IsMIG(id) || !strings.HasSuffix(id, ":00"))
}

// IsMIG reports whether id has the form of a MIG device's name.
func IsMIG(id string) bool {
	return strings.HasPrefix(strings.ToUpper(id), "MIG-") || strings.Count(normalize(id), ":") == 1
}

// IsUUID reports whether id is the whole UUID of a GPU or a MIG device, as NVML writes it.
func IsUUID(id string) bool {
	if old, found := strings.CutPrefix(id, "MIG-GPU-"); found && strings.Count(old, "/") == 2 {
		id, _, _ = strings.Cut("GPU-"+old, "/")
	}
	const length = 36
	kind, digits, _ := strings.Cut(id, "-")
	return (kind == "GPU" || kind == "MIG") && len(digits) == length && strings.Trim(digits, "0123456789abcdef-") == ""
}

// isIndex also accepts "gpu0" for "0" and "mig0:1" for "0:1", as NVIDIA's CDI files name them.
func isIndex(spelling, index string) bool {
	prefix := "gpu"
	if strings.Contains(index, ":") {
		prefix = "mig"
	}
	return strings.TrimPrefix(spelling, prefix) == index
}

func isBusID(spelling, busID string) bool {
	return busID != "" && spelling == normalize(busID)
}

func startsUUID(spelling, uuid string) bool {
	return len(spelling) > len("gpu-") && strings.HasPrefix(strings.ToLower(uuid), spelling)
}

// normalize returns id in lower case, and without leading zeros in an index or in the fields
// of a PCI address.
func normalize(id string) string {
	id = strings.ToLower(id)
	fields := strings.Split(id, ":")
	if len(fields) == 2 && strings.HasSuffix(id, ".0") {
		// lspci leaves out the domain if it is 0.
		fields = append([]string{"0"}, fields...)
	}
	base := 10
	if len(fields) == 3 {
		// A GPU is always PCI function 0.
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

func remedyForUnknown(gpus []GPU) string {
	var choices []string
	for _, d := range All(gpus) {
		choices = append(choices, fmt.Sprintf("%s (%s)", d.Index(), d.UUID()))
	}
	if len(choices) == 0 {
		return "this host has no usable GPU; " + NoGPURemedy
	}
	// Seven MIG devices on each of eight GPUs would make the message too long to read.
	const shown = 16
	if len(choices) > shown {
		choices = append(choices[:shown], `and the others in "nvshim list"`)
	}
	remedy := `use "all", "none", or an index or UUID from ` + strings.Join(choices, ", ")
	// A GPU that does not answer does not tell its UUID, so the id may be that GPU's.
	if i := slices.IndexFunc(gpus, func(gpu GPU) bool { return gpu.Fault != "" }); i >= 0 {
		remedy += fmt.Sprintf("; it may be GPU %d, which is not usable (%s)", gpus[i].Index, gpus[i].Fault)
	}
	return remedy
}
