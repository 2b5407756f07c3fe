package kubelet

import (
	"fmt"
	"os"
	"regexp"
	"strings"
)

// PodOfProcess returns the UID of the pod in whose cgroup a process runs. It returns "" if the
// process belongs to no pod, or if the caller cannot see the process.
func PodOfProcess(pid uint32) string {
	cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	return podInCgroups(string(cgroups))
}

// podInCgroups finds the cgroup that kubelet names "pod<UID>", or "<parents>-pod<UID>.slice" with
// underscores for dashes under systemd. A static pod's UID has no dashes. The outermost match
// counts, because a container may be able to name the cgroups below its own.
func podInCgroups(cgroups string) string {
	match := regexp.MustCompile(`(?m)[/-]pod([0-9a-f_-]{32,36})(\.slice|/|$)`).FindStringSubmatch(cgroups)
	if match == nil {
		return ""
	}
	return strings.ReplaceAll(match[1], "_", "-")
}

// Unit is one of the ids that a device plugin offers under a resource name.
type Unit struct {
	Resource, ID string
}

// PodsByUnit returns the UID of the pod that holds each allocated unit. The result is empty if the
// checkpoint is unreadable.
func (d Dir) PodsByUnit() map[Unit]string {
	entries, _ := d.entries()
	pods := map[Unit]string{}
	for _, entry := range entries {
		for _, id := range entry.ids() {
			pods[Unit{entry.ResourceName, id}] = entry.PodUID
		}
	}
	return pods
}
