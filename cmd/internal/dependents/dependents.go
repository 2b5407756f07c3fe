// Package dependents finds the running containers that need a part of the installation, so that
// the part is not removed under them. It sees root's engines, and must run as root in the host's
// mount and PID namespaces. Where it cannot tell, it returns an error and not an empty list.
package dependents

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/text"
)

// Container is a running container, or a whole pod.
type Container struct {
	// Namespace is containerd's, or empty under another engine. For a pod, ID is its sandbox's.
	Namespace string `json:"namespace,omitempty"`
	ID        string `json:"id"`
	// PodNamespace and PodName are empty outside Kubernetes.
	PodNamespace string `json:"podNamespace,omitempty"`
	PodName      string `json:"podName,omitempty"`
	// NamesHandler is set if the pod's RuntimeClass selects one of our handlers. Only OfHandlers finds that out.
	NamesHandler bool `json:"namesHandler,omitempty"`
	HasGPUs      bool `json:"hasGPUs,omitempty"`
}

// String returns a name for lists, such as "pod default/train". It is safe to print.
func (c Container) String() string {
	if c.PodName != "" {
		return text.Printable(fmt.Sprintf("pod %.63s/%.253s", c.PodNamespace, c.PodName))
	}
	id := c.ID
	// Engines show and accept the start of a random id.
	if len(id) == 64 && strings.Trim(id, "0123456789abcdef") == "" {
		id = id[:12]
	}
	return text.Printable("container " + strings.TrimPrefix(c.Namespace+"/"+id, "/"))
}

// Merge returns the containers of all the lists in order, and each of them once.
func Merge(lists ...[]Container) []Container {
	all := slices.Concat(lists...)
	slices.SortFunc(all, func(a, b Container) int {
		return cmp.Or(cmp.Compare(a.String(), b.String()), cmp.Compare(a.ID, b.ID))
	})
	var merged []Container
	for _, c := range all {
		if last := len(merged) - 1; last >= 0 && merged[last].Namespace == c.Namespace && merged[last].ID == c.ID {
			merged[last].NamesHandler = merged[last].NamesHandler || c.NamesHandler
			merged[last].HasGPUs = merged[last].HasGPUs || c.HasGPUs
		} else {
			merged = append(merged, c)
		}
	}
	return merged
}

// OfHandlers returns the pods that would be harmed if our handlers left the daemon's config.
//
// containerd looks a pod's handler up by name for each exec and each new container, so a pod that
// names one of ours needs it. A pod that got GPUs or the driver from the default handler counts too,
// and so does one that is yet to get its allocation from it.
//
// Any other pod under the default handler needs only the programs, with one exception. A pod keeps
// the runtime type that it started with, but not the runtime_path. So if the handler has our own
// type and the shim is not on containerd's PATH, the pod could start no further container. A
// handler of containerd's own type avoids that, and so does a link to the shim in /usr/local/bin.
func OfHandlers(ctx context.Context, daemon containerd.Daemon) ([]Container, error) {
	tasks, err := runningTasks()
	tasks = slices.DeleteFunc(tasks, func(t task) bool { return !t.isInContainerdPod() })
	if err != nil || len(tasks) == 0 {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	live, err := daemon.Serving(ctx)
	if err != nil {
		// The pods are another daemon's if this one has no CRI.
		if config, configErr := daemon.Current(ctx); configErr == nil && config.CRIDisabled() {
			return nil, nil
		}
		return nil, fmt.Errorf("cannot tell which pods use the handler, as %w", err)
	}
	named, err := live.NamedHandlers(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot tell which pods use the handler, as %w", err)
	}
	namesOurs := func(sandbox string) bool { return slices.Contains(live.OurHandlers, named[sandbox]) }
	needsPath := live.DefaultType == containerd.RuntimeType && !daemon.FindsShimByName()
	pods := containersWith(tasks, func(t task) bool {
		handler, isThisDaemons := named[t.Sandbox]
		isOurSandbox := t.ID == t.Sandbox && slices.ContainsFunc(t.runners, isOurs)
		needsDefault := handler == "" && isOurSandbox && slices.Contains(live.OurHandlers, live.DefaultHandler) && (needsPath || t.allocated.ByRuntime)
		return isThisDaemons && (t.Edited || namesOurs(t.Sandbox) || needsDefault)
	})
	for i := range pods {
		pods[i].NamesHandler = namesOurs(pods[i].ID)
	}
	return pods, nil
}

// OfCDIFile returns the containers that got devices through our CDI file, and need it to start again.
// It includes the pods whose allocation is in CDI names, because that does not tell whose file has them.
func OfCDIFile() ([]Container, error) {
	tasks, err := runningTasks()
	return containersWith(tasks, func(t task) bool { return t.CDI || t.allocated.ByCDI }), err
}

// OfPrograms returns the containers whose shim, OCI runtime or hook is one of our programs in dir.
// containerd loses a container at its next start if the file of the container's shim is missing.
func OfPrograms(dir string) ([]Container, error) {
	tasks, err := runningTasks()
	dir = resolved(dir)
	return containersWith(tasks, func(t task) bool {
		return slices.ContainsFunc(t.programs(), func(path string) bool {
			target := resolved(path)
			return (isOurs(path) && resolved(filepath.Dir(path)) == dir) || (isOurs(target) && filepath.Dir(target) == dir)
		})
	}), err
}

// OfLinks returns the containers whose OCI runtime or hook is one of the given paths.
func OfLinks(links []string) ([]Container, error) {
	tasks, err := runningTasks()
	return containersWith(tasks, func(t task) bool { return t.runsOneOf(links) }), err
}

// OfDockerRuntimes returns Docker's containers whose OCI runtime is one of the given programs.
// Docker looks a container's runtime up by name at each start, whether the container has GPUs or not.
func OfDockerRuntimes(programs []string) ([]Container, error) {
	tasks, err := runningTasks()
	// With userns-remap, the name of Docker's namespace has a suffix.
	return containersWith(tasks, func(t task) bool { return strings.HasPrefix(t.Namespace, "moby") && t.runsOneOf(programs) }), err
}

func isOurs(program string) bool {
	name := filepath.Base(program)
	return name == containerd.ShimName || name == "nvshim" || strings.HasPrefix(name, containerd.WrapperName)
}

// resolved follows links, such as /bin to /usr/bin. It leaves a missing path as it is.
func resolved(path string) string {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return filepath.Clean(path)
	}
	return target
}
