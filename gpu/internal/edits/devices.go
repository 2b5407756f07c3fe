package edits

import (
	"slices"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/request"
	"nvshim/gpu/internal/request/capability"
	"nvshim/internal/problem"
)

func (e *Edits) addDevices() error {
	for _, d := range device.All(e.grant.GPUs) {
		gpu, available := e.host.GPUs[d.GPU.Minor]
		if !available {
			return device.Withheld(device.NodePath(d.GPU.Minor))
		}
		nodes := []host.Node{gpu}
		if e.grant.Capabilities.Any(capability.Graphics|capability.Display) && canRender(d) {
			nodes = append(nodes, e.host.DRM[d.GPU.BusID]...)
		}
		for _, name := range instanceCapabilities(d) {
			if path, withheld := e.host.WithheldCapabilities[name]; withheld {
				return device.Withheld(path)
			}
			node, exists := e.host.Capabilities[name]
			if !exists {
				return problem.Causef("MIG device %s has no capability node %s", d.UUID(), name).Remedyf(`see what "nvshim list" shows now`)
			}
			nodes = append(nodes, node)
		}
		e.Devices = append(e.Devices, ForDevice{Device: d, Nodes: nodes})
	}
	return nil
}

// canRender is false in MIG mode, except for the MIG devices that were made for graphics.
func canRender(d device.Device) bool {
	if d.MIG != nil {
		return strings.Contains(d.MIG.Profile, "gfx")
	}
	return !d.GPU.MIGEnabled
}

// instanceCapabilities returns nothing for a whole GPU.
func instanceCapabilities(d device.Device) []string {
	if d.MIG == nil {
		return nil
	}
	return kernel.InstanceCapabilities(d.GPU.Minor, d.MIG.GPUInstance, d.MIG.ComputeInstance)
}

func managementCapabilities(granted grant.Grant) []string {
	var names []string
	if granted.MIGConfig {
		names = append(names, kernel.MIGConfig)
	}
	if granted.MIGMonitor || granted.Management {
		names = append(names, kernel.MIGMonitor)
	}
	return names
}

func (e *Edits) addCommonNodes() {
	e.Nodes = append(e.Nodes, e.host.Control)
	if e.grant.Capabilities.Any(capability.Compute | capability.Video) {
		e.Nodes = append(e.Nodes, e.host.UVM...)
	}
	if e.grant.Capabilities.Any(capability.Display) {
		e.Nodes = append(e.Nodes, e.host.Modeset...)
		if slices.Contains(e.host.Withheld, host.ModesetPath) {
			e.warn("leaving out the node that displays need: %s", device.Withheld(host.ModesetPath).Cause)
		}
	}
	// A management container gets the faulty GPUs too. They may recover, and NVML numbers only
	// the GPUs that it can open.
	for _, card := range e.cards {
		if node, available := e.host.GPUs[card.Minor]; e.grant.Management && available && !card.Excluded {
			e.Nodes = append(e.Nodes, node)
		}
	}
	for _, name := range managementCapabilities(e.grant) {
		node, exists := e.host.Capabilities[name]
		path, withheld := e.host.WithheldCapabilities[name]
		switch {
		case exists:
			e.Nodes = append(e.Nodes, node)
		case withheld:
			e.warn("leaving out the capability %s: %s", name, device.Withheld(path).Cause)
		case !e.grant.Management:
			e.warn("leaving out the capability %s: the driver has no MIG", name)
		}
	}
	// A device plugin sets these variables on every node of a cluster, so a missing module is
	// not an error.
	for _, module := range otherModules(e.grant) {
		before := len(e.Nodes)
		for _, pattern := range module.patterns {
			e.Nodes = append(e.Nodes, e.host.Matches[pattern]...)
		}
		if len(e.Nodes) == before {
			e.warn("%s has no effect: the host has no %s", module.variable, module.patterns[0])
		}
	}
}

// otherModule is a kernel module whose nodes a variable asks for.
type otherModule struct {
	granted  bool
	variable string
	patterns []string
}

const gdsNodes = "/dev/nvidia-fs*"

// otherModules returns the modules that are granted.
func otherModules(granted grant.Grant) []otherModule {
	return slices.DeleteFunc([]otherModule{
		{granted.GDS, "NVIDIA_GDS", []string{gdsNodes}},
		{granted.MOFED, "NVIDIA_MOFED", []string{"/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm"}},
		{granted.NVSwitch, "NVIDIA_NVSWITCH", []string{"/dev/nvidia-nvswitch*"}},
		{granted.GDRCopy, "NVIDIA_GDRCOPY", []string{"/dev/gdrdrv"}},
	}, func(module otherModule) bool { return !module.granted })
}

func (e *Edits) addIMEXChannels(driverVersion string) error {
	imex := e.host.IMEX
	for _, channel := range e.grant.IMEXChannels {
		node, available := imex.Nodes[channel]
		switch {
		case e.policy.IMEX == IgnoreChannels:
			e.warn(`leaving out the IMEX channels: the imex_channels setting is "ignore"`)
			return nil
		case e.host.Majors.IMEX == 0 || (imex.Counted && imex.Count == 0):
			return problem.Causef("NVIDIA driver %s has no IMEX channels", driverVersion).Remedyf("unset %s", request.IMEXVariable)
		case imex.Counted && channel >= imex.Count:
			return problem.Invalidf("the driver has no IMEX channel %d", channel).
				Remedyf("use one from 0 to %d, or load the module with a higher NVreg_ImexChannelCount", imex.Count-1)
		case !available:
			return device.Withheld(host.IMEXPath(channel))
		case !imex.Exists[channel] && e.policy.IMEX == ExistingChannels:
			return problem.Causef("IMEX channel %d does not exist", channel).
				Remedyf(`create %s on the host, or change the imex_channels setting to "create"`, node.Path)
		}
		e.Nodes = append(e.Nodes, node)
	}
	return nil
}

func drmLinks(nodes []host.Node) []string {
	var links []string
	for _, node := range nodes {
		if node.DRMLink != "" {
			links = append(links, node.DRMLink)
		}
	}
	return links
}

const worldAccess, groupAccess = 0o006, 0o060

// needsGroup reports whether only a node's owner and group may use it.
func (e Edits) needsGroup(node host.Node) bool {
	// The node of a MIG capability is only ever read.
	return node.Mode&worldAccess != worldAccess && node.Major != e.host.Majors.Caps
}

// Groups returns the groups that a process must join in order to open the nodes. They are the
// host's ids, which hold outside a user namespace.
func (e Edits) Groups(nodes []host.Node) []uint32 {
	var groups []uint32
	for _, node := range nodes {
		if e.needsGroup(node) && node.GID != 0 && !e.policy.NoDeviceGroups {
			groups = appendNew(groups, node.GID)
		}
	}
	return groups
}
