package edits

import (
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/request/capability"
)

// daemon is a program on the host whose socket a container can get.
type daemon struct {
	name string
	// socket is the usual path on the host, and destination the socket's folder in a container.
	socket, destination string
	serves              capability.Set
	// writable is set if the daemon's clients make files in that folder.
	writable bool
}

const (
	persistenced       = "persistenced"
	persistencedFolder = "/var/run/nvidia-persistenced"
)

func daemons() []daemon {
	return []daemon{
		{persistenced, "/run/nvidia-persistenced/socket", persistencedFolder, capability.Utility, false},
		{"fabricmanager", "/run/nvidia-fabricmanager/socket", "/var/run/nvidia-fabricmanager", capability.Utility, false},
		{"mps", "/tmp/nvidia-mps/control", "/tmp/nvidia-mps", capability.Compute | capability.Video, true},
	}
}

// Daemons lists the names that Policy.OmittedSockets takes.
func Daemons() []string {
	var names []string
	for _, d := range daemons() {
		names = append(names, d.name)
	}
	return names
}

func socketPaths() []string {
	var paths []string
	for _, d := range daemons() {
		paths = append(paths, d.socket)
	}
	return paths
}

// addSockets mounts the folders of the daemons that have a socket now. Mounting the socket
// itself would leave an empty file in the container's snapshot, and the mount would go stale
// when the daemon restarts. Connecting works through a read-only mount.
func (e *Edits) addSockets() {
	for _, d := range daemons() {
		socket, exists := e.host.Sockets[d.socket]
		switch {
		case !exists || !e.grant.Capabilities.Any(d.serves) || slices.Contains(e.policy.OmittedSockets, d.name):
		case !d.writable:
			e.OptionalMounts = append(e.OptionalMounts, bind(socket.Folder, d.destination, "ro", "nodev", "noexec"))
		// Anyone can make a folder in /tmp, and could then swap it for a link to any other folder.
		case !socket.OwnedByRoot:
			e.warn("leaving out %s: it does not belong to root", socket.Folder)
		default:
			e.OptionalMounts = append(e.OptionalMounts, bind(socket.Folder, d.destination, "rw", "nodev", "noexec"))
		}
	}
}

func (e *Edits) addDriver(files driver.Driver) {
	if e.grant.Capabilities.Any(capability.Compute) && !files.HasCUDA() {
		e.warn("CUDA will not work in the container: the host lacks libcuda.so.%s", files.Version)
	}
	if len(files.Foreign) > 0 {
		e.warn("leaving out %s: they belong to a driver upgrade, which a reboot will finish", strings.Join(files.Foreign, ", "))
	}
	e.Mounts = driverMounts(files)
	for _, mount := range mountsIfPresent(files, len(e.host.Matches[gdsNodes]) > 0) {
		if e.host.Exists[mount.Source] {
			e.OptionalMounts = append(e.OptionalMounts, mount)
		}
	}
}

// driverMounts returns the mounts that make up driver.Folder.
func driverMounts(d driver.Driver) []specs.Mount {
	if d.View != "" {
		return []specs.Mount{readOnlyBind(d.View, driver.Folder)}
	}
	// The tmpfs keeps the empty mount points out of the container's snapshot. runc makes it
	// read-only after the hook has added the libraries' links and the manifests.
	mounts := []specs.Mount{{
		Destination: driver.Folder,
		Type:        "tmpfs",
		Source:      "tmpfs",
		Options:     []string{"ro", "nosuid", "nodev", "mode=755", "size=4m"},
	}}
	for _, f := range d.Files {
		if f.Content == "" {
			mounts = append(mounts, readOnlyBind(f.Source, path.Join(driver.Folder, f.Path())))
		}
	}
	return mounts
}

// mountsIfPresent returns the mounts that are made only if the host has their source.
func mountsIfPresent(d driver.Driver, withGDS bool) []specs.Mount {
	var mounts []specs.Mount
	for _, folder := range d.StorePaths {
		mounts = append(mounts, readOnlyBind(folder, folder))
	}
	if withGDS {
		mounts = append(mounts, readOnlyBind("/run/udev", "/run/udev"), readOnlyBind(path.Join(d.Root, "/etc/cufile.json"), "/etc/cufile.json"))
	}
	return mounts
}

func bind(source, destination string, options ...string) specs.Mount {
	return specs.Mount{Destination: destination, Type: "bind", Source: source, Options: append([]string{"bind", "nosuid", "private"}, options...)}
}

func readOnlyBind(source, destination string) specs.Mount {
	return bind(source, destination, "ro", "nodev")
}
