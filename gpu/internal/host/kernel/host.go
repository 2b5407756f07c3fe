package kernel

import (
	"os"
	"path"
	"strconv"
	"strings"

	"nvshim/internal/problem"
)

// CheckSupported returns an error on platforms whose GPUs are not reached through /dev/nvidiaN.
func (r Root) CheckSupported() error {
	const remedy = "use NVIDIA's container toolkit there"
	family, _ := r.read("sys/devices/soc0/family")
	switch {
	case r.exists("dev/dxg"):
		return problem.Causef("WSL2 is not supported, because its GPUs are reached through /dev/dxg").Remedyf(remedy)
	case r.exists("etc/nv_tegra_release") || strings.HasPrefix(strings.ToLower(family), "tegra"):
		return problem.Causef("a Tegra (Jetson) host is not supported, because its GPU has another driver").Remedyf(remedy)
	}
	return nil
}

// SELinuxEnforcing reports whether SELinux denies what its policy forbids.
func (r Root) SELinuxEnforcing() bool {
	mode, _ := r.read("sys/fs/selinux/enforce")
	return strings.TrimSpace(mode) == "1"
}

// HasCgroupV2 reports whether the host uses only cgroup v2. It is false for the hybrid layout.
func (r Root) HasCgroupV2() bool {
	return r.exists("sys/fs/cgroup/cgroup.controllers")
}

// Release returns the kernel's release, as uname -r prints it.
func (r Root) Release() string {
	release, _ := r.read("proc/sys/kernel/osrelease")
	return strings.TrimSpace(release)
}

// FirmwarePath returns the folder that the kernel was told to search first for firmware, or "".
func (r Root) FirmwarePath() string {
	folder, _ := r.read("sys/module/firmware_class/parameters/path")
	return strings.TrimSpace(folder)
}

const pciDir = "sys/bus/pci/devices"

// DRMNames lists a GPU's nodes in /dev/dri. There are none until nvidia-drm loads.
func (r Root) DRMNames(busID string) []string {
	entries, _ := os.ReadDir(r.path(pciDir, busID, "drm"))
	var names []string
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, "card") || strings.HasPrefix(name, "renderD") {
			names = append(names, name)
		}
	}
	return names
}

// NUMANode returns the memory node nearest to a GPU, or nil if the firmware does not report it.
func (r Root) NUMANode(busID string) *int {
	text, _ := r.read(path.Join(pciDir, busID, "numa_node"))
	node, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || node < 0 {
		return nil
	}
	return &node
}
