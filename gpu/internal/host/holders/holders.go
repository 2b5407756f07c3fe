// Package holders tells whether a container still has the devices of a DRA claim. kubelet cannot be
// relied on for that: it unprepares the claim of a pod that was deleted by force within a minute, even
// if the pod's containers are still in their grace period.
//
// A claim's hook marks each container's cgroup with an extended attribute. The mark disappears with the
// cgroup, and a driver without any capability can read it.
package holders

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/cgroups/v3"
	"golang.org/x/sys/unix"
)

const (
	// HostCgroups is where the host has its cgroups.
	HostCgroups = "/sys/fs/cgroup"

	// markPrefix, followed by a claim's UID, is the name of a mark. Containers outlive an upgrade, so it must not change.
	markPrefix = "user.nvshim.claim."
	// Under cgroup v1, the marks are in the hierarchy of the controller that gives access to the GPUs.
	v1Controller = "devices"
)

// Mark records that the container with the given first process has a claim.
func Mark(pid int, claimUID string) error {
	v1, group, err := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return err
	}
	hierarchy := HostCgroups
	if v1Group, isV1 := v1[v1Controller]; isV1 {
		hierarchy, group = filepath.Join(HostCgroups, v1Controller), v1Group
	}
	// A mark on the root would stay until the next reboot.
	if group == "" || group == "/" {
		return fmt.Errorf("process %d has no cgroup of its own", pid)
	}
	return os.NewSyscallError("setxattr", unix.Setxattr(filepath.Join(hierarchy, group), markPrefix+claimUID, []byte{'1'}, 0))
}

// Find returns the cgroup of one holder of each claim that has any, by the claim's UID. root is where
// this process sees HostCgroups. The cgroups' paths are relative to their hierarchy.
func Find(root string) (map[string]string, error) {
	if _, err := os.Stat(filepath.Join(root, "cgroup.controllers")); err != nil {
		root = filepath.Join(root, v1Controller)
	}
	found := map[string]string{}
	names := make([]byte, 64<<10)
	err := fs.WalkDir(os.DirFS(root), ".", func(path string, entry fs.DirEntry, err error) error {
		// Cgroups come and go during the walk, so only an unreadable root is an error.
		if err != nil && path == "." {
			return fmt.Errorf("cannot look for the containers of claims in %s: %w", root, err)
		}
		if err == nil && entry.IsDir() {
			size, _ := unix.Listxattr(filepath.Join(root, path), names)
			for name := range strings.SplitSeq(string(names[:max(0, size)]), "\x00") {
				if uid, isMark := strings.CutPrefix(name, markPrefix); isMark {
					found[uid] = "/" + path
				}
			}
		}
		return nil
	})
	return found, err
}
