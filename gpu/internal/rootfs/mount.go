package rootfs

import (
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Mount opens a mount inside the root as a root of its own. The mount may be a volume, so a
// caller that writes files uses OwnMount.
func (r *Root) Mount(dir string) (*Root, error) {
	fd, err := resolve(r.fd, dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	return &Root{fd: fd}, nil
}

// OwnMount is Mount for a tmpfs that the spec makes for this container alone. It fails with ErrVolume
// if a volume has taken that place. The spec cannot rule that out, because the runtime follows the
// image's links when it mounts a volume.
func (r *Root) OwnMount(dir string) (*Root, error) {
	if fd, err := resolve(r.fd, dir, unix.O_PATH|unix.O_DIRECTORY, unix.RESOLVE_NO_XDEV); err == nil {
		return &Root{fd: fd}, nil
	}
	mount, err := r.Mount(dir)
	if err != nil {
		return nil, err
	}
	if err := r.checkPrivateTmpfs(mount.fd); err != nil {
		_ = mount.Close()
		return nil, &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	return mount, nil
}

// checkPrivateTmpfs fails with ErrVolume unless fd is on a tmpfs that is mounted nowhere outside the
// root. A hook runs before pivot_root, so it sees the source of each volume in either mount namespace.
func (r *Root) checkPrivateTmpfs(fd int) error {
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(fd, &filesystem); err != nil {
		return err
	}
	// Other filesystems, such as btrfs, may give a file another device number than the mount table has.
	if filesystem.Type != unix.TMPFS_MAGIC {
		return ErrVolume
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	rootPath, err := os.Readlink(procPath(r.fd))
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	isSource := func(m *mountinfo.Info) bool {
		return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == stat.Dev && !strings.HasPrefix(m.Mountpoint, rootPath+"/")
	}
	if slices.ContainsFunc(mounts, isSource) {
		return ErrVolume
	}
	return nil
}
