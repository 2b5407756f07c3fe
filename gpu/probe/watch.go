package probe

import (
	"encoding/json"
	"os"
	"strconv"
	"strings"

	"nvshim/gpu/internal/host/nvml"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/problem"
)

// WatchVerb is the command of nvshim that must lead to Watch. Its arguments are
// NVML's path and the GPUs.
const WatchVerb = inventory.WatchVerb

// Watch reports on the GPUs to the device plugin, until the plugin stops listening. Each GPU
// is given as "UUID=/dev/nvidiaN", and no other GPU is opened. If only UUIDs are given, NVML
// opens every GPU of the host.
func Watch(nvmlPath string, gpus []string) error {
	var uuids []string
	var minors []int
	for _, gpu := range gpus {
		uuid, node, hasNode := strings.Cut(gpu, "=")
		uuids = append(uuids, uuid)
		if !hasNode {
			continue
		}
		minor, err := strconv.ParseUint(strings.TrimPrefix(node, "/dev/nvidia"), 10, 8)
		if err != nil {
			return problem.Causef("%q names no GPU's node", gpu).Remedyf("write UUID=/dev/nvidiaN")
		}
		minors = append(minors, int(minor))
	}
	nvml.OpenOnly(minors)
	// The driver's libraries may print to the standard streams, so the reports use descriptor 3.
	encoder := json.NewEncoder(os.NewFile(3, "observations"))
	return nvml.Watch(nvmlPath, uuids, func(o inventory.Observation) error { return encoder.Encode(o) })
}
