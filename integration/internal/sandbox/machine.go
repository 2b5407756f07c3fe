package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// MountsOf returns what Config.Shared must hold for the sandbox to show the given
// paths, parents first. Paths that do not exist are left out.
func MountsOf(paths []string) []string {
	var shared []string
	for _, path := range paths {
		path, err := filepath.EvalSymlinks(path)
		if err != nil {
			continue
		}
		mount := MountPoint(path)
		// Sharing a whole mount keeps its inner links working, but makes it read-only.
		mustStayWritable := slices.Contains([]string{"/", "/etc", "/var", "/var/lib", "/run", "/tmp"}, mount)
		covered := within(path, "/run") || within(path, "/tmp")
		switch {
		case mount == "/usr", mount == "/" && !covered:
		case !mustStayWritable:
			shared = append(shared, mount)
		default:
			if info, err := os.Stat(path); err == nil && !info.IsDir() {
				path = filepath.Dir(path)
			}
			if path != mount && filepath.Dir(path) != "/" {
				shared = append(shared, path)
			}
		}
	}
	slices.Sort(shared)
	return slices.Compact(shared)
}

// MountPoint returns the mount point of the filesystem that holds path, which must
// be absolute and free of symbolic links.
func MountPoint(path string) string {
	for ; path != "/"; path = filepath.Dir(path) {
		if mounted, _ := mountinfo.Mounted(path); mounted {
			break
		}
	}
	return path
}

func within(path, dir string) bool {
	return strings.HasPrefix(path+"/", dir+"/")
}

func keepKernelMounts() error {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	var points []string
	for _, mount := range mounts {
		point := mount.Mountpoint
		below := strings.HasPrefix(point, "/proc/") || strings.HasPrefix(point, "/sys/")
		if below && !within(point, cgroupRoot) && !within(point, "/proc/sys") {
			points = append(points, point)
		}
	}
	slices.Sort(points)
	for _, point := range slices.Compact(points) {
		// A mount point is missing if it is covered, or belongs to another namespace.
		err := unix.Mount(point, newRoot+point, "", unix.MS_BIND, "")
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("keep the mount on %s: %w", point, err)
		}
	}
	return nil
}

func copyDevice(source, target string) error {
	var stat unix.Stat_t
	if err := unix.Stat(source, &stat); err != nil {
		return fmt.Errorf("stat %s: %w", source, err)
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	if err := unix.Mknod(target, unix.S_IFCHR, int(stat.Rdev)); err != nil {
		return fmt.Errorf("copy the device %s: %w", source, err)
	}
	return errors.Join(os.Chown(target, int(stat.Uid), int(stat.Gid)), os.Chmod(target, os.FileMode(stat.Mode).Perm()))
}
