package edits

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

// Container holds all changes to the spec of one container.
type Container struct {
	// Removed are the devices that lose their nodes and their rules.
	Removed []ocispec.Number
	// Each of the Nodes becomes a device and a cgroup rule. A rule that is in the spec survives
	// resource updates and systemd reloads.
	Nodes []host.Node
	// MountedNodes arrive inside a mount, so they need only their rule. Those without a Path
	// do not exist yet.
	MountedNodes []host.Node
	Mounts       []specs.Mount
	MaskedPaths  []string
	// Groups are added to the container's user.
	Groups []uint32
	// Env holds entries of the form KEY=value. Each replaces the entries with its key.
	Env []string
	// Image is what the first of the Prestart hooks does. Fit leaves it to the caller to make
	// the hooks, because they name programs and files on the host.
	Image    hookargs.Plan
	Prestart []specs.Hook

	Warnings []string
	// Transient are the host's paths in these edits that may vanish at any time. runc fails if
	// one has.
	Transient []string
}

// AllNodes returns the Nodes and the MountedNodes.
func (c Container) AllNodes() []host.Node {
	return slices.Concat(c.Nodes, c.MountedNodes)
}

// fitter adapts edits to one spec.
type fitter struct {
	edits Edits
	spec  *ocispec.Spec
	Container
}

// Fit adapts the edits to a container's volumes, its user namespace and the devices that it has
// already. The result is empty for a container that needs only nodes, and has the right ones.
func (e Edits) Fit(spec *ocispec.Spec) (Container, error) {
	f := fitter{edits: e, spec: spec, Container: Container{Mounts: slices.Clone(e.Mounts), Image: e.Image, Warnings: slices.Clone(e.Warnings)}}
	f.placeNodes()
	f.removeOtherGPUs()
	if e.grant.NodesOnly {
		named := spec.NamedDevices()
		missing := slices.ContainsFunc(f.Nodes, func(n host.Node) bool { return n.DRMLink == "" && !slices.Contains(named, n.Number) })
		if !missing && len(f.Removed) == 0 {
			return Container{}, nil
		}
		err := f.joinGroups()
		return f.Container, err
	}
	if err := cmp.Or(f.checkDriverFolder(), f.joinGroups()); err != nil {
		return Container{}, err
	}
	f.addOptionalMounts()
	f.maskOtherGPUs()
	f.Image.NamedManifests = driver.NamedManifests(spec.Process.Env.Get)
	f.Image.DRMLinks = nil
	if ocispec.OwnsMount(spec.Mounts, "/dev", "tmpfs") {
		f.Image.DRMLinks = drmLinks(f.Nodes)
	}
	if ocispec.OwnsMount(spec.Mounts, "/proc", "proc") {
		f.Image.CoverParams, f.Image.MountLabel = true, spec.Linux.MountLabel
	}
	return f.Container, nil
}

func (f *fitter) warn(format string, args ...any) {
	f.Warnings = append(f.Warnings, fmt.Sprintf(format, args...))
}

// placeNodes sorts the nodes into those that runc makes and those that come with a mount.
func (f *fitter) placeNodes() {
	snapshot := f.edits.host
	// A container that manages MIG needs the nodes of instances that do not exist yet. So it
	// gets the host's folder, and a rule for each instance that its GPUs could ever have.
	managesMIG := slices.ContainsFunc(managementCapabilities(f.edits.grant), func(name string) bool { return snapshot.Capabilities[name].Path != "" })
	for _, node := range f.edits.AllNodes() {
		isDRM := node.DRMLink != ""
		switch {
		case node.IsOptional() && f.spec.HasUserNamespace() && !f.mayReach(node):
			f.warn("leaving out %s: the container's user namespace does not map its group %d", node.Path, node.GID)
		// runc would make the node inside the volume, which is usually the host's /dev/dri.
		case isDRM && slices.ContainsFunc(f.spec.Mounts, func(m specs.Mount) bool { return ocispec.IsVolumeOver(m, node.Path) }),
			managesMIG && path.Dir(node.Path) == ocispec.CapabilityFolder:
			f.MountedNodes = append(f.MountedNodes, node)
		case isDRM:
			f.Nodes, f.Transient = append(f.Nodes, node), append(f.Transient, node.Path)
		default:
			f.Nodes = append(f.Nodes, node)
		}
	}
	if !managesMIG {
		return
	}
	f.Mounts = append(f.Mounts, bind(ocispec.CapabilityFolder, ocispec.CapabilityFolder, "ro", "noexec"))
	existing := slices.Clone(f.MountedNodes)
	for _, gpu := range f.Nodes {
		for _, minor := range snapshot.InstanceMinors[int(gpu.Minor)] {
			future := ocispec.Number{Major: snapshot.Majors.Caps, Minor: minor}
			if gpu.IsGPU() && !hasNumber(existing, future) {
				f.MountedNodes = append(f.MountedNodes, host.Node{Number: future})
			}
		}
	}
}

func hasNumber(nodes []host.Node, number ocispec.Number) bool {
	return slices.ContainsFunc(nodes, func(node host.Node) bool { return node.Number == number })
}

func (f *fitter) isGranted(card kernel.Card) bool {
	return slices.ContainsFunc(f.edits.grant.GPUs, func(gpu device.GPU) bool { return gpu.Minor == card.Minor })
}

// removeOtherGPUs takes away the GPUs and MIG devices that a pod's spec has but that were not
// granted. kubelet repeats a plugin's answer after a reboot, when its nodes may be other GPUs'.
// A privileged container can open them all anyway, so it keeps its nodes.
func (f *fitter) removeOtherGPUs() {
	if !f.edits.grant.Exclusive || f.spec.AllowsAllDevices() {
		return
	}
	var otherDRM []host.Node
	for _, card := range f.edits.cards {
		if !f.isGranted(card) {
			otherDRM = append(otherDRM, f.edits.host.DRM[card.BusID]...)
		}
	}
	granted := f.AllNodes()
	for _, node := range f.spec.Linux.Devices {
		number, isCharacter := ocispec.NumberOf(node)
		if isCharacter && slices.Contains(f.edits.grant.OtherNodes, node.Path) {
			granted = append(granted, host.Node{Number: number})
		}
	}
	var names []string
	for _, number := range f.spec.NamedDevices() {
		isNVIDIAs := number.IsGPU() || number.Major == f.edits.host.Majors.Caps || hasNumber(otherDRM, number)
		if isNVIDIAs && !hasNumber(granted, number) {
			f.Removed, names = append(f.Removed, number), append(names, fmt.Sprint(number.Major, ":", number.Minor))
		}
	}
	if len(names) > 0 {
		f.warn("removing the devices %s from a pod's container, because they do not belong to its allocation: a reboot may have renumbered the GPUs",
			strings.Join(names, ", "))
	}
}

// maskOtherGPUs hides what /proc says about the GPUs that the container cannot open.
func (f *fitter) maskOtherGPUs() {
	if f.spec.AllowsAllDevices() || f.edits.grant.Management {
		return
	}
	for _, card := range f.edits.cards {
		keepsNode := slices.ContainsFunc(f.spec.Linux.Devices, func(node specs.LinuxDevice) bool {
			number, isCharacter := ocispec.NumberOf(node)
			return isCharacter && number.IsGPU() && int(number.Minor) == card.Minor && !slices.Contains(f.Removed, number)
		})
		if !f.isGranted(card) && !keepsNode {
			f.MaskedPaths = append(f.MaskedPaths, kernel.CardFolder(card.BusID))
		}
	}
}

// joinGroups adds the groups of the nodes that not everyone may open.
func (f *fitter) joinGroups() error {
	user := f.spec.Process.User
	for _, node := range f.AllNodes() {
		if !f.edits.needsGroup(node) {
			continue
		}
		inside := node
		if f.spec.HasUserNamespace() {
			if !f.mayReach(node) {
				return problem.Causef("%s is %d:%d with mode %#o, which shuts out the container's user namespace", node.Path, node.UID, node.GID, uint32(node.Mode)).
					Remedyf("make the node world-accessible (NVreg_DeviceFileMode=0666), or map its group")
			}
			inside.GID, _ = idInside(f.spec.Linux.GIDMappings, node.GID)
		}
		groups := f.edits.Groups([]host.Node{inside})
		f.Groups = appendNew(f.Groups, groups...)
		isMember := user.GID == inside.GID || slices.Contains(user.AdditionalGids, inside.GID)
		if len(groups) == 0 && !isMember && user.UID != 0 && user.UID != node.UID {
			f.warn("user %d cannot open %s, which is %d:%d with mode %#o", user.UID, node.Path, node.UID, node.GID, uint32(node.Mode))
		}
	}
	return nil
}

// mayReach reports whether anyone in the container's user namespace can open a node. In a user
// namespace, runc binds the host's node, which keeps its owner.
func (f *fitter) mayReach(node host.Node) bool {
	_, ownerMapped := idInside(f.spec.Linux.UIDMappings, node.UID)
	_, groupMapped := idInside(f.spec.Linux.GIDMappings, node.GID)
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

// addOptionalMounts leaves out each mount whose place a volume has taken.
func (f *fitter) addOptionalMounts() {
	for _, mount := range f.edits.OptionalMounts {
		conflict := slices.IndexFunc(f.spec.Mounts, func(volume specs.Mount) bool {
			// A volume at /tmp is routine, and a mount point does no harm there.
			isScratch := path.Clean(volume.Destination) == "/tmp" && optionAgainstMounts(volume) == ""
			// In most images, /var/run is a link to /run.
			return !isScratch && (ocispec.IsVolumeOver(volume, mount.Destination) || ocispec.IsVolumeOver(volume, strings.TrimPrefix(mount.Destination, "/var")))
		})
		if conflict >= 0 {
			f.warn("leaving out %s: it would land in the volume at %.200q", mount.Destination, f.spec.Mounts[conflict].Destination)
			continue
		}
		f.Mounts, f.Transient = append(f.Mounts, mount), append(f.Transient, mount.Source)
		if mount.Destination == persistencedFolder {
			f.warnOfFileLimit()
		}
	}
}

func (f *fitter) warnOfFileLimit() {
	// With this limit on open files, NVML takes seconds to talk to nvidia-persistenced.
	const manyFiles = 1 << 24
	for _, limit := range f.spec.Process.Rlimits {
		if limit.Type == "RLIMIT_NOFILE" && limit.Soft >= manyFiles {
			f.warn("nvidia-smi may take many seconds, because nvidia-persistenced runs and the container may open %d files: lower that limit, or take %q out of the sockets setting",
				limit.Soft, persistenced)
		}
	}
}

// checkDriverFolder fails if a volume keeps the driver from being mounted.
func (f *fitter) checkDriverFolder() error {
	for _, m := range f.spec.Mounts {
		option := optionAgainstMounts(m)
		if option != "" && ocispec.IsVolumeOver(m, driver.Folder) && path.Clean(m.Destination) != driver.Folder {
			return problem.Invalidf("the NVIDIA driver has to be mounted at %s, which is inside the %q volume at %s", driver.Folder, option, m.Destination).
				Remedyf("mount that volume elsewhere, or without that option")
		}
	}
	return nil
}

// optionAgainstMounts returns the option that rules out a mount inside a volume, or "". runc
// cannot make a mount point in a read-only volume. A shared volume would pass the mount on to
// the host, where it would outlast the container.
func optionAgainstMounts(volume specs.Mount) string {
	for _, option := range []string{"ro", "rro", "shared", "rshared"} {
		if slices.Contains(volume.Options, option) {
			return option
		}
	}
	return ""
}
