package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	// scratch is covered by a tmpfs in the new namespace only, so nothing has to
	// be created on the machine.
	scratch = "/run"
	newRoot = scratch + "/root"
)

// Mount creates the folder target if need be, and mounts on it.
func Mount(source, target, kind string, flags uintptr, data string) error {
	if _, err := os.Stat(target); err != nil {
		if err := os.MkdirAll(target, 0o755); err != nil {
			return err
		}
	}
	if err := unix.Mount(source, target, kind, flags, data); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

// rootBuilder keeps its first error and then does nothing.
type rootBuilder struct {
	err error
}

func (b *rootBuilder) do(step func() error) {
	if b.err == nil {
		b.err = step()
	}
}

func (b *rootBuilder) mount(source, target, kind string, flags uintptr, data string) {
	b.do(func() error { return Mount(source, newRoot+target, kind, flags, data) })
}

// hold returns a path that leads to dir even after a mount has covered it.
func (b *rootBuilder) hold(dir string) (path string) {
	b.do(func() error {
		fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("share %s: %w", dir, err)
		}
		path = fmt.Sprint("/proc/self/fd/", fd)
		return nil
	})
	return path
}

func (b *rootBuilder) share(source, target string) {
	b.mount(source, target, "", unix.MS_BIND, "")
	b.mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

func (b *rootBuilder) overlay(dir string) {
	layer := filepath.Join(scratch, "layers", filepath.Base(dir))
	b.do(func() error { return os.MkdirAll(layer+"/upper", 0o755) })
	b.do(func() error { return os.MkdirAll(layer+"/work", 0o755) })
	// Without xino, a folder's inode number changes when it leaves the kernel's cache.
	b.mount("overlay", dir, "overlay", 0, fmt.Sprintf("xino=on,lowerdir=%s,upperdir=%s/upper,workdir=%s/work", dir, layer, layer))
}

func buildRoot(s setup) error {
	workDir, err := os.Getwd()
	b := rootBuilder{err: err}
	b.do(func() error { return Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") })
	// A shared folder may be one that the scratch space is about to cover.
	sources := make([]string, len(s.Shared))
	for i, dir := range s.Shared {
		sources[i] = b.hold(dir)
	}
	cache := ""
	if s.Cache != "" {
		cache = b.hold(s.Cache)
	}
	b.do(func() error { return Mount("tmpfs", scratch, "tmpfs", 0, "mode=755") })
	// One overlay serves /usr and /var, so that hard links between them work.
	b.overlay("/")
	if separate, _ := mountinfo.Mounted("/usr"); separate {
		b.overlay("/usr")
	}
	b.systemMounts()
	// An overlay cannot hold the upper layers of containerd's snapshots.
	b.mount("tmpfs", "/var/lib/containerd", "tmpfs", 0, "mode=711")
	for _, path := range s.Devices {
		b.do(func() error { return copyDevice(path, newRoot+path) })
	}
	if s.KernelMounts {
		b.do(keepKernelMounts)
	}
	b.cgroups(s)
	for i, dir := range s.Shared {
		b.share(sources[i], dir)
	}
	if cache != "" {
		b.mount(cache, CacheDir, "", unix.MS_BIND, "")
	}
	if s.ShowMachine {
		b.share("/", MachineRoot)
	}
	if s.DiskSource != "" {
		b.mount(s.DiskSource, DiskDir, "", unix.MS_BIND, "")
	}
	return b.enter(workDir)
}

// systemMounts adds what every Linux system has mounted, except for the cgroups.
func (b *rootBuilder) systemMounts() {
	b.mount("tmpfs", "/run", "tmpfs", 0, "mode=755")
	b.mount("tmpfs", "/tmp", "tmpfs", 0, "mode=1777")
	b.do(func() error { return os.RemoveAll(newRoot + "/var/run") })
	b.do(func() error { return os.Symlink("../run", newRoot+"/var/run") })
	// A user namespace may only mount proc and sysfs if it can see one of each that
	// nothing is mounted over.
	for _, prefix := range []string{"", "/run/uncovered"} {
		b.mount("proc", prefix+"/proc", "proc", 0, "")
		b.mount("sysfs", prefix+"/sys", "sysfs", 0, "")
	}
	b.devices()
}

// enter makes the new root the process's own, and returns the builder's error.
func (b *rootBuilder) enter(workDir string) error {
	b.do(func() error { return os.Chdir(newRoot) })
	b.do(func() error { return unix.PivotRoot(".", ".") })
	b.do(func() error { return unix.Unmount(".", unix.MNT_DETACH) })
	if os.Chdir(workDir) != nil { // it is not shared
		b.do(func() error { return os.Chdir("/") })
	}
	// As under systemd. The peer groups are new, so nothing reaches the machine.
	b.do(func() error { return Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") })
	return b.err
}

func (b *rootBuilder) devices() {
	b.mount("tmpfs", "/dev", "tmpfs", 0, "mode=755")
	b.mount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=666")
	b.mount("tmpfs", "/dev/shm", "tmpfs", 0, "mode=1777")
	for name, number := range map[string][2]uint32{"null": {1, 3}, "zero": {1, 5}, "full": {1, 7}, "random": {1, 8}, "urandom": {1, 9}, "tty": {5, 0}} {
		path := newRoot + "/dev/" + name
		b.do(func() error { return unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(number[0], number[1]))) })
		b.do(func() error { return os.Chmod(path, 0o666) })
	}
	for name, target := range map[string]string{"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"} {
		b.do(func() error { return os.Symlink(target, newRoot+"/dev/"+name) })
	}
}

// cgroups shows the sandbox's subtrees as if they were the whole hierarchies.
func (b *rootBuilder) cgroups(s setup) {
	for _, c := range s.Cgroups {
		if c.V2 && (s.CgroupV2 || c.Hierarchy == cgroupRoot) {
			b.mount(c.Dir, cgroupRoot, "", unix.MS_BIND, "")
			return
		}
	}
	if s.CgroupV2 {
		b.do(func() error { return errors.New("this machine has no cgroup v2 hierarchy mounted") })
	}
	b.mount("tmpfs", cgroupRoot, "tmpfs", 0, "mode=755")
	for _, c := range s.Cgroups {
		b.mount(c.Dir, c.Hierarchy, "", unix.MS_BIND, "")
	}
	// Joined controllers, as cpu,cpuacct, have a link each.
	entries, _ := os.ReadDir(cgroupRoot)
	for _, entry := range entries {
		path := filepath.Join(cgroupRoot, entry.Name())
		if target, err := os.Readlink(path); err == nil {
			b.do(func() error { return os.Symlink(target, newRoot+path) })
		}
	}
}
