package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/ocispec"
)

// Node is a character device. Its Path is the same on the host and in a container.
type Node struct {
	Path string
	ocispec.Number
	kernel.NodeAccess
	// DRMLink is set for a node in /dev/dri. It is the node's entry in /dev/dri/by-path, written
	// as name/node. nvidia-drm may be unloaded at any time, so such a node is never created,
	// and a container can do without it.
	DRMLink string
	// existed is set if the host had the node when the snapshot was taken. If it is gone by
	// now, somebody has removed it, so it is not created again.
	existed bool
}

// EnsureNodes creates the nodes and /dev/char links that are missing under root. runc makes a
// container's nodes itself, but in a user namespace it binds the host's. And on a reload,
// systemd drops each device rule that has no /dev/char link.
func EnsureNodes(root kernel.Root, nodes []Node) error {
	var errs []error
	for _, node := range nodes {
		if node.Path != "" {
			errs = append(errs, node.ensureUnder(string(root)))
		}
	}
	return errors.Join(errs...)
}

func (n Node) ensureUnder(root string) error {
	name := strings.TrimPrefix(n.Path, "/dev/")
	n.Path = filepath.Join(root, n.Path)
	// A node stays when its module is unloaded, and nvidia-uvm may return with another major.
	if n.DRMLink == "" && !n.existed && !n.IsAt(n.Path) {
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
//
// SELinux labels a new node by its name and by the label of its folder, and a rename keeps the
// label. So the draft has the node's own name, in a folder that inherits the label of the node's.
func (n Node) create() error {
	if err := makeFolder(filepath.Dir(n.Path)); err != nil {
		return err
	}
	drafts, err := os.MkdirTemp(filepath.Dir(n.Path), ".nvshim")
	if err != nil {
		return err
	}
	defer os.RemoveAll(drafts)
	draft := filepath.Join(drafts, filepath.Base(n.Path))
	if err := unix.Mknod(draft, unix.S_IFCHR, int(unix.Mkdev(n.Major, n.Minor))); err != nil {
		return err
	}
	if err := errors.Join(os.Chown(draft, int(n.UID), int(n.GID)), os.Chmod(draft, n.Mode)); err != nil {
		return err
	}
	// A node that is right must not be replaced, because a runc may be binding it just now.
	err = unix.Renameat2(unix.AT_FDCWD, draft, unix.AT_FDCWD, n.Path, unix.RENAME_NOREPLACE)
	if err == nil || n.IsAt(n.Path) {
		return nil
	}
	return os.Rename(draft, n.Path)
}

// makeFolder makes a folder that everyone may enter, whatever containerd's umask is.
func makeFolder(folder string) error {
	if err := os.Mkdir(folder, 0o755); err != nil {
		if errors.Is(err, fs.ErrExist) {
			return nil
		}
		return err
	}
	return os.Chmod(folder, 0o755)
}

func statDevice(path string) (stat unix.Stat_t, ok bool) {
	err := unix.Stat(path, &stat)
	return stat, err == nil && stat.Mode&unix.S_IFMT == unix.S_IFCHR
}
