package edits

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request/capability"
)

func (in *inputs) fit(t *testing.T) (Container, error) {
	t.Helper()
	e, err := in.edits()
	require.NoError(t, err)
	return e.Fit(&in.spec)
}

// has puts nodes and their rules in the spec.
func (in *inputs) has(nodes ...host.Node) {
	for _, n := range nodes {
		major, minor := int64(n.Major), int64(n.Minor)
		in.spec.Linux.Devices = append(in.spec.Linux.Devices, specs.LinuxDevice{Path: n.Path, Type: "c", Major: major, Minor: minor})
		in.spec.Linux.Resources.Devices = append(in.spec.Linux.Resources.Devices, specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: &major, Minor: &minor})
	}
}

func (in *inputs) hasVolume(destination string, options ...string) {
	in.spec.Mounts = append(in.spec.Mounts, specs.Mount{Destination: destination, Type: "bind", Options: options})
}

// mapsGroup gives the container a user namespace in which the host's group has the id 5.
func (in *inputs) mapsGroup(group uint32) {
	in.spec.Linux.Namespaces = []specs.LinuxNamespace{{Type: specs.UserNamespace}}
	in.spec.Linux.GIDMappings = []specs.LinuxIDMapping{{ContainerID: 5, HostID: group, Size: 1}}
}

func TestOtherGPUsAreRemovedOnlyFromAnAllocation(t *testing.T) {
	other := kernel.CardFolder(whole.BusID)
	for _, c := range []struct {
		name                  string
		exclusive, privileged bool
		removed               []ocispec.Number
		masked                []string
	}{
		{name: "a container keeps the GPU that its operator added"},
		{
			name: "a pod loses its node, its DRM node and other MIG devices", exclusive: true, masked: []string{other},
			removed: []ocispec.Number{{Major: gpuMajor, Minor: 2}, {Major: drmMajor, Minor: 128}, {Major: capsMajor, Minor: 14}},
		},
		{name: "a privileged pod keeps all", exclusive: true, privileged: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			in := usualInputs()
			in.grant.GPUs, in.grant.Exclusive = []device.GPU{split}, c.exclusive
			in.has(in.host.GPUs[2], in.host.DRM[whole.BusID][0], node(ocispec.CapabilityPath(14), capsMajor, 14))
			in.has(in.host.Control, in.host.Capabilities["gpu0/mig/gi1/access"], node("/dev/dri/card9", drmMajor, 9))
			if c.privileged {
				in.spec.Linux.Resources.Devices = append(in.spec.Linux.Resources.Devices, specs.LinuxDeviceCgroup{Allow: true, Access: "rwm"})
			}
			fitted, err := in.fit(t)
			require.NoError(t, err)
			require.Equal(t, c.removed, fitted.Removed)
			require.Equal(t, c.masked, fitted.MaskedPaths)
		})
	}
}

func TestASpecThatHasTheRightNodesNeedsNoEdit(t *testing.T) {
	in := usualInputs()
	in.grant.NodesOnly, in.grant.Exclusive, in.grant.Capabilities = true, true, capability.All
	in.has(in.host.GPUs[2])
	fitted, err := in.fit(t)
	require.NoError(t, err)
	require.Zero(t, fitted)
}

func TestAMIGManagerGetsRulesForTheFutureInstancesOfItsOwnGPUs(t *testing.T) {
	in := usualInputs()
	in.grant.GPUs, in.grant.MIGMonitor = []device.GPU{split}, true
	fitted, err := in.fit(t)
	require.NoError(t, err)
	require.Equal(t, "nvidiactl nvidia-uvm nvidia0", names(fitted.Nodes))
	require.Equal(t, "nvidia-cap2 nvidia-cap12 nvidia-cap13 508:14", names(fitted.MountedNodes))
	require.Equal(t, []string{driver.Folder, ocispec.CapabilityFolder}, destinations(fitted.Mounts))
}

func TestANodeThatOnlyAGroupMayOpen(t *testing.T) {
	const both = "nvidiactl nvidia2 renderD128"
	for _, c := range []struct {
		name                    string
		change                  func(*inputs)
		groups                  []uint32
		nodes, warning, failure string
	}{
		{name: "adds that group", change: func(*inputs) {}, nodes: both, groups: []uint32{44}},
		{name: "adds the group's id in a user namespace", change: func(in *inputs) { in.mapsGroup(44) }, nodes: both, groups: []uint32{5}},
		{name: "is left out if it is optional and not mapped", change: func(in *inputs) { in.mapsGroup(99) }, nodes: "nvidiactl nvidia2", warning: "does not map its group 44"},
		{
			name: "fails if it is required and not mapped", failure: "shuts out the container's user namespace",
			change: func(in *inputs) { in.mapsGroup(99); in.host.Control.Mode = 0o660 },
		},
		{
			name: "is only warned of if a setting forbids groups", nodes: both, warning: "user 1000 cannot open /dev/dri/renderD128",
			change: func(in *inputs) { in.policy.NoDeviceGroups, in.spec.Process.User.UID = true, 1000 },
		},
		{name: "is not made inside a volume", change: func(in *inputs) { in.hasVolume("/dev/dri") }, nodes: "nvidiactl nvidia2", groups: []uint32{44}},
	} {
		t.Run(c.name, func(t *testing.T) {
			in := usualInputs()
			in.grant.Capabilities = capability.Graphics
			c.change(in)
			fitted, err := in.fit(t)
			if c.failure != "" {
				require.ErrorContains(t, err, c.failure)
				return
			}
			require.NoError(t, err)
			require.Equal(t, c.nodes, names(fitted.Nodes))
			require.Equal(t, c.groups, fitted.Groups)
			requireWarning(t, fitted.Warnings, c.warning)
		})
	}
}

func TestVolumesInTheWayOfMounts(t *testing.T) {
	const mps = "/tmp/nvidia-mps"
	for _, c := range []struct {
		name, volume, option string
		mounted              []string
		warning, failure     string
	}{
		{name: "a scratch volume at /tmp is none", volume: "/tmp", mounted: []string{driver.Folder, persistencedFolder, mps}},
		{name: "a shared one would pass the mount to the host", volume: "/tmp", option: "rshared", mounted: []string{driver.Folder, persistencedFolder}, warning: mps},
		{name: "/run stands for /var/run", volume: "/run", mounted: []string{driver.Folder, mps}, warning: persistencedFolder},
		{name: "the driver cannot go in a read-only volume", volume: "/usr", option: "ro", failure: `inside the "ro" volume at /usr`},
	} {
		t.Run(c.name, func(t *testing.T) {
			in := usualInputs()
			for _, socket := range []string{"/run/nvidia-persistenced/socket", mps + "/control"} {
				in.host.Sockets[socket] = host.Socket{Folder: "/folder", OwnedByRoot: true}
			}
			in.hasVolume(c.volume, c.option)
			fitted, err := in.fit(t)
			if c.failure != "" {
				require.ErrorContains(t, err, c.failure)
				return
			}
			require.NoError(t, err)
			require.Equal(t, c.mounted, destinations(fitted.Mounts))
			requireWarning(t, fitted.Warnings, c.warning)
		})
	}
}

func TestTheHookWritesOnlyToFilesystemsOfTheContainersOwn(t *testing.T) {
	in := usualInputs()
	in.grant.Capabilities = capability.Graphics
	in.spec.Mounts = []specs.Mount{{Destination: "/dev", Type: "tmpfs"}, {Destination: "/proc", Type: "proc"}}
	fitted, err := in.fit(t)
	require.NoError(t, err)
	require.True(t, fitted.Image.CoverParams)
	require.Len(t, fitted.Image.DRMLinks, 1)

	in.hasVolume("/dev")
	in.hasVolume("/proc")
	fitted, err = in.fit(t)
	require.NoError(t, err)
	require.False(t, fitted.Image.CoverParams)
	require.Empty(t, fitted.Image.DRMLinks)
}

func TestAUserNamespaceDoesWithoutAClosedNodeForDisplays(t *testing.T) {
	in := usualInputs()
	modeset := node(host.ModesetPath, gpuMajor, 254)
	modeset.Mode = 0o600
	in.host.Modeset, in.grant.Capabilities = []host.Node{modeset}, capability.Display
	in.mapsGroup(44)
	fitted, err := in.fit(t)
	require.NoError(t, err)
	require.NotContains(t, fitted.Nodes, modeset)
	require.Contains(t, fitted.Warnings[len(fitted.Warnings)-1], "leaving out "+host.ModesetPath)
}
