package memlimit

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/cgroups/v3"

	"nvshim/gpu/internal/host/kernel"
)

const cgroupRoot = "/sys/fs/cgroup"

// podName matches the name of a pod's cgroup under kubelet's cgroupfs and systemd drivers.
var podName = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(pod[0-9a-f-]+|.*kubepods.*-pod[0-9a-f_]+\.slice)$`)
})

// place holds the folders of a container's cgroups.
type place struct {
	// process is the cgroup of the container's processes.
	process string
	// container is the same as process, except that crun makes a further cgroup in a systemd scope.
	container string
	// pod is "" if the container is not in a pod's cgroup.
	pod string
}

func placeOfProcess(pid int) (place, error) {
	_, group, err := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return place{}, err
	}
	if group == "" || group == "/" {
		return place{}, errors.New("the container has no cgroup of its own")
	}
	return placeOf(filepath.Join(cgroupRoot, group)), nil
}

func placeOf(process string) place {
	p := place{process: process, container: process}
	// A pod can rename crun's cgroup with an annotation, so there the name does not count.
	parent := filepath.Dir(process)
	if strings.HasSuffix(parent, ".scope") && (filepath.Base(process) == "container" || isPod(filepath.Dir(parent))) {
		p.container = parent
	}
	if pod := filepath.Dir(p.container); isPod(pod) {
		p.pod = pod
	}
	return p
}

func isPod(cgroup string) bool {
	return strings.Contains(filepath.Dir(cgroup), "kubepods") && podName().MatchString(filepath.Base(cgroup))
}

// charged returns the container's innermost cgroup that has the controller, or "" if none has. The
// driver charges that cgroup. Under misc it would accept a limit on one further in, and never apply it.
func (p place) charged(controller kernel.Controller) string {
	for _, cgroup := range []string{p.process, p.container} {
		available, _ := os.ReadFile(filepath.Join(cgroup, "cgroup.controllers"))
		if slices.Contains(strings.Fields(string(available)), string(controller)) {
			return cgroup
		}
	}
	return ""
}

// otherContainers returns the cgroups of the pod's other containers.
func (p place) otherContainers() ([]string, error) {
	all, err := children(p.pod)
	return slices.DeleteFunc(all, func(cgroup string) bool { return cgroup == p.container }), err
}

// containersOfOtherPods leaves out what it cannot read, because pods come and go meanwhile.
func (p place) containersOfOtherPods() []string {
	// Guaranteed pods lie in kubelet's top cgroup, and the others one level below.
	top := filepath.Dir(p.pod)
	if class := strings.TrimSuffix(top, ".slice"); strings.HasSuffix(class, "burstable") || strings.HasSuffix(class, "besteffort") {
		top = filepath.Dir(top)
	}
	var containers []string
	var visit func(cgroup string)
	visit = func(cgroup string) {
		below, _ := children(cgroup)
		switch {
		case cgroup == p.pod:
		case isPod(cgroup):
			containers = append(containers, below...)
		default:
			for _, child := range below {
				visit(child)
			}
		}
	}
	visit(top)
	return containers
}

func children(cgroup string) ([]string, error) {
	entries, err := os.ReadDir(cgroup)
	var folders []string
	for _, entry := range entries {
		if entry.IsDir() {
			folders = append(folders, filepath.Join(cgroup, entry.Name()))
		}
	}
	return folders, err
}

// isEmpty reports whether the processes of a cgroup have all ended.
func isEmpty(cgroup string) bool {
	events, _ := os.ReadFile(filepath.Join(cgroup, "cgroup.events"))
	return strings.Contains(string(events), "populated 0")
}
