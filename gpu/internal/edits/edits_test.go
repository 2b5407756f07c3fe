package edits

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request/capability"
)

const gpuMajor, drmMajor, capsMajor = 195, 226, 508

var (
	whole = device.GPU{Index: 0, UUID: "GPU-a", Minor: 2, BusID: "0000:0a:00.0"}
	split = device.GPU{Index: 1, UUID: "GPU-b", Minor: 0, BusID: "0000:0b:00.0", MIGEnabled: true, MIG: []device.MIGDevice{{UUID: "MIG-c", GPUInstance: 1}}}
)

func node(path string, major, minor uint32) host.Node {
	return host.Node{Path: path, Number: ocispec.Number{Major: major, Minor: minor}, NodeAccess: kernel.NodeAccess{Mode: 0o666}}
}

// inputs are all that For and Fit take. A test changes them from the usual ones.
type inputs struct {
	grant  grant.Grant
	driver driver.Driver
	host   host.Snapshot
	policy Policy
	spec   ocispec.Spec
}

// usualInputs grant the first of two GPUs for computing, to a container with an empty spec.
func usualInputs() *inputs {
	render := node("/dev/dri/renderD128", drmMajor, 128)
	render.GID, render.Mode, render.DRMLink = 44, 0o660, "pci-0000:0a:00.0-render/renderD128"
	return &inputs{
		grant:  grant.Grant{GPUs: []device.GPU{whole}, Capabilities: capability.Compute | capability.Utility},
		driver: driver.Driver{Version: "1.2", View: "/view", Files: []driver.File{{Kind: driver.Library, Name: "libcuda.so.1.2", Source: "/host/libcuda.so.1.2"}}},
		host: host.Snapshot{
			Majors:  kernel.Majors{GPU: gpuMajor, UVM: 510, Caps: capsMajor, IMEX: 507},
			Control: node("/dev/nvidiactl", gpuMajor, 255),
			UVM:     []host.Node{node("/dev/nvidia-uvm", 510, 0)},
			Modeset: []host.Node{node("/dev/nvidia-modeset", gpuMajor, 254)},
			GPUs:    map[int]host.Node{0: node("/dev/nvidia0", gpuMajor, 0), 2: node("/dev/nvidia2", gpuMajor, 2)},
			DRM:     map[string][]host.Node{whole.BusID: {render}},
			Capabilities: map[string]host.Node{
				kernel.MIGMonitor:         node(ocispec.CapabilityPath(2), capsMajor, 2),
				"gpu0/mig/gi1/access":     node(ocispec.CapabilityPath(12), capsMajor, 12),
				"gpu0/mig/gi1/ci0/access": node(ocispec.CapabilityPath(13), capsMajor, 13),
			},
			InstanceMinors: map[int][]uint32{0: {12, 13, 14}, 2: {300}},
			IMEX:           host.IMEX{Count: 4, Counted: true, Nodes: map[uint32]host.Node{3: node("/dev/channel3", 507, 3)}},
			Sockets:        map[string]host.Socket{},
		},
	}
}

func (in *inputs) edits() (Edits, error) {
	inv := &inventory.Inventory{Driver: in.driver}
	inv.Facts.Kernel.Cards = []kernel.Card{{BusID: whole.BusID, Minor: whole.Minor}, {BusID: split.BusID, Minor: split.Minor}}
	return For(in.grant, inv, in.host, in.policy)
}

// names returns the file names of the nodes. A node that does not exist yet is given by its numbers.
func names(nodes []host.Node) string {
	var names []string
	for _, n := range nodes {
		if n.Path == "" {
			n.Path = fmt.Sprint(n.Major, ":", n.Minor)
		}
		names = append(names, path.Base(n.Path))
	}
	return strings.Join(names, " ")
}

func destinations(mounts []specs.Mount) []string {
	var paths []string
	for _, m := range mounts {
		paths = append(paths, m.Destination)
	}
	return paths
}

// requireWarning expects one warning that contains part, or none if part is empty.
func requireWarning(t *testing.T, warnings []string, part string) {
	t.Helper()
	if part == "" {
		require.Empty(t, warnings)
		return
	}
	require.Len(t, warnings, 1)
	require.Contains(t, warnings[0], part)
}

func TestWhichNodesAGrantNeeds(t *testing.T) {
	const usual = "nvidiactl nvidia-uvm nvidia2"
	channel := func(number uint32, mode IMEXMode) func(*inputs) {
		return func(in *inputs) { in.grant.IMEXChannels, in.policy.IMEX = []uint32{number}, mode }
	}
	for _, c := range []struct {
		name                    string
		change                  func(*inputs)
		nodes, warning, failure string
	}{
		{name: "computing needs the control and UVM nodes", change: func(*inputs) {}, nodes: usual},
		{name: "the utilities need no UVM", change: func(in *inputs) { in.grant.Capabilities = capability.Utility }, nodes: "nvidiactl nvidia2"},
		{name: "a display needs modeset and DRM", change: func(in *inputs) { in.grant.Capabilities = capability.Display }, nodes: "nvidiactl nvidia-modeset nvidia2 renderD128"},
		{name: "the driver alone has no GPU", change: func(in *inputs) { in.grant.GPUs = nil }, nodes: "nvidiactl nvidia-uvm"},
		{name: "nodes alone are the GPU's", change: func(in *inputs) { in.grant.NodesOnly = true }, nodes: "nvidia2"},
		{
			name: "a MIG device needs its GPU and two capabilities", change: func(in *inputs) { in.grant.GPUs = []device.GPU{split} },
			nodes: "nvidiactl nvidia-uvm nvidia0 nvidia-cap12 nvidia-cap13",
		},
		{
			name: "a MIG device that has just been destroyed fails", failure: "MIG-c has no capability node",
			change: func(in *inputs) { in.grant.GPUs, in.host.Capabilities = []device.GPU{split}, nil },
		},
		{
			name: "management gets the GPUs that NVML does not list", change: func(in *inputs) { in.grant.Management = true },
			nodes: "nvidiactl nvidia-uvm nvidia2 nvidia0 nvidia-cap2",
		},
		{name: "a missing module is only a warning", change: func(in *inputs) { in.grant.GDRCopy = true }, nodes: usual, warning: "NVIDIA_GDRCOPY has no effect"},
		{name: "an IMEX channel is made on request", change: channel(3, CreateChannels), nodes: "channel3 " + usual},
		{name: "a setting can require that it exists", change: channel(3, ExistingChannels), failure: "does not exist"},
		{name: "a setting can ignore it", change: channel(3, IgnoreChannels), nodes: usual, warning: "imex_channels"},
		{name: "the driver limits its number", change: channel(4, CreateChannels), failure: "use one from 0 to 3"},
		{name: "a memory limit needs a kernel that can enforce it", change: func(in *inputs) {
			in.grant.Limits, in.host.NoLimits = []grant.Limit{{}}, errors.New("that needs cgroup v2")
		}, failure: "cannot limit the GPU memory, because that needs cgroup v2"},
	} {
		t.Run(c.name, func(t *testing.T) {
			in := usualInputs()
			c.change(in)
			e, err := in.edits()
			if c.failure != "" {
				require.ErrorContains(t, err, c.failure)
				return
			}
			require.NoError(t, err)
			require.Equal(t, c.nodes, names(e.AllNodes()))
			requireWarning(t, e.Warnings, c.warning)
		})
	}
}

func TestWhichSocketsAreMounted(t *testing.T) {
	for _, c := range []struct {
		name    string
		change  func(*inputs)
		mounted []string
		warning string
	}{
		{name: "each daemon that listens", change: func(*inputs) {}, mounted: []string{persistencedFolder, "/tmp/nvidia-mps"}},
		{name: "not one that a setting omits", change: func(in *inputs) { in.policy.OmittedSockets = []string{"mps"} }, mounted: []string{persistencedFolder}},
		{name: "not one that serves another capability", change: func(in *inputs) { in.grant.Capabilities = capability.Compute }, mounted: []string{"/tmp/nvidia-mps"}},
		{
			name: "not a writable folder of another user", mounted: []string{persistencedFolder}, warning: "does not belong to root",
			change: func(in *inputs) { in.host.Sockets["/tmp/nvidia-mps/control"] = host.Socket{Folder: "/tmp/nvidia-mps"} },
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			in := usualInputs()
			in.host.Sockets["/run/nvidia-persistenced/socket"] = host.Socket{Folder: "/run/nvidia-persistenced"}
			in.host.Sockets["/tmp/nvidia-mps/control"] = host.Socket{Folder: "/tmp/nvidia-mps", OwnedByRoot: true}
			c.change(in)
			e, err := in.edits()
			require.NoError(t, err)
			require.Equal(t, c.mounted, destinations(e.OptionalMounts))
			requireWarning(t, e.Warnings, c.warning)
		})
	}
}

func TestWithoutAViewFilesAreMountedOnATmpfs(t *testing.T) {
	in := usualInputs()
	in.driver.View = ""
	e, err := in.edits()
	require.NoError(t, err)
	require.Len(t, e.Mounts, 2)
	require.Equal(t, "tmpfs", e.Mounts[0].Type)
	require.Equal(t, specs.Mount{
		Destination: "/usr/lib/nvidia-host/lib/libcuda.so.1.2", Type: "bind", Source: "/host/libcuda.so.1.2",
		Options: []string{"bind", "nosuid", "private", "ro", "nodev"},
	}, e.Mounts[1])
	require.True(t, e.Image.FillFolder)
}
