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
	"nvshim/gpu/internal/host/kernel"
)

// CDI checks the files, ours or NVIDIA's, that describe GPUs. inv may be nil.
func CDI(inv *gpu.Inventory) Finding {
	const check Check = "CDI files"
	files := cdi.Installed()
	if len(files) == 0 {
		return check.Skip("there is none for " + cdi.Kind)
	}
	// The later folder wins, and within one folder neither file does.
	file := files[len(files)-1]
	rivalry := fmt.Sprintf("%s and %s both describe %s", files[max(0, len(files)-2)].Path, file.Path, cdi.Kind)
	if len(files) > 1 && filepath.Dir(files[len(files)-2].Path) == filepath.Dir(file.Path) {
		return check.Fail(rivalry, "remove one of them")
	}
	if problem := staleness(file.Spec, inv); problem != "" {
		return check.Fail(fmt.Sprintf("%s is stale: %s", file.Path, problem), "run nvshim cdi generate --output "+file.Path+", and enable nvshim-cdi.service")
	}
	if len(files) > 1 {
		return check.Warn(rivalry, "remove the first, which engines pass over where the two meet")
	}
	return check.OK(file.Path)
}

func staleness(spec cdispec.Spec, inv *gpu.Inventory) string {
	all := []cdispec.ContainerEdits{spec.ContainerEdits}
	for _, device := range spec.Devices {
		all = append(all, device.ContainerEdits)
		if problem := deviceStaleness(device, inv); problem != "" {
			return problem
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
	if inv != nil && !slices.ContainsFunc(spec.ContainerEdits.Mounts, func(m *cdispec.Mount) bool { return strings.Contains(m.HostPath, inv.Driver.Version) }) {
		return "it has no file of the loaded driver " + inv.Driver.Version
	}
	return ""
}

// deviceStaleness finds a name that is no longer that of its node.
func deviceStaleness(device cdispec.Device, inv *gpu.Inventory) string {
	if inv == nil || device.Name == "all" {
		return ""
	}
	for _, g := range inv.GPUs {
		names := []string{fmt.Sprint(g.Index), fmt.Sprint("gpu", g.Index), g.UUID}
		for _, mig := range g.MIG {
			names = append(names, fmt.Sprint(g.Index, ":", mig.Index), fmt.Sprint("mig", g.Index, ":", mig.Index), mig.UUID)
		}
		path := fmt.Sprint("/dev/nvidia", g.Minor)
		hasNode := slices.ContainsFunc(device.ContainerEdits.DeviceNodes, func(n *cdispec.DeviceNode) bool { return n.Path == path })
		// Nothing is known of a GPU that does not answer.
		if g.Fault != "" || (hasNode && slices.Contains(names, device.Name)) {
			return ""
		}
	}
	return fmt.Sprintf("the device %q is gone, or has another node now", device.Name)
}
