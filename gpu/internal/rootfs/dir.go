package rootfs

import (
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxLinks is how many links MakeDir and RealPath follow; Linux stops at 40 too.
const maxLinks = 40

// Dir is a folder on the root's own mount.
type Dir struct {
	fd   int
	path string // as the caller spelled it, for errors
}

// Close releases the folder.
func (d *Dir) Close() error {
	return unix.Close(d.fd)
}

// MakeDir opens the folder at the absolute path dir, creating what is missing,
// including the targets of dangling links. It fails with ErrVolume if the path
// leaves the root's mount.
func (r *Root) MakeDir(dir string) (*Dir, error) {
	linksLeft := maxLinks
	return r.makeDir(dir, &linksLeft)
}

// makeDir must not clean dir, because ".." after a link is the parent of the link's target.
func (r *Root) makeDir(dir string, linksLeft *int) (*Dir, error) {
	fd, err := resolve(r.fd, dir, unix.O_PATH|unix.O_DIRECTORY, unix.RESOLVE_NO_XDEV)
	if errors.Is(err, fs.ErrNotExist) {
		if err := r.makeLastElement(dir, linksLeft); err != nil {
			return nil, err
		}
		fd, err = resolve(r.fd, dir, unix.O_PATH|unix.O_DIRECTORY, unix.RESOLVE_NO_XDEV)
	}
	if err != nil {
		return nil, err
	}
	return &Dir{fd: fd, path: dir}, nil
}

// makeLastElement creates the folder dir and its parents. If dir is a dangling link, it
// creates the link's target.
func (r *Root) makeLastElement(dir string, linksLeft *int) error {
	parentPath, name := path.Split(strings.TrimRight(dir, "/"))
	if name == "" {
		return &fs.PathError{Op: "open", Path: dir, Err: unix.ENOENT}
	}
	parent, err := r.makeDir(parentPath, linksLeft)
	if err != nil {
		return err
	}
	defer parent.Close()

	err = unix.Mkdirat(parent.fd, name, 0o755)
	if !errors.Is(err, fs.ErrExist) {
		return parent.wrap("mkdir", name, err)
	}
	// The name is a dangling link, or another process has just made the folder.
	target := parent.LinkTarget(name)
	if target == "" {
		return nil
	}
	*linksLeft--
	if *linksLeft < 0 {
		return parent.wrap("open", name, unix.ELOOP)
	}
	if !path.IsAbs(target) {
		target = parentPath + target
	}
	made, err := r.makeDir(target, linksLeft)
	if err != nil {
		return err
	}
	return made.Close()
}

// RelativePath returns the text for a link in d that leads to target, which is a
// result of Root.HostPath. The text starts from where d really is, so it is right
// whichever links led to d, and also when it is followed from outside the root.
func (d *Dir) RelativePath(target string) (string, error) {
	from, err := os.Readlink(procPath(d.fd))
	if err != nil {
		return "", err
	}
	return filepath.Rel(from, target)
}

// LinkTarget returns the text of a link, or "" if name is not a link.
func (d *Dir) LinkTarget(name string) string {
	var text [unix.PathMax]byte
	n, err := unix.Readlinkat(d.fd, name, text[:])
	if err != nil {
		return ""
	}
	return string(text[:n])
}

// Link makes name a link to target. It replaces a link or an empty file. Anything
// else of that name is kept as .<name>.image, since the root may be a folder of
// the user's and not a snapshot.
func (d *Dir) Link(name, target string) error {
	if err := unix.Symlinkat(target, d.fd, name); !errors.Is(err, fs.ErrExist) {
		return d.wrap("link", name, err)
	}
	present, err := d.lstat(name)
	if err != nil {
		return err
	}
	kind := present.Mode & unix.S_IFMT
	switch {
	case kind == unix.S_IFLNK && d.LinkTarget(name) == target:
		return nil
	case kind != unix.S_IFLNK && (kind != unix.S_IFREG || present.Size > 0):
		err := unix.Renameat(d.fd, name, d.fd, "."+name+".image")
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return d.wrap("move aside", name, err)
		}
	}
	return d.replace("link", name, func(temporary string) error { return unix.Symlinkat(target, d.fd, temporary) })
}

// WriteFile replaces name by a new, world-readable file. It never writes into
// an existing one, which could be a link or share its inode with the host.
func (d *Dir) WriteFile(name string, content []byte) error {
	return d.replace("write", name, func(temporary string) error {
		fd, err := unix.Openat(d.fd, temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
		if err != nil {
			return err
		}
		file := os.NewFile(uintptr(fd), temporary)
		_, err = file.Write(content)
		return errors.Join(err, file.Close())
	})
}

// Remove unlinks name.
func (d *Dir) Remove(name string) error {
	if _, err := d.lstat(name); err != nil {
		return err
	}
	return d.wrap("remove", name, unix.Unlinkat(d.fd, name, 0))
}

// replace calls create to make an entry under a temporary name, and renames the entry to
// name. The temporary name is random because several containers may share one root.
func (d *Dir) replace(operation, name string, create func(temporary string) error) error {
	if _, err := d.lstat(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	temporary := ".nvshim-" + strconv.FormatUint(rand.Uint64(), 36)
	err := create(temporary)
	if err == nil {
		err = unix.Renameat(d.fd, temporary, d.fd, name)
	}
	if err != nil {
		_ = d.Remove(temporary)
	}
	return d.wrap(operation, name, err)
}

// lstat describes the entry name, and fails with ErrVolume if something is mounted on it.
// Call lstat before every rename and unlink. The kernel protects only the mount points of
// the caller's own namespace, and would silently detach the container's mount.
func (d *Dir) lstat(name string) (unix.Stat_t, error) {
	var stat unix.Stat_t
	fd, err := resolve(d.fd, name, unix.O_PATH|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV)
	if err != nil {
		return stat, d.wrap("open", name, errors.Unwrap(err))
	}
	defer unix.Close(fd)
	return stat, d.wrap("stat", name, unix.Fstat(fd, &stat))
}

func (d *Dir) wrap(operation, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: operation, Path: path.Join(d.path, name), Err: err}
}
