// Package nodes names the device nodes that GPUs need and keeps them present
// on the host.
package nodes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/kernel"
)

const (
	controlMinor  = 255
	uvmMinor      = 0
	uvmToolsMinor = 1
)

// Node is a character device. Its Path is the same on the host and in a
// container.
type Node struct {
	Path         string
	Major, Minor uint32
	kernel.NodeAccess
}

// For returns the control and uvm nodes and those of the GPUs with the given
// minors. The numbers are the kernel's of this moment. Owner and mode are those
// of the host's node, or the module's defaults where there is none.
func For(root kernel.Root, gpuMinors []int) ([]Node, error) {
	majors, err := root.Majors()
	if err != nil {
		return nil, err
	}
	if majors.UVM == 0 {
		return nil, errors.New("the nvidia-uvm kernel module was unloaded while the container started: try again")
	}
	nodes := []Node{
		{Path: "/dev/nvidiactl", Major: majors.GPU, Minor: controlMinor},
		{Path: "/dev/nvidia-uvm", Major: majors.UVM, Minor: uvmMinor},
		{Path: "/dev/nvidia-uvm-tools", Major: majors.UVM, Minor: uvmToolsMinor},
	}
	for _, minor := range gpuMinors {
		nodes = append(nodes, Node{Path: "/dev/nvidia" + strconv.Itoa(minor), Major: majors.GPU, Minor: uint32(minor)})
	}
	for i := range nodes {
		if stat, ok := statDevice(nodes[i].Path); ok {
			nodes[i].NodeAccess = kernel.NodeAccess{UID: stat.Uid, GID: stat.Gid, Mode: fs.FileMode(stat.Mode).Perm()}
		} else if nodes[i].NodeAccess, err = root.NodeAccess(); err != nil {
			return nil, err
		}
	}
	return nodes, nil
}

func statDevice(path string) (stat unix.Stat_t, ok bool) {
	err := unix.Stat(path, &stat)
	return stat, err == nil && stat.Mode&unix.S_IFMT == unix.S_IFCHR
}

// EnsureOnHost creates what the driver does not. Under a user namespace runc
// binds the host's node, and systemd forgets on reload any device rule that has
// no /dev/char link.
func (n Node) EnsureOnHost() error {
	// A node outlives its module, and nvidia-uvm may return with another major.
	if stat, ok := statDevice(n.Path); !ok || stat.Rdev != unix.Mkdev(n.Major, n.Minor) {
		if err := n.create(); err != nil {
			return fmt.Errorf("create %s: %w", n.Path, err)
		}
	}
	link := fmt.Sprintf("/dev/char/%d:%d", n.Major, n.Minor)
	if _, err := os.Lstat(link); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(link), 0o755); err != nil {
		return err
	}
	if err := os.Symlink(filepath.Join("..", filepath.Base(n.Path)), link); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// create renames a finished node into place, because other shims may be
// creating or reading the same one.
func (n Node) create() error {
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
