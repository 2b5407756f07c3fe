// Package bundles finds the OCI bundles of the host's containers.
package bundles

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Bundle is the folder that holds a container's config.json.
type Bundle struct {
	// Namespace is containerd's, or empty under another engine.
	Namespace, ID string
	Dir           string
}

const taskFolder = "io.containerd.runtime.v2.task"

// All returns the bundles of containerd, wherever its state is, and those of
// Podman and CRI-O. Only root can see them.
func All() []Bundle {
	var all []Bundle
	for _, state := range containerdStates() {
		configs, _ := filepath.Glob(state + "/*/*/config.json")
		for _, config := range configs {
			dir := filepath.Dir(config)
			all = append(all, Bundle{Namespace: filepath.Base(filepath.Dir(dir)), ID: filepath.Base(dir), Dir: dir})
		}
	}
	for _, storage := range []string{"/run/containers/storage", "/var/lib/containers/storage"} {
		configs, _ := filepath.Glob(storage + "/*-containers/*/userdata/config.json")
		for _, config := range configs {
			dir := filepath.Dir(config)
			if id := filepath.Base(filepath.Dir(dir)); !slices.ContainsFunc(all, func(b Bundle) bool { return b.ID == id }) {
				all = append(all, Bundle{ID: id, Dir: dir})
			}
		}
	}
	return all
}

// containerdStates returns the usual task folders, and any other in which a shim
// has its working directory.
func containerdStates() []string {
	states := []string{"/run/containerd/" + taskFolder, "/run/k3s/containerd/" + taskFolder}
	links, _ := filepath.Glob("/proc/[0-9]*/cwd")
	for _, link := range links {
		dir, _ := os.Readlink(link)
		if state, _, found := strings.Cut(dir, "/"+taskFolder+"/"); found && isHostProcess(filepath.Dir(link)) {
			states = append(states, state+"/"+taskFolder)
		}
	}
	slices.Sort(states)
	return slices.Compact(states)
}

// isHostProcess is false for a container's process, and for one of another user
// than root: either could choose its working directory to pose as a shim.
func isHostProcess(proc string) bool {
	own, _ := os.Readlink("/proc/self/ns/mnt")
	theirs, _ := os.Readlink(proc + "/ns/mnt")
	status, _ := os.ReadFile(proc + "/status")
	return own == theirs && strings.Contains(string(status), "\nUid:\t0\t")
}

// Resolve takes a bundle's path, which has a slash, or the start of a container's
// id. It returns an absolute path.
func Resolve(name string) (string, error) {
	if strings.Contains(name, "/") || name == "." {
		if _, err := os.Stat(filepath.Join(name, "config.json")); err != nil {
			return "", fmt.Errorf("%s is not a bundle (%w): name the folder that holds config.json", name, err)
		}
		return filepath.Abs(name)
	}
	matches := slices.DeleteFunc(All(), func(b Bundle) bool { return name == "" || !strings.HasPrefix(b.ID, name) })
	if slices.ContainsFunc(matches, func(b Bundle) bool { return b.ID == name }) {
		matches = slices.DeleteFunc(matches, func(b Bundle) bool { return b.ID != name })
	}
	switch len(matches) {
	case 0:
		return "", fmt.Errorf("no container has the id %q: run this as root while its task exists, or name its bundle as a path", name)
	case 1:
		return matches[0].Dir, nil
	default:
		return "", fmt.Errorf("%d containers match %q: write more of the id, or name a bundle such as %s", len(matches), name, matches[0].Dir)
	}
}
