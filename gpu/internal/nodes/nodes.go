// Package nodes names the device nodes that GPUs need and keeps them present
// on the host.
package nodes

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/kernel"
)

const (
	controlMinor  = 255
	modesetMinor  = 254
	uvmMinor      = 0
	uvmToolsMinor = 1

	// CapsFolder holds the nodes of MIG's capabilities.
	CapsFolder = "/dev/nvidia-caps"
	// IMEXFolder holds the nodes of IMEX channels.
	IMEXFolder = "/dev/nvidia-caps-imex-channels"
)

// Node is a character device. Its Path is the same on the host and in a
// container.
type Node struct {
	Path         string
	Major, Minor uint32
	kernel.NodeAccess
	// Optional nodes belong to a module that may go at any time. They are never
	// created, and a container can do without them.
	Optional bool
}

// Host knows the driver's device numbers of one moment.
//
// A node's owner and mode are those that it has on the host, or the module's
// defaults where it is missing.
type Host struct {
	Majors   kernel.Majors
	kernel   kernel.Root
	roots    []string // whose dev folders may have a node
	defaults kernel.NodeAccess
}

// ReadHost takes the root that the driver is installed under, since a driver
// container makes its nodes there.
func ReadHost(root kernel.Root, driverRoot string) (host Host, err error) {
	host = Host{kernel: root, roots: slices.Compact([]string{string(root), driverRoot})}
	if host.Majors, err = root.Majors(); err != nil {
		return Host{}, err
	}
	if host.Majors.UVM == 0 {
		return Host{}, errors.New("the nvidia-uvm kernel module was unloaded while the container started: try again")
	}
	host.defaults, err = root.NodeAccess()
	return host, err
}

// find returns the node that exists at path.
func (h Host) find(path string) (Node, bool) {
	for _, root := range h.roots {
		if stat, ok := statDevice(filepath.Join(root, path)); ok {
			access := kernel.NodeAccess{UID: stat.Uid, GID: stat.Gid, Mode: fs.FileMode(stat.Mode).Perm()}
			return Node{Path: path, Major: unix.Major(stat.Rdev), Minor: unix.Minor(stat.Rdev), NodeAccess: access}, true
		}
	}
	return Node{}, false
}

func (h Host) node(path string, major, minor uint32, fallback kernel.NodeAccess) Node {
	node := Node{Path: path, Major: major, Minor: minor, NodeAccess: fallback}
	if present, ok := h.find(path); ok {
		node.NodeAccess = present.NodeAccess
	}
	return node
}

// Control returns the node that every user of the driver opens.
func (h Host) Control() Node {
	return h.node("/dev/nvidiactl", h.Majors.GPU, controlMinor, h.defaults)
}

// UVM returns the nodes that CUDA needs. The nvidia module's parameters do not apply to
// them: nvidia-modprobe makes them for everyone, and so do we.
func (h Host) UVM() []Node {
	everyone := kernel.NodeAccess{Mode: 0o666}
	return []Node{
		h.node("/dev/nvidia-uvm", h.Majors.UVM, uvmMinor, everyone),
		h.node("/dev/nvidia-uvm-tools", h.Majors.UVM, uvmToolsMinor, everyone),
	}
}

// Modeset returns the node for displays, if its module is loaded.
func (h Host) Modeset() []Node {
	if !h.kernel.ModesetLoaded() {
		return nil
	}
	return []Node{h.node("/dev/nvidia-modeset", h.Majors.GPU, modesetMinor, h.defaults)}
}

// GPU returns the node of the GPU with the given minor.
func (h Host) GPU(minor int) Node {
	return h.node(fmt.Sprintf("/dev/nvidia%d", minor), h.Majors.GPU, uint32(minor), h.defaults)
}

// DRM returns the nodes that a GPU has in /dev/dri.
func (h Host) DRM(busID string) []Node {
	var nodes []Node
	for _, name := range h.kernel.DRMNames(busID) {
		if node, ok := h.find("/dev/dri/" + name); ok {
			node.Optional = true
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// Capability returns the node of a live MIG capability.
func (h Host) Capability(name string) (Node, error) {
	minor, mode, err := h.kernel.Capability(name)
	if err != nil {
		return Node{}, err
	}
	if h.Majors.Caps == 0 {
		return Node{}, errors.New("/proc/devices does not list nvidia-caps")
	}
	return h.node(fmt.Sprintf("%s/nvidia-cap%d", CapsFolder, minor), h.Majors.Caps, minor, kernel.NodeAccess{Mode: mode}), nil
}

// IMEXChannel returns a channel's node, and whether the host has it yet.
func (h Host) IMEXChannel(channel uint32) (node Node, exists bool) {
	node = h.node(fmt.Sprintf("%s/channel%d", IMEXFolder, channel), h.Majors.IMEX, channel, h.defaults)
	_, exists = h.find(node.Path)
	return node, exists
}

// Existing returns the nodes that match the patterns.
func (h Host) Existing(patterns ...string) []Node {
	var paths []string
	for _, root := range h.roots {
		for _, pattern := range patterns {
			matches, _ := filepath.Glob(filepath.Join(root, pattern))
			for _, match := range matches {
				paths = append(paths, filepath.Join("/", strings.TrimPrefix(match, filepath.Clean(root))))
			}
		}
	}
	slices.Sort(paths)
	var nodes []Node
	for _, path := range slices.Compact(paths) {
		if node, ok := h.find(path); ok {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

func statDevice(path string) (stat unix.Stat_t, ok bool) {
	err := unix.Stat(path, &stat)
	return stat, err == nil && stat.Mode&unix.S_IFMT == unix.S_IFCHR
}
