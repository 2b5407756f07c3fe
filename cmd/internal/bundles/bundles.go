// Package bundles finds the OCI bundles of the host's containers.
package bundles

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"nvshim/cmd/internal/process"
	"nvshim/gpu"
	"nvshim/internal/problem"
	"nvshim/internal/rootless"
)

// Bundle is the folder that holds a container's config.json.
type Bundle struct {
	// Namespace is containerd's, or empty under another engine.
	Namespace, ID string
	Dir           string
	// pidFile is Podman's or CRI-O's, which is not in the bundle.
	pidFile string
}

const taskFolder = "io.containerd.runtime.v2.task"

// All returns the bundles of containerd, wherever its state is, and those of
// Podman and CRI-O. Root gets those of root's engines, and an ordinary user those of the user's
// rootless engines.
func All() []Bundle {
	if !rootless.Active() {
		return folders{containerdStates: containerdStates(), runRoot: "/run/containers/storage", graphRoot: "/var/lib/containers/storage"}.bundles()
	}
	runtimeDir := rootless.RuntimeDir()
	if runtimeDir == "" {
		return nil
	}
	data := cmp.Or(os.Getenv("XDG_DATA_HOME"), os.Getenv("HOME")+"/.local/share")
	return folders{
		containerdStates: []string{runtimeDir + "/containerd/" + taskFolder},
		runRoot:          runtimeDir + "/containers",
		graphRoot:        data + "/containers/storage",
	}.bundles()
}

// folders are where one user's engines keep their bundles.
type folders struct {
	containerdStates []string
	// Podman and CRI-O keep the pid in runRoot. The bundle is there too, or in graphRoot.
	runRoot, graphRoot string
}

func (f folders) bundles() []Bundle {
	var all []Bundle
	for _, state := range f.containerdStates {
		configs, _ := filepath.Glob(state + "/*/*/config.json")
		for _, config := range configs {
			dir := filepath.Dir(config)
			all = append(all, Bundle{Namespace: filepath.Base(filepath.Dir(dir)), ID: filepath.Base(dir), Dir: dir})
		}
	}
	for _, storage := range []string{f.runRoot, f.graphRoot} {
		configs, _ := filepath.Glob(storage + "/*-containers/*/userdata/config.json")
		for _, config := range configs {
			dir := filepath.Dir(config)
			if id := filepath.Base(filepath.Dir(dir)); !slices.ContainsFunc(all, func(b Bundle) bool { return b.ID == id }) {
				all = append(all, Bundle{ID: id, Dir: dir, pidFile: f.runRoot + strings.TrimPrefix(dir, storage) + "/pidfile"})
			}
		}
	}
	return all
}

// containerdStates returns the usual task folders, and any other in which a shim
// has its working directory.
func containerdStates() []string {
	states := []string{"/run/containerd/" + taskFolder, "/run/k3s/containerd/" + taskFolder}
	for _, p := range process.OfHost() {
		if state, _, found := strings.Cut(p.Dir(), "/"+taskFolder+"/"); found {
			states = append(states, state+"/"+taskFolder)
		}
	}
	slices.Sort(states)
	return slices.Compact(states)
}

// LivePid returns the pid of the container's first process, or 0 if that has ended.
func (b Bundle) LivePid() int {
	for _, path := range []string{b.Dir + "/init.pid", b.pidFile} {
		content, _ := os.ReadFile(path)
		pid, parseErr := strconv.Atoi(strings.TrimSpace(string(content)))
		info, statErr := os.Stat(path)
		if parseErr != nil || statErr != nil {
			continue
		}
		// A process that has reused the pid started after the file was written. Setting the clock
		// can make the container's own process look like that too, so its cgroup also counts.
		started := process.Process(pid).Started()
		if !started.IsZero() && (started.Before(info.ModTime().Add(time.Second)) || process.Process(pid).InCgroupOf(b.ID)) {
			return pid
		}
	}
	return 0
}

// Resolve finds a bundle by its path, by namespace/pod or namespace/pod/container, or by the
// start of a container's id. A path must have a slash in it. The result's Dir is absolute.
func Resolve(name string) (Bundle, error) {
	if strings.Contains(name, "/") || name == "." {
		_, err := os.Stat(filepath.Join(name, "config.json"))
		if err != nil {
			return resolvePod(name, err)
		}
		dir, err := filepath.Abs(name)
		all := All()
		if i := slices.IndexFunc(all, func(b Bundle) bool { return b.Dir == dir }); i >= 0 {
			return all[i], nil
		}
		return Bundle{ID: filepath.Base(dir), Dir: dir, pidFile: dir + "/pidfile"}, err
	}
	matches := slices.DeleteFunc(All(), func(b Bundle) bool { return name == "" || !strings.HasPrefix(b.ID, name) })
	if slices.ContainsFunc(matches, func(b Bundle) bool { return b.ID == name }) {
		matches = slices.DeleteFunc(matches, func(b Bundle) bool { return b.ID != name })
	}
	switch len(matches) {
	case 0:
		return Bundle{}, problem.Causef("no container has the id %q", name).Remedyf("run this while its task exists, as the user that its engine runs as, or name its bundle as a path")
	case 1:
		return matches[0], nil
	default:
		return Bundle{}, problem.Causef("%d containers match %q", len(matches), name).Remedyf("write more of the id, or name a bundle such as %s", matches[0].Dir)
	}
}

// resolvePod finds a pod's running container. asPath says why name is not a bundle's path.
func resolvePod(name string, asPath error) (Bundle, error) {
	var match Bundle
	var names []string
	for _, b := range All() {
		holding, _ := gpu.HoldingOf(b.Dir, func() *gpu.Inventory { return nil })
		// The pause container has no name, or under CRI-O the name POD.
		pod := holding.Pod
		if pod == nil || pod.Container == "" || pod.Container == "POD" || b.LivePid() == 0 {
			continue
		}
		podName := pod.Namespace + "/" + pod.Name
		if fullName := podName + "/" + pod.Container; name == podName || name == fullName {
			match, names = b, append(names, fullName)
		}
	}
	switch len(names) {
	case 0:
		return Bundle{}, problem.Causef("%s is neither a bundle nor a pod that runs on this node (%w)", name, asPath).
			Remedyf("run this as root, and name the folder that holds config.json, or namespace/pod")
	case 1:
		return match, nil
	default:
		return Bundle{}, problem.Causef("the pod %s has %d running containers", name, len(names)).Remedyf("name one of %s", strings.Join(names, ", "))
	}
}
