package nodes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// EnsureOnHost creates what the driver does not. Under a user namespace runc
// binds the host's node, and systemd forgets on reload any device rule that has
// no /dev/char link.
func (n Node) EnsureOnHost() error {
	return n.EnsureUnder("/")
}

// EnsureUnder is EnsureOnHost for the dev folder under another root.
func (n Node) EnsureUnder(root string) error {
	name := strings.TrimPrefix(n.Path, "/dev/")
	n.Path = filepath.Join(root, n.Path)
	// A node outlives its module, and nvidia-uvm may return with another major.
	if !n.Optional && !n.IsAt(n.Path) {
		if err := n.create(); err != nil {
			return fmt.Errorf("create %s: %w", n.Path, err)
		}
	}
	link := filepath.Join(root, n.CharLink())
	if _, err := os.Lstat(link); err == nil {
		return nil
	}
	if err := makeFolder(filepath.Dir(link)); err != nil {
		return err
	}
	if err := os.Symlink(filepath.Join("..", name), link); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// IsAt reports whether path leads to this device.
func (n Node) IsAt(path string) bool {
	stat, ok := statDevice(path)
	return ok && stat.Rdev == unix.Mkdev(n.Major, n.Minor)
}

// CharLink returns the path by which systemd finds the device.
func (n Node) CharLink() string {
	return fmt.Sprintf("/dev/char/%d:%d", n.Major, n.Minor)
}

// create renames a finished node into place, because other shims may be
// creating or reading the same one.
func (n Node) create() error {
	if err := makeFolder(filepath.Dir(n.Path)); err != nil {
		return err
	}
	drafts, err := os.MkdirTemp(filepath.Dir(n.Path), ".nvshim")
	if err != nil {
		return err
	}
	defer os.RemoveAll(drafts)
	draft := filepath.Join(drafts, "node")
	if err := unix.Mknod(draft, unix.S_IFCHR, int(unix.Mkdev(n.Major, n.Minor))); err != nil {
		return err
	}
	if err := errors.Join(os.Chown(draft, int(n.UID), int(n.GID)), os.Chmod(draft, n.Mode)); err != nil {
		return err
	}
	// Replacing a good node would pull it from under a runc that is binding it.
	err = unix.Renameat2(unix.AT_FDCWD, draft, unix.AT_FDCWD, n.Path, unix.RENAME_NOREPLACE)
	if stat, ok := statDevice(n.Path); err == nil || (ok && stat.Rdev == unix.Mkdev(n.Major, n.Minor)) {
		return nil
	}
	return os.Rename(draft, n.Path)
}

// makeFolder makes one that all may enter, whatever containerd's umask is.
func makeFolder(folder string) error {
	if err := os.Mkdir(folder, 0o755); err != nil {
		if errors.Is(err, fs.ErrExist) {
			return nil
		}
		return err
	}
	return os.Chmod(folder, 0o755)
}
