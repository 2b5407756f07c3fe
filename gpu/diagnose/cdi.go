package diagnose

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"nvshim/gpu"
	"nvshim/gpu/cdi"
	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/request"
)

// CDI checks the CDI files that describe GPUs, whether nvshim or NVIDIA's toolkit wrote them.
// If inv is nil, the files are not compared with the GPUs or the driver's version.
func CDI(inv *gpu.Inventory) Finding {
	const check Check = "CDI files"
	files := cdi.Installed()
	if len(files) == 0 {
		return check.Skip("there is none for " + cdi.Kind)
	}
	// Engines prefer the file in the later folder. If two files in one folder describe the
	// same device, engines use neither.
	file := files[len(files)-1]
	conflict := ""
	if len(files) > 1 {
		previous := files[len(files)-2]
		conflict = fmt.Sprintf("%s and %s both describe %s", previous.Path, file.Path, cdi.Kind)
		if filepath.Dir(previous.Path) == filepath.Dir(file.Path) {
			return check.Fail(conflict, "remove one of them")
		}
	}
	if reason := whyStale(file.Spec, inv); reason != "" {
		return check.Fail(fmt.Sprintf("%s is stale: %s", file.Path, reason),
			"run nvshim cdi generate --output "+file.Path+", and enable nvshim-cdi.service")
	}
	if conflict != "" {
		return check.Warn(conflict, "remove the first file; engines use the second for each device that both describe")
	}
	return check.OK(file.Path)
}

// whyStale returns the first way in which the spec no longer fits the host, or "".
func whyStale(spec cdispec.Spec, inv *gpu.Inventory) string {
	all := []cdispec.ContainerEdits{spec.ContainerEdits}
	for _, entry := range spec.Devices {
		all = append(all, entry.ContainerEdits)
		if inv != nil && !isCurrent(entry, inv.GPUs) {
			return fmt.Sprintf("the device %q is gone, or has another node now", entry.Name)
		}
	}
	majors, _ := kernel.Host.Majors()
	for _, edits := range all {
		var paths []string
		for _, mount := range edits.Mounts {
			paths = append(paths, mount.HostPath)
		}
		for _, hook := range edits.Hooks {
			paths = append(paths, hook.Path)
		}
		for _, path := range paths {
			if _, err := os.Stat(path); err != nil && strings.HasPrefix(path, "/") {
				return path + " is gone"
			}
		}
		for _, node := range edits.DeviceNodes {
			if strings.HasPrefix(node.Path, "/dev/nvidia-uvm") && node.Major != 0 && node.Major != int64(majors.UVM) {
				return fmt.Sprintf("nvidia-uvm has the major number %d, not %d", majors.UVM, node.Major)
			}
		}
	}
	ofLoadedDriver := func(mount *cdispec.Mount) bool { return strings.Contains(mount.HostPath, inv.Driver.Version) }
	if inv != nil && !slices.ContainsFunc(spec.ContainerEdits.Mounts, ofLoadedDriver) {
		return "it has no file of the loaded driver " + inv.Driver.Version
	}
	return ""
}

// isCurrent reports whether a CDI device's name still belongs to the GPU whose node it lists.
func isCurrent(entry cdispec.Device, gpus []gpu.GPU) bool {
	// The UUID and the minor of a GPU with a Fault are unknown, so any entry may be that GPU's.
	if entry.Name == "all" || entry.Name == request.GuardDevice || slices.ContainsFunc(gpus, func(g gpu.GPU) bool { return g.Fault != "" }) {
		return true
	}
	return slices.ContainsFunc(device.All(gpus), func(d device.Device) bool {
		isItsNode := func(node *cdispec.DeviceNode) bool { return node.Path == device.NodePath(d.GPU.Minor) }
		return d.IsNamed(entry.Name) && slices.ContainsFunc(entry.ContainerEdits.DeviceNodes, isItsNode)
	})
}
