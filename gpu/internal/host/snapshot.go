// Package host reads, once for each container or file, the state of the host that edits depend
// on and that no inventory can store: device numbers, nodes and sockets. It also creates the
// nodes that the host lacks. The packages below this one each read one part of the host.
package host

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

const (
	controlMinor  = 255
	modesetMinor  = 254
	uvmMinor      = 0
	uvmToolsMinor = 1

	controlPath = "/dev/nvidiactl"
	// ModesetPath is the path of the node for displays.
	ModesetPath = "/dev/nvidia-modeset"
)

// IMEXPath returns the path of an IMEX channel's node.
func IMEXPath(channel uint32) string {
	return fmt.Sprint("/dev/nvidia-caps-imex-channels/channel", channel)
}

// Scope says what to read besides the nodes that every GPU container needs.
type Scope struct {
	// DriverRoot is searched too, because a driver container makes its nodes and sockets there.
	DriverRoot string
	// Cards are the GPUs whose nodes to read.
	Cards []kernel.Card
	// Capabilities are the names of MIG capabilities.
	Capabilities []string
	// InstanceMinors asks for the Snapshot's field of that name.
	InstanceMinors bool
	IMEXChannels   []uint32
	// NodePatterns are globs for the nodes of other kernel modules.
	NodePatterns []string
	// Sockets are the usual paths of daemons' sockets.
	Sockets []string
	// Files are paths that may or may not exist.
	Files []string
	// Limits asks for the Snapshot's NoLimits.
	Limits bool
}

// Snapshot is the host at one moment. A node has the owner and mode that it has on the host. If
// the host lacks the node, it has those that the driver would give it.
type Snapshot struct {
	Majors kernel.Majors
	// NoLimits says why the kernel cannot limit GPU memory. It is nil if the kernel can, or if the
	// Scope did not ask.
	NoLimits error
	// Withheld holds the paths of the nodes that the host lacks and that nothing may create, as
	// kernel.Root.MayCreateNodes explains. The other fields leave those nodes out.
	Withheld []string

	// Control is /dev/nvidiactl, which every user of the driver opens.
	Control Node
	// UVM holds the nodes that CUDA needs.
	UVM []Node
	// Modeset holds the node for displays, if its module is loaded.
	Modeset []Node
	// GPUs is keyed by minor, and DRM by bus id.
	GPUs map[int]Node
	DRM  map[string][]Node

	// Capabilities holds those of the Scope that exist now.
	Capabilities map[string]Node
	// WithheldCapabilities maps the name of each capability whose node is withheld to its path.
	WithheldCapabilities map[string]string
	// InstanceMinors holds, by GPU minor, the minors of all MIG instances that could ever exist.
	InstanceMinors map[int][]uint32
	IMEX           IMEX

	// Matches holds the nodes that match each of the NodePatterns.
	Matches map[string][]Node
	// Sockets holds those of the Scope that exist now.
	Sockets map[string]Socket
	// Exists is true for each of the Files that exists now.
	Exists map[string]bool
}

// IMEX describes the driver's IMEX channels.
type IMEX struct {
	// Count is the number of channels. It is meaningful only if Counted is set.
	Count   uint32
	Counted bool
	// Nodes has each channel of the Scope that is not withheld, and Exists says whether the host
	// has that node yet.
	Nodes  map[uint32]Node
	Exists map[uint32]bool
}

// Socket tells where a daemon listens.
type Socket struct {
	// Folder is the host's folder that holds the socket.
	Folder string
	// OwnedByRoot is set if Folder belongs to root, and is not a link.
	OwnedByRoot bool
}

// ForCUDA returns the nodes that CUDA needs in order to use every GPU of the snapshot.
func (s Snapshot) ForCUDA() []Node {
	nodes := append([]Node{s.Control}, s.UVM...)
	for _, minor := range slices.Sorted(maps.Keys(s.GPUs)) {
		nodes = append(nodes, s.GPUs[minor])
	}
	return nodes
}

// Read takes a snapshot of the host whose /proc, /sys, /dev and /run are under root.
func Read(root kernel.Root, scope Scope) (Snapshot, error) {
	majors, err := root.Majors()
	if err != nil {
		return Snapshot{}, err
	}
	if majors.UVM == 0 {
		return Snapshot{}, problem.Causef("the nvidia-uvm kernel module was unloaded while the container started").Remedyf("try again")
	}
	access, err := root.NodeAccess()
	if err != nil {
		return Snapshot{}, err
	}
	r := reader{
		root: root, roots: slices.Compact([]string{string(root), filepath.Join(string(root), scope.DriverRoot)}),
		defaults: access, mayCreate: sync.OnceValue(root.MayCreateNodes),
	}
	s := Snapshot{Majors: majors}
	if scope.Limits {
		_, s.NoLimits = root.MemoryController()
	}
	r.readGPUs(&s, scope.Cards)
	if slices.Contains(s.Withheld, controlPath) {
		return Snapshot{}, device.Withheld(controlPath)
	}
	r.readIMEX(&s, scope.IMEXChannels)
	r.readFiles(&s, scope)
	err = r.readMIG(&s, scope)
	return s, err
}

type reader struct {
	root kernel.Root
	// roots are the host's root and the driver's. Either may have a node or a socket.
	roots    []string
	defaults kernel.NodeAccess
	// mayCreate is kernel.Root.MayCreateNodes, which it calls at most once.
	mayCreate func() bool
}

func (r reader) readGPUs(s *Snapshot, cards []kernel.Card) {
	// The nvidia module's parameters do not apply to the UVM nodes. nvidia-modprobe makes them
	// for everyone, and so do we.
	everyone := kernel.NodeAccess{Mode: 0o666}
	uvm, _ := r.node("/dev/nvidia-uvm", s.Majors.UVM, uvmMinor, everyone)
	uvmTools, _ := r.node("/dev/nvidia-uvm-tools", s.Majors.UVM, uvmToolsMinor, everyone)
	s.UVM = []Node{uvm, uvmTools}
	s.Control, _ = r.moduleNode(s, controlPath, s.Majors.GPU, controlMinor)
	if r.root.ModesetLoaded() {
		if node, available := r.moduleNode(s, ModesetPath, s.Majors.GPU, modesetMinor); available {
			s.Modeset = []Node{node}
		}
	}
	s.GPUs, s.DRM = map[int]Node{}, map[string][]Node{}
	for _, card := range cards {
		if card.Minor < 0 {
			continue
		}
		if node, available := r.moduleNode(s, device.NodePath(card.Minor), s.Majors.GPU, uint32(card.Minor)); available {
			s.GPUs[card.Minor] = node
		}
		for _, name := range r.root.DRMNames(card.BusID) {
			if node, found := r.find("/dev/dri/" + name); found {
				node.DRMLink = fmt.Sprintf("pci-%s-%s/%s", card.BusID, strings.TrimRight(name, "D0123456789"), name)
				s.DRM[card.BusID] = append(s.DRM[card.BusID], node)
			}
		}
	}
}

func (r reader) readMIG(s *Snapshot, scope Scope) (err error) {
	s.Capabilities, s.WithheldCapabilities = map[string]Node{}, map[string]string{}
	for _, name := range scope.Capabilities {
		minor, mode, err := r.root.Capability(name)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			continue
		case err != nil:
			return err
		case s.Majors.Caps == 0:
			return problem.Causef("/proc/devices does not list nvidia-caps").Remedyf("reload the nvidia kernel module")
		}
		node, exists := r.node(ocispec.CapabilityPath(minor), s.Majors.Caps, minor, kernel.NodeAccess{Mode: mode})
		if exists || r.root.MayCreateCapability(name) {
			s.Capabilities[name] = node
		} else {
			s.Withheld, s.WithheldCapabilities[name] = append(s.Withheld, node.Path), node.Path
		}
	}
	if scope.InstanceMinors {
		s.InstanceMinors, err = r.root.InstanceMinors()
	}
	return err
}

func (r reader) readIMEX(s *Snapshot, channels []uint32) {
	if len(channels) == 0 {
		return
	}
	s.IMEX = IMEX{Nodes: map[uint32]Node{}, Exists: map[uint32]bool{}}
	s.IMEX.Count, s.IMEX.Counted = r.root.IMEXChannelCount()
	for _, channel := range channels {
		if node, available := r.moduleNode(s, IMEXPath(channel), s.Majors.IMEX, channel); available {
			s.IMEX.Nodes[channel] = node
			_, s.IMEX.Exists[channel] = r.find(node.Path)
		}
	}
}

func (r reader) readFiles(s *Snapshot, scope Scope) {
	s.Matches, s.Sockets, s.Exists = map[string][]Node{}, map[string]Socket{}, map[string]bool{}
	for _, pattern := range scope.NodePatterns {
		s.Matches[pattern] = r.glob(pattern)
	}
	for _, socket := range scope.Sockets {
		// The driver's root comes last, so that a driver container's socket wins.
		for _, root := range r.roots {
			var file, folder unix.Stat_t
			path := filepath.Join(root, socket)
			if unix.Lstat(path, &file) == nil && file.Mode&unix.S_IFMT == unix.S_IFSOCK && unix.Lstat(filepath.Dir(path), &folder) == nil {
				s.Sockets[socket] = Socket{Folder: filepath.Dir(path), OwnedByRoot: folder.Mode&unix.S_IFMT == unix.S_IFDIR && folder.Uid == 0}
			}
		}
	}
	for _, file := range scope.Files {
		s.Exists[file] = AllExist(filepath.Join(string(r.root), file))
	}
}

// AllExist reports whether every path leads to something.
func AllExist(paths ...string) bool {
	return !slices.ContainsFunc(paths, func(path string) bool {
		_, err := os.Stat(path)
		return err != nil
	})
}

// find returns the node that exists at path.
func (r reader) find(path string) (Node, bool) {
	for _, root := range r.roots {
		if stat, ok := statDevice(filepath.Join(root, path)); ok {
			return Node{
				Path:       path,
				Number:     ocispec.Number{Major: unix.Major(stat.Rdev), Minor: unix.Minor(stat.Rdev)},
				NodeAccess: kernel.NodeAccess{UID: stat.Uid, GID: stat.Gid, Mode: fs.FileMode(stat.Mode).Perm()},
				existed:    root == string(r.root),
			}, true
		}
	}
	return Node{}, false
}

// node describes a device, and reports whether its node exists. If the node at path has stale
// numbers, only its owner and mode are taken.
func (r reader) node(path string, major, minor uint32, access kernel.NodeAccess) (node Node, exists bool) {
	number := ocispec.Number{Major: major, Minor: minor}
	present, found := r.find(path)
	if found && present.Number == number {
		return present, true
	}
	if found {
		access = present.NodeAccess
	}
	return Node{Path: path, Number: number, NodeAccess: access}, false
}

// moduleNode describes a device whose node follows the nvidia module's parameters. If the node
// is withheld, moduleNode records that in s and returns false.
func (r reader) moduleNode(s *Snapshot, path string, major, minor uint32) (node Node, available bool) {
	node, exists := r.node(path, major, minor, r.defaults)
	if !exists && !r.mayCreate() {
		s.Withheld = append(s.Withheld, path)
		return Node{}, false
	}
	return node, true
}

func (r reader) glob(pattern string) []Node {
	var names []string
	for _, root := range r.roots {
		matches, _ := fs.Glob(os.DirFS(root), strings.TrimPrefix(pattern, "/"))
		names = append(names, matches...)
	}
	slices.Sort(names)
	var nodes []Node
	for _, name := range slices.Compact(names) {
		if node, found := r.find("/" + name); found {
			nodes = append(nodes, node)
		}
	}
	return nodes
}
