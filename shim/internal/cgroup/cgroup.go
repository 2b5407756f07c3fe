// Package cgroup reads a container's statistics and watches it for OOM kills,
// on cgroup v1 and v2.
//
// The package reads the statistics from the kernel's files itself. The cgroup1 and cgroup2
// packages of containerd/cgroups could do that, but would link eBPF and D-Bus into the shim.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/cgroups/v3"
	"github.com/containerd/errdefs"
	"github.com/moby/sys/mountinfo"
	"google.golang.org/protobuf/proto"
)

const mountPoint = "/sys/fs/cgroup"

// Group is the cgroup of one container.
type Group struct {
	// unified is set on cgroup v2, controllers on v1.
	unified     folder
	controllers map[string]folder
}

func isUnified() bool {
	return cgroups.Mode() == cgroups.Unified
}

// V2 returns the cgroup v2 group whose files are in dir.
func V2(dir string) *Group {
	return &Group{unified: folder(dir)}
}

// Of returns the cgroup that a process is in.
func Of(pid int) (*Group, error) {
	v1Paths, v2Path, err := cgroups.ParseCgroupFileUnified("/proc/" + strconv.Itoa(pid) + "/cgroup")
	if err != nil {
		return nil, err
	}
	if isUnified() {
		return V2(locate(mountPoint, v2Path)), nil
	}
	group := &Group{controllers: map[string]folder{}}
	for _, controller := range []string{"cpu", "cpuacct", "memory", "pids", "blkio", "hugetlb", "rdma"} {
		if path, ok := v1Paths[controller]; ok {
			group.controllers[controller] = folder(locate(filepath.Join(mountPoint, controller), path))
		}
	}
	return group, nil
}

// locate returns the folder of a cgroup path. If the shim runs in a container that has no cgroup
// namespace, only a subtree of the cgroups is mounted at hierarchy.
func locate(hierarchy, path string) string {
	direct := filepath.Join(hierarchy, path)
	if folder(direct).exists() {
		return direct
	}
	hierarchy, _ = filepath.EvalSymlinks(hierarchy)
	mounts, _ := mountinfo.GetMounts(mountinfo.SingleEntryFilter(hierarchy))
	for _, mount := range mounts {
		if rest, ok := strings.CutPrefix(path, mount.Root); ok {
			return filepath.Join(hierarchy, rest)
		}
	}
	return direct
}

// Stats returns a cgroup1 or cgroup2 Metrics message, depending on the cgroup's version.
func (g *Group) Stats() (proto.Message, error) {
	if g.unified.exists() {
		return statsV2(g.unified), nil
	}
	for _, folder := range g.controllers {
		if folder.exists() {
			return statsV1(g.controllers), nil
		}
	}
	return nil, fmt.Errorf("the container's cgroup is gone: %w", errdefs.ErrNotFound)
}

// Join moves a process into the existing cgroup at path. On cgroup v1, it does so in every
// hierarchy that has that path.
func Join(path string, pid int) error {
	hierarchies := []string{mountPoint}
	if !isUnified() {
		hierarchies, _ = filepath.Glob(mountPoint + "/*")
	}
	joined := false
	for _, hierarchy := range hierarchies {
		err := folder(filepath.Join(hierarchy, path)).write("cgroup.procs", strconv.Itoa(pid))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		joined = joined || err == nil
	}
	if !joined {
		return fmt.Errorf("no cgroup %s exists under %s", path, mountPoint)
	}
	return nil
}
