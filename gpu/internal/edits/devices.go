package edits

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/nodes"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request/capability"
)

const rendering = capability.Graphics | capability.Display

func (b *builder) addGPUs() error {
	capabilities := b.grant.Capabilities
	b.Nodes = append(b.Nodes, b.host.Control())
	if capabilities.Any(capability.Compute | capability.Video) {
		b.Nodes = append(b.Nodes, b.host.UVM()...)
	}
	if capabilities.Any(capability.Display) {
		b.Nodes = append(b.Nodes, b.host.Modeset()...)
	}
	for _, gpu := range b.grant.GPUs {
		b.Nodes = append(b.Nodes, b.host.GPU(gpu.Minor))
		if capabilities.Any(rendering) && rendersOn(gpu) {
			b.addDRM(gpu.BusID)
		}
		if err := b.addMIGDevices(gpu); err != nil {
			return err
		}
	}
	// NVML numbers only the GPUs that it can open, and a faulty one may recover.
	for _, card := range b.Inventory.Facts.Kernel.Cards {
		if node := b.host.GPU(card.Minor); b.grant.Management && card.Minor >= 0 && !card.Excluded && !slices.Contains(b.Nodes, node) {
			b.Nodes = append(b.Nodes, node)
		}
	}
	return nil
}

// rendersOn is false for MIG devices other than those made for graphics.
func rendersOn(gpu device.GPU) bool {
	return gpu.BusID != "" && (!gpu.MIGEnabled || slices.ContainsFunc(gpu.MIG, func(mig device.MIGDevice) bool {
		return strings.Contains(mig.Profile, "gfx")
	}))
}

func (b *builder) addDRM(busID string) {
	for _, node := range b.host.DRM(busID) {
		if b.Spec.HasUserNamespace() && !b.mayReach(node) {
			b.warn("leaving out %s: the container's user namespace does not map its group %d", node.Path, node.GID)
			continue
		}
		// runc would leave the node in the volume, which is usually the host's /dev/dri.
		if slices.ContainsFunc(b.Spec.Mounts, func(m specs.Mount) bool { return isVolumeOver(m, node.Path) }) {
			b.MountedNodes = append(b.MountedNodes, node)
			continue
		}
		b.Nodes = append(b.Nodes, node)
		b.transient = append(b.transient, node.Path)
		if ocispec.OwnsMount(b.Spec.Mounts, "/dev", "tmpfs") {
			name := path.Base(node.Path)
			b.Image.DRMLinks = append(b.Image.DRMLinks, fmt.Sprintf("pci-%s-%s/%s", busID, strings.TrimRight(name, "D0123456789"), name))
		}
	}
}

func (b *builder) addMIGDevices(gpu device.GPU) error {
	for _, mig := range gpu.MIG {
		for _, name := range kernel.InstanceCapabilities(gpu.Minor, mig.GPUInstance, mig.ComputeInstance) {
			node, err := b.host.Capability(name)
			if err != nil {
				return fmt.Errorf(`MIG device %s has no capability node (%w): see what "nvshim list" shows now`, mig.UUID, err)
			}
			// Compute instances share their GPU instance's node.
			if !slices.Contains(b.Nodes, node) {
				b.Nodes = append(b.Nodes, node)
			}
		}
	}
	return nil
}

// addMIGManagement mounts the host's folder, because such a container needs the
// nodes of instances that do not exist yet.
func (b *builder) addMIGManagement() error {
	var wanted []string
	if b.grant.MIGConfig {
		wanted = append(wanted, kernel.MIGConfig)
	}
	if b.grant.MIGMonitor || b.grant.Management {
		wanted = append(wanted, kernel.MIGMonitor)
	}
	var capabilities []nodes.Node
	for _, name := range wanted {
		node, err := b.host.Capability(name)
		if errors.Is(err, fs.ErrNotExist) {
			if !b.grant.Management {
				b.warn("leaving out the capability %s: the driver has no MIG", name)
			}
			continue
		}
		if err != nil {
			return err
		}
		capabilities = append(capabilities, node)
	}
	if len(capabilities) == 0 {
		return nil
	}
	b.MountedNodes = append(b.MountedNodes, capabilities...)

	b.Nodes = slices.DeleteFunc(b.Nodes, func(node nodes.Node) bool {
		inFolder := path.Dir(node.Path) == nodes.CapsFolder
		if inFolder {
			b.MountedNodes = append(b.MountedNodes, node)
		}
		return inFolder
	})
	minors, err := b.Kernel.InstanceMinors()
	if err != nil {
		return err
	}
	for _, gpu := range b.Nodes {
		for _, minor := range minors[int(gpu.Minor)] {
			if gpu.Major == b.host.Majors.GPU && !slices.ContainsFunc(b.MountedNodes, func(node nodes.Node) bool { return node.Major == b.host.Majors.Caps && node.Minor == minor }) {
				b.MountedNodes = append(b.MountedNodes, nodes.Node{Major: b.host.Majors.Caps, Minor: minor})
			}
		}
	}
	b.Mounts = append(b.Mounts, bind(nodes.CapsFolder, nodes.CapsFolder, "ro", "noexec"))
	return nil
}

func (b *builder) addIMEXChannels() error {
	for _, channel := range b.grant.IMEXChannels {
		node, exists := b.host.IMEXChannel(channel)
		count, counted := b.Kernel.IMEXChannelCount()
		switch {
		case b.Policy.IMEX == IgnoreChannels:
			b.warn(`leaving out the IMEX channels: the imex_channels setting is "ignore"`)
			return nil
		case b.host.Majors.IMEX == 0 || (counted && count == 0):
			return fmt.Errorf("NVIDIA driver %s has no IMEX channels: unset NVIDIA_IMEX_CHANNELS", b.driver.Version)
		case counted && channel >= count:
			return fmt.Errorf("the driver has no IMEX channel %d: use one from 0 to %d, or load the module with a higher NVreg_ImexChannelCount", channel, count-1)
		case !exists && b.Policy.IMEX == ExistingChannels:
			return fmt.Errorf(`IMEX channel %d does not exist: create %s on the host, or change the imex_channels setting to "create"`, channel, node.Path)
		}
		b.Nodes = append(b.Nodes, node)
	}
	return nil
}

// addExtras serves the variables that name the nodes of other modules. A device
// plugin sets them on every node of a cluster, so a missing module is no error.
func (b *builder) addExtras() {
	add := func(wanted bool, variable string, patterns ...string) (added bool) {
		if !wanted {
			return false
		}
		found := b.host.Existing(patterns...)
		if len(found) == 0 {
			b.warn("%s has no effect: the host has no %s", variable, patterns[0])
		}
		b.Nodes = append(b.Nodes, found...)
		return len(found) > 0
	}
	if add(b.grant.GDS, "NVIDIA_GDS", "/dev/nvidia-fs*") {
		b.addIfPresent("/run/udev", "/run/udev")
		b.addIfPresent(path.Join(b.driver.Root, "/etc/cufile.json"), "/etc/cufile.json")
	}
	add(b.grant.MOFED, "NVIDIA_MOFED", "/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm")
	add(b.grant.NVSwitch, "NVIDIA_NVSWITCH", "/dev/nvidia-nvswitch*")
	add(b.grant.GDRCopy, "NVIDIA_GDRCOPY", "/dev/gdrdrv")
}

const worldAccess, groupAccess = 0o006, 0o060

// giveAccess adds the groups of the nodes that not everyone may open.
func (b *builder) giveAccess() error {
	for _, node := range slices.Concat(b.Nodes, b.MountedNodes) {
		// Reading is all that a capability's node is for.
		if node.Mode&worldAccess == worldAccess || node.Major == b.host.Majors.Caps {
			continue
		}
		group := node.GID
		if b.Spec.HasUserNamespace() {
			if !b.mayReach(node) {
				return fmt.Errorf("%s is %d:%d with mode %#o, which shuts out the container's user namespace: make the node world-accessible (NVreg_DeviceFileMode=0666), or map its group",
					node.Path, node.UID, node.GID, uint32(node.Mode))
			}
			group, _ = idInside(b.Spec.Linux.GIDMappings, node.GID)
		}
		switch user := b.Spec.Process.User; {
		case group != 0 && !b.Policy.NoDeviceGroups:
			if !slices.Contains(b.Groups, group) {
				b.Groups = append(b.Groups, group)
			}
		case user.UID != 0 && user.UID != node.UID && user.GID != group && !slices.Contains(user.AdditionalGids, group):
			b.warn("user %d cannot open %s, which is %d:%d with mode %#o", user.UID, node.Path, node.UID, node.GID, uint32(node.Mode))
		}
	}
	return nil
}

// mayReach reports whether anyone in the container's user namespace can open a
// node. There, runc binds the host's own, which keeps its owner.
func (b *builder) mayReach(node nodes.Node) bool {
	_, ownerMapped := idInside(b.Spec.Linux.UIDMappings, node.UID)
	_, groupMapped := idInside(b.Spec.Linux.GIDMappings, node.GID)
	return node.Mode&worldAccess == worldAccess || ownerMapped || (groupMapped && node.Mode&groupAccess == groupAccess)
}

func idInside(mappings []specs.LinuxIDMapping, hostID uint32) (uint32, bool) {
	for _, m := range mappings {
		if hostID >= m.HostID && hostID-m.HostID < m.Size {
			return m.ContainerID + hostID - m.HostID, true
		}
	}
	return 0, false
}
