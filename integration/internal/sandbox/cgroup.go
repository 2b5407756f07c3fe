package sandbox

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// InitCgroup holds the sandbox's own processes on cgroup v2, where a cgroup
	// with processes cannot hand controllers to its children.
	InitCgroup = "init"
)

// cgroup is the sandbox's subtree in one hierarchy. Cgroups outlive namespaces,
// so they are made and removed from outside.
type cgroup struct {
	Hierarchy, Dir string
	V2             bool
}

// createCgroups returns what it has created, even with an error.
func createCgroups() ([]cgroup, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(cgroupRoot))
	if err != nil {
		return nil, err
	}
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	name := "nvshim-testbed-" + rand.Text()
	var cgroups []cgroup
	for _, mount := range mounts {
		if !strings.HasPrefix(mount.FSType, "cgroup") {
			continue
		}
		c := cgroup{Hierarchy: mount.Mountpoint, V2: mount.FSType == "cgroup2"}
		parent := c.Hierarchy
		if !c.V2 {
			parent = ownV1Cgroup(mount, string(membership))
		}
		c.Dir = filepath.Join(parent, name)
		if err := os.Mkdir(c.Dir, 0o755); err != nil {
			return cgroups, err
		}
		cgroups = append(cgroups, c)
		// A new v1 cpuset is empty, and admits no process.
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
			if inherited, err := os.ReadFile(filepath.Join(parent, file)); err == nil && !c.V2 {
				if err := os.WriteFile(filepath.Join(c.Dir, file), inherited, 0); err != nil {
					return cgroups, err
				}
			}
		}
	}
	return cgroups, nil
}

// ownV1Cgroup keeps the sandbox under whatever limits this process has.
func ownV1Cgroup(mount *mountinfo.Info, membership string) string {
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controller, _, _ := strings.Cut(fields[1], ",")
		if slices.Contains(strings.Split(mount.VFSOptions, ","), controller) {
			return filepath.Join(mount.Mountpoint, strings.TrimPrefix(fields[2], mount.Root))
		}
	}
	return mount.Mountpoint
}

func join(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}

// enterCgroups moves the process into the cgroups, and the calling thread into a cgroup
// namespace that has them as its root.
func enterCgroups(cgroups []cgroup) error {
	for _, c := range cgroups {
		if err := join(c.Dir); err != nil {
			return err
		}
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("enter a cgroup namespace: %w", err)
	}
	return nil
}

// leaveCgroupRoot moves the process on to InitCgroup.
func leaveCgroupRoot(cgroups []cgroup) error {
	for _, c := range cgroups {
		if leaf := filepath.Join(c.Dir, InitCgroup); c.V2 {
			return errors.Join(os.Mkdir(leaf, 0o755), join(leaf))
		}
	}
	return nil
}

// delegateControllers gives the sandbox's child cgroups all of its controllers. On cgroup v1
// they have them anyway.
func delegateControllers() error {
	available, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for controller := range strings.FieldsSeq(string(available)) {
		err = errors.Join(err, os.WriteFile(cgroupRoot+"/cgroup.subtree_control", []byte("+"+controller), 0))
	}
	return err
}

// Cgroups lists dir and the cgroups below it, parents first.
func Cgroups(dir string) []string {
	var dirs []string
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// thaw lets the processes below a cgroup end: on cgroup v1 a frozen process outlasts SIGKILL.
func thaw(top string) {
	for _, dir := range Cgroups(top) {
		_ = os.WriteFile(filepath.Join(dir, "freezer.state"), []byte("THAWED"), 0)
	}
}

func removeCgroups(cgroups []cgroup) error {
	var errs []error
	// The kernel releases the last processes a moment after their parent has gone.
	deadline := time.Now().Add(10 * time.Second)
	for _, c := range cgroups {
		for _, dir := range slices.Backward(Cgroups(c.Dir)) {
			err := os.Remove(dir)
			for ; errors.Is(err, unix.EBUSY) && time.Now().Before(deadline); err = os.Remove(dir) {
				time.Sleep(10 * time.Millisecond)
			}
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
