package edits

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/driver"
)

// SocketMounts returns a mount for each of the driver's daemons that has a
// socket under runDir now, and the reasons for those it leaves out.
//
// The socket's folder is mounted, not the socket, so that no empty file lands in
// the snapshot. Connecting works through a read-only mount.
func SocketMounts(runDir string, present []specs.Mount) (mounts []specs.Mount, skipped []error) {
	for _, daemon := range []string{"nvidia-persistenced", "nvidia-fabricmanager"} {
		folder := path.Join(runDir, daemon)
		if info, err := os.Lstat(path.Join(folder, "socket")); err != nil || info.Mode().Type() != fs.ModeSocket {
			continue
		}
		mount := readOnlyBind(folder, path.Join("/var/run", daemon), "noexec")
		// In most images, /var/run is a link to /run.
		i := slices.IndexFunc(present, func(m specs.Mount) bool {
			ours := m.Source == mount.Source && slices.Equal(m.Options, mount.Options)
			return !ours && (isVolumeOver(m, mount.Destination) || isVolumeOver(m, path.Join("/run", daemon)))
		})
		if i >= 0 {
			skipped = append(skipped, fmt.Errorf("the socket of %s would land in the volume at %s", daemon, present[i].Destination))
		} else {
			mounts = append(mounts, mount)
		}
	}
	return mounts, skipped
}

// CheckDriverFolder fails if a volume keeps the driver from being mounted: runc
// cannot make a mount point in a read-only one, and a shared one would pass the
// mount on to the host, where it would outlast the container.
func CheckDriverFolder(present []specs.Mount) error {
	for _, m := range present {
		if !isVolumeOver(m, driver.Folder) || path.Clean(m.Destination) == driver.Folder {
			continue
		}
		for _, option := range []string{"ro", "rro", "shared", "rshared"} {
			if slices.Contains(m.Options, option) {
				return fmt.Errorf("the NVIDIA driver has to be mounted at %s, which is inside the %q volume at %s: mount that volume elsewhere, or without that option",
					driver.Folder, option, m.Destination)
			}
		}
	}
	return nil
}

// isVolumeOver reports whether m brings a host folder to file or above it. A tmpfs
// is the container's own.
func isVolumeOver(m specs.Mount, file string) bool {
	isBind := m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind")
	return isBind && strings.HasPrefix(file+"/", strings.TrimSuffix(path.Clean("/"+m.Destination), "/")+"/")
}
