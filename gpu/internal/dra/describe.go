package dra

import (
	"fmt"
	"maps"
	"regexp"
	"strconv"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/claim"
)

// nvlinkAttribute has the same value on GPUs that are all linked to each other. The other names in
// this file are those of NVIDIA's driver, so that its users' selectors keep working.
const nvlinkAttribute = "nvlinkGroup"

// maxText is Kubernetes' limit on an attribute's value. One longer value would make the API server
// refuse the whole slice.
const maxText = 64

func gpuName(number int) string {
	return fmt.Sprint("gpu-", number)
}

// describe returns what does not change while a device exists. number is that of its GPU.
func describe(d device.Device, number int, inv *inventory.Inventory) claim.Device {
	gpu := d.GPU
	described := claim.Device{
		Name: gpuName(number), BusID: gpu.BusID, NUMANode: gpu.NUMANode, MemoryBytes: gpu.MemoryBytes,
		Texts: map[string]string{
			"type": "gpu", "uuid": d.UUID(), "productName": strings.ToValidUTF8(gpu.Model[:min(len(gpu.Model), maxText)], ""),
			"brand": brand(gpu.Brand), "architecture": architecture(gpu.Family()), "addressingMode": gpu.AddressingMode,
		},
		Versions: map[string]string{
			"driverVersion": semantic(inv.Driver.Version), "cudaDriverVersion": semantic(inv.CUDAVersion), "cudaComputeCapability": semantic(gpu.Arch),
		},
	}
	if mig := d.MIG; mig != nil {
		profile := notInNames.ReplaceAllString(strings.ReplaceAll(strings.ToLower(mig.Profile), ".", ""), "-")
		described.Name += fmt.Sprintf("-mig-%s-%d-%d", profile, mig.Placement.ProfileID, mig.Placement.Start)
		described.MemoryBytes, described.Counts = mig.MemoryBytes, migCounts(mig)
		maps.Copy(described.Texts, map[string]string{"type": "mig", "parentUUID": gpu.UUID, "profile": mig.Profile})
	}
	isUnknown := func(_, value string) bool { return value == "" }
	maps.DeleteFunc(described.Texts, isUnknown)
	maps.DeleteFunc(described.Versions, isUnknown)
	return described
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

func migCounts(mig *device.MIGDevice) map[string]int {
	counts := map[string]int{
		"multiprocessors": mig.Multiprocessors, "copyEngines": mig.Engines["copy"], "decoders": mig.Engines["decoder"],
		"encoders": mig.Engines["encoder"], "jpegEngines": mig.Engines["jpeg"], "ofaEngines": mig.Engines["ofa"],
	}
	for i := range mig.Placement.Size {
		counts[fmt.Sprint("memorySlice", mig.Placement.Start+i)] = 1
	}
	return counts
}

// semantic writes a version with three parts and no leading zeros, as the API server demands. It
// returns "" for anything but numbers and dots.
func semantic(version string) string {
	var parts [3]uint64
	for i, field := range strings.Split(version, ".") {
		number, err := strconv.ParseUint(field, 10, 32)
		if err != nil {
			return ""
		}
		if i < len(parts) {
			parts[i] = number
		}
	}
	return fmt.Sprintf("%d.%d.%d", parts[0], parts[1], parts[2])
}

func brand(name string) string {
	return map[string]string{
		"quadro": "Quadro", "tesla": "Tesla", "nvs": "NVS", "grid": "Grid", "geforce": "GeForce", "titan": "Titan",
		"vapps": "NvidiaVApps", "vpc": "NvidiaVPC", "vcs": "NvidiaVCS", "vws": "NvidiaVWS", "cloudgaming": "NvidiaCloudGaming",
		"quadrortx": "QuadroRTX", "nvidiartx": "NvidiaRTX", "nvidia": "Nvidia", "geforcertx": "GeForceRTX", "titanrtx": "TitanRTX",
	}[name]
}

// architecture turns "ada-lovelace" into "Ada Lovelace".
func architecture(family string) string {
	words := strings.FieldsFunc(family, func(r rune) bool { return r == '-' })
	for i, word := range words {
		words[i] = strings.ToUpper(word[:1]) + word[1:]
	}
	return strings.Join(words, " ")
}
