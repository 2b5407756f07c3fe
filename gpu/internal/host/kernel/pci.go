package kernel

import (
	"os"
	"path/filepath"
	"strings"
)

// HasGPU reports whether the host has an NVIDIA GPU for containers, even if no driver is loaded yet.
// A GPU that is set aside for virtual machines does not count.
func (r Root) HasGPU() bool {
	const nvidia, displayController = "0x10de", "0x03"
	if bindings, _ := r.Bindings(); len(bindings) > 0 {
		return true
	}
	devices, _ := os.ReadDir(r.path(pciDir))
	for _, device := range devices {
		vendor, _ := r.read(pciDir, device.Name(), "vendor")
		class, _ := r.read(pciDir, device.Name(), "class")
		driver, _ := os.Readlink(r.path(pciDir, device.Name(), "driver"))
		if strings.TrimSpace(vendor) == nvidia && strings.HasPrefix(class, displayController) && !strings.Contains(filepath.Base(driver), "vfio") {
			return true
		}
	}
	return false
}
