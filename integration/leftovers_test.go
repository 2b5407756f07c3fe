//go:build integration

package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
)

// nothingLeft fails unless every trace of containers and shims goes away.
func (h *host) nothingLeft() {
	h.Helper()
	var left []string
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if left = h.leftovers(); len(left) == 0 {
			return
		}
	}
	h.Fatalf("left behind:\n%s", strings.Join(left, "\n"))
}

func (h *host) leftovers() []string {
	var left []string
	for _, pid := range allPids() {
		if !slices.Contains([]int{1, os.Getpid(), h.daemon.Pid()}, pid) {
			left = append(left, fmt.Sprintf("process %d: %s", pid, commandLine(pid)))
		}
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter("/run/containerd"))
	h.NoError(err)
	for _, mount := range mounts {
		left = append(left, "mount "+mount.Mountpoint)
	}
	// runc leaves the cgroup that is named after the namespace to the next container.
	for _, dir := range sandbox.Cgroups("/sys/fs/cgroup") {
		if parent := filepath.Base(filepath.Dir(dir)); parent == namespace || parent == criNamespace {
			left = append(left, "cgroup "+dir)
		}
	}
	// crun keeps hidden folders beside the containers' state, which all containers share.
	for _, pattern := range []string{"/run/containerd/s/*", filepath.Dir(bundles) + "/*/*", "/run/containerd/runc/*/[^.]*", "/tmp/pty*", "/tmp/runc-process*"} {
		files, _ := filepath.Glob(pattern)
		left = append(left, files...)
	}
	for _, target := range descriptors(h.daemon.Pid()) {
		if strings.HasPrefix(target, bundles) {
			left = append(left, "containerd's descriptor for "+target)
		}
	}
	return left
}

func allPids() []int {
	var pids []int
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

func commandLine(pid int) string {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return strings.TrimSpace(strings.ReplaceAll(string(content), "\x00", " "))
}

// pidsOf finds the sandbox's processes whose command line contains text.
func pidsOf(text string) []int {
	return slices.DeleteFunc(allPids(), func(pid int) bool { return !strings.Contains(commandLine(pid), text) })
}

func parentOf(pid int) int {
	return node.StatusField(pid, "PPid")
}

// descriptors lists what a process has open.
func descriptors(pid int) []string {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	var targets []string
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}
