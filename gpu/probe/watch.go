package probe

import (
	"encoding/json"
	"os"

	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/nvml"
)

// WatchVerb is the command of nvshim that must lead to Watch. Its arguments are
// NVML's path and the UUIDs.
const WatchVerb = inventory.WatchVerb

// Watch reports on the GPUs to the device plugin, until that stops listening.
func Watch(nvmlPath string, uuids []string) error {
	// The driver's libraries may print to the standard streams.
	encoder := json.NewEncoder(os.NewFile(3, "observations"))
	return nvml.Watch(nvmlPath, uuids, func(o inventory.Observation) error { return encoder.Encode(o) })
}
