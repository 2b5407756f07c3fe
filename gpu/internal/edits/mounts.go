package edits

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/request/capability"
)

// The daemons whose sockets a container can get.
const (
	persistenced  = "persistenced"
	fabricManager = "fabricmanager"
	mps           = "mps"
)

// Daemons lists the names that Policy.OmittedSockets takes.
func Daemons() []string {
	return []string{persistenced, fabricManager, mps}
}

// manyFiles is a limit on open files at which talking to nvidia-persistenced
// takes NVML seconds.
const manyFiles = 1 << 24

func bind(source, destination string, options ...string) specs.Mount {
	return specs.Mount{Destination: destination, Type: "bind", Source: source, Options: append([]string{"bind", "nosuid", "private"}, options...)}
}

func readOnlyBind(source, destination string) specs.Mount {
	return bind(source, destination, "ro", "nodev")
}

func (b *builder) addDriver() {
	b.Mounts = append(b.Mounts, driverMounts(b.driver)...)
	for _, folder := range b.driver.StorePaths {
		b.addIfPresent(folder, folder)
	}
}

// driverMounts returns the mounts that make up the driver folder.
func driverMounts(d driver.Driver) []specs.Mount {
	if d.View != "" {
		return []specs.Mount{readOnlyBind(d.View, driver.Folder)}
	}
	// The tmpfs keeps the empty mount points out of the container's snapshot.
	// runc makes it read-only after the hook has added aliases and manifests.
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

func (b *builder) addIfPresent(source, destination string) {
	if _, err := os.Stat(source); err == nil {
		b.addOptional(readOnlyBind(source, destination))
	}
}

// addOptional leaves the mount out if a volume has its place.
func (b *builder) addOptional(mount specs.Mount) (added bool) {
	// In most images, /var/run is a link to /run.
	twin := strings.TrimPrefix(mount.Destination, "/var")
	for _, m := range b.Spec.Mounts {
		ours := m.Source == mount.Source && slices.Equal(m.Options, mount.Options)
		// A volume at /tmp is routine, and a mount point does no harm there.
		scratch := path.Clean(m.Destination) == "/tmp" && hindrance(m) == ""
		if !ours && !scratch && (isVolumeOver(m, mount.Destination) || isVolumeOver(m, twin)) {
			b.warn("leaving out %s: it would land in the volume at %.200q", mount.Destination, m.Destination)
			return false
		}
	}
	b.Mounts = append(b.Mounts, mount)
	b.transient = append(b.transient, mount.Source)
	return true
}

// addSockets mounts the folders of the daemons that have a socket now. Mounting
// a socket itself would leave an empty file in the snapshot, and outlast the
// daemon's restart. Connecting works through a read-only mount.
func (b *builder) addSockets() {
	wanted := func(daemon string, capabilities capability.Set) bool {
		return b.grant.Capabilities.Any(capabilities) && !slices.Contains(b.Policy.OmittedSockets, daemon)
	}
	for _, daemon := range []string{persistenced, fabricManager} {
		folder := b.socketFolder("/run/nvidia-"+daemon, "socket")
		if folder == "" || !wanted(daemon, capability.Utility) {
			continue
		}
		if b.addOptional(bind(folder, "/var/run/nvidia-"+daemon, "ro", "nodev", "noexec")) && daemon == persistenced {
			b.warnOfFileLimit()
		}
	}

	const pipes = "/tmp/nvidia-mps"
	if folder := b.socketFolder(pipes, "control"); folder != "" && wanted(mps, capability.Compute|capability.Video) {
		// Anyone can make that folder, and could swap their own for a link to any other.
		if !isRootsFolder(folder) {
			b.warn("leaving out %s: it does not belong to root", folder)
			return
		}
		b.addOptional(bind(folder, pipes, "rw", "nodev", "noexec"))
	}
}

// socketFolder returns the host's path of folder if it holds the socket, or "".
// The daemons of a driver container make theirs under its root.
func (b *builder) socketFolder(folder, socket string) string {
	for _, root := range []string{b.driver.Root, string(b.Kernel)} {
		if info, err := os.Lstat(path.Join(root, folder, socket)); err == nil && info.Mode().Type() == fs.ModeSocket {
			return path.Join(root, folder)
		}
	}
	return ""
}

func isRootsFolder(folder string) bool {
	info, err := os.Lstat(folder)
	if err != nil || !info.IsDir() {
		return false
	}
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && stat.Uid == 0
}

func (b *builder) warnOfFileLimit() {
	for _, limit := range b.Spec.Process.Rlimits {
		if limit.Type == "RLIMIT_NOFILE" && limit.Soft >= manyFiles {
			b.warn("nvidia-smi may take many seconds, because nvidia-persistenced runs and the container may open %d files: lower that limit, or take %q out of the sockets setting",
				limit.Soft, persistenced)
		}
	}
}

// checkDriverFolder fails if a volume keeps the driver from being mounted.
func checkDriverFolder(present []specs.Mount) error {
	for _, m := range present {
		if isVolumeOver(m, driver.Folder) && path.Clean(m.Destination) != driver.Folder && hindrance(m) != "" {
			return fmt.Errorf("the NVIDIA driver has to be mounted at %s, which is inside the %q volume at %s: mount that volume elsewhere, or without that option",
				driver.Folder, hindrance(m), m.Destination)
		}
	}
	return nil
}

// hindrance returns the option that rules out a mount inside a volume, or "". runc
// cannot make a mount point in a read-only one, and a shared one would pass the
// mount on to the host, where it would outlast the container.
func hindrance(volume specs.Mount) string {
	for _, option := range []string{"ro", "rro", "shared", "rshared"} {
		if slices.Contains(volume.Options, option) {
			return option
		}
	}
	return ""
}

// isVolumeOver reports whether m brings a host folder to file or above it. A tmpfs
// is the container's own.
func isVolumeOver(m specs.Mount, file string) bool {
	return isBind(m) && strings.HasPrefix(file+"/", strings.TrimSuffix(path.Clean("/"+m.Destination), "/")+"/")
}

func isBind(m specs.Mount) bool {
	return m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind")
}
