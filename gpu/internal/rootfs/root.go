// Package rootfs reads and writes inside a container's root filesystem, on
// behalf of a host process that must not trust it.
//
// The kernel resolves every path (openat2 with RESOLVE_IN_ROOT), so no link or
// ".." leads out, even if the tree changes meanwhile. Except for ShareNode, every write goes
// through a Dir, which is an open folder on the root's own mount, and changes one of its entries.
package rootfs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/internal/problem"
)

// ErrVolume means that a write would have landed on another mount, which
// belongs to the user or the host.
var ErrVolume = errors.New("a volume is mounted there")

// ErrTooLarge means that a file exceeds the size that its reader allows.
var ErrTooLarge = errors.New("over the limit")

// maxRetries bounds the retries of a lookup. The kernel abandons one that
// passes ".." if anything on the host is renamed or mounted meanwhile.
const maxRetries = 1024

// Root is an open root filesystem.
type Root struct {
	fd int
}

// Open opens the folder dir as seen from the folder base, which is usually
// /proc/<pid>/root. Absolute links on the way to dir start at base, not at our own root.
func Open(base, dir string) (*Root, error) {
	baseFD, err := unix.Open(base, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: base, Err: err}
	}
	defer unix.Close(baseFD)
	fd, err := resolve(baseFD, dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.ENOSYS) {
		return nil, problem.Causef("this kernel lacks openat2, without which an image cannot be edited safely").
			Remedyf("use Linux 5.6 or later")
	}
	if err != nil {
		return nil, err
	}
	return &Root{fd: fd}, nil
}

// Close releases the root. Dirs opened from it stay valid.
func (r *Root) Close() error {
	return unix.Close(r.fd)
}

// resolve opens path as if rootFD were the root folder.
func resolve(rootFD int, path string, flags, restrictions uint64) (int, error) {
	how := unix.OpenHow{
		Flags:   flags | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS | restrictions,
	}
	for attempt := 0; ; attempt++ {
		fd, err := unix.Openat2(rootFD, path, &how)
		switch {
		case err == nil:
			return fd, nil
		case (errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR)) && attempt < maxRetries:
			continue
		case errors.Is(err, unix.EXDEV) && restrictions&unix.RESOLVE_NO_XDEV != 0:
			err = ErrVolume
		}
		return -1, &fs.PathError{Op: "open", Path: path, Err: err}
	}
}

func procPath(fd int) string {
	return "/proc/self/fd/" + strconv.Itoa(fd)
}

// Stat describes the file at path. It follows links, and may cross into volumes.
func (r *Root) Stat(path string) (fs.FileInfo, error) {
	fd, err := resolve(r.fd, path, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	handle := os.NewFile(uintptr(fd), path)
	defer handle.Close()
	return handle.Stat()
}

// CheckOwn returns an error unless the entry at path is on the root's own mount, or would be if
// it were created. It does not follow the entry itself if that is a link.
func (r *Root) CheckOwn(path string) error {
	fd, err := resolve(r.fd, path, unix.O_PATH|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return unix.Close(fd)
}

// ShareNode extends the group's permissions on a device node to all users. It fails with ErrVolume
// unless the node is on the root's own mount.
func (r *Root) ShareNode(path string) error {
	fd, err := resolve(r.fd, path, unix.O_PATH, unix.RESOLVE_NO_XDEV|unix.RESOLVE_NO_SYMLINKS)
	if err != nil {
		return err
	}
	handle := os.NewFile(uintptr(fd), path)
	defer handle.Close()
	info, err := handle.Stat()
	if err != nil {
		return err
	}
	if info.Mode()&fs.ModeCharDevice == 0 {
		return fmt.Errorf("%s is not a device node", path)
	}
	mode := info.Mode().Perm()
	return os.Chmod(procPath(fd), mode|(mode&0o070)>>3)
}

// FD returns the root's descriptor, for mounting on it.
func (r *Root) FD() int {
	return r.fd
}

// OpenPath returns a handle that can be mounted on, but neither read nor written.
func (r *Root) OpenPath(path string) (*os.File, error) {
	fd, err := resolve(r.fd, path, unix.O_PATH, unix.RESOLVE_NO_SYMLINKS)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

// HostPath returns where the caller sees path, with all links resolved. The result
// is true only until the tree changes, so never open it if the root is untrusted.
func (r *Root) HostPath(path string) (string, error) {
	fd, err := resolve(r.fd, path, unix.O_PATH, 0)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	return os.Readlink(procPath(fd))
}

// RealPath returns the path inside the root to which an absolute path leads, even if nothing is
// there yet. It returns "" if nothing could be there, as with a loop of links. The result is true
// only until the tree changes, so use it only to compare paths.
func (r *Root) RealPath(path string) string {
	resolved, links := "/", 0
	for path != "" {
		var name string
		name, path, _ = strings.Cut(path, "/")
		target, err := r.linkTarget(filepath.Join(resolved, name))
		switch {
		case errors.Is(err, fs.ErrNotExist):
			resolved = filepath.Join(resolved, name)
			continue
		case err != nil || links == maxLinks:
			return ""
		case filepath.IsAbs(target):
			resolved = "/"
		}
		path, links = target+"/"+path, links+1
	}
	return resolved
}

// linkTarget returns the text of a link. It fails with ENOENT if path is missing or not a link.
func (r *Root) linkTarget(path string) (string, error) {
	fd, err := resolve(r.fd, path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	var text [unix.PathMax]byte
	n, err := unix.Readlinkat(fd, "", text[:])
	if err != nil {
		return "", err
	}
	return string(text[:n]), nil
}

// OpenRegular opens a regular file for reading. It checks the file's type first, because
// opening a fifo would block, and opening a device could have side effects.
func (r *Root) OpenRegular(path string) (*os.File, fs.FileInfo, error) {
	fd, err := resolve(r.fd, path, unix.O_PATH, 0)
	if err != nil {
		return nil, nil, err
	}
	handle := os.NewFile(uintptr(fd), path)
	defer handle.Close()
	info, err := handle.Stat()
	if err != nil {
		return nil, nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, nil, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(procPath(fd))
	if err != nil {
		return nil, nil, fmt.Errorf("reopen %s: %w", path, err)
	}
	return file, info, nil
}

// ReadFile reads a regular file of at most limit bytes.
func (r *Root) ReadFile(path string, limit int64) ([]byte, fs.FileInfo, error) {
	file, info, err := r.OpenRegular(path)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	if info.Size() > limit {
		return nil, nil, fmt.Errorf("%s has %d bytes, %w of %d", path, info.Size(), ErrTooLarge, limit)
	}
	// Read no more than the reported size. Some files in /proc report a size of zero
	// and never end.
	content := make([]byte, info.Size())
	if _, err := io.ReadFull(file, content); err != nil {
		return nil, nil, fmt.Errorf("read %s: %w", path, err)
	}
	return content, info, nil
}

// MaxNames is the most entries that Names accepts in a folder.
const MaxNames = 1 << 18

// Names lists a folder, in no particular order.
func (r *Root) Names(path string) ([]string, error) {
	fd, err := resolve(r.fd, path, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	dir := os.NewFile(uintptr(fd), path)
	defer dir.Close()
	names, err := dir.Readdirnames(MaxNames + 1)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if len(names) > MaxNames {
		return nil, fmt.Errorf("%s has over %d entries", path, MaxNames)
	}
	return names, nil
}
