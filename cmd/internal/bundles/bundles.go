// Package bundles finds the OCI bundles of the host's containers.
package bundles

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"nvshim/cmd/internal/process"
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
	// Podman keeps the bundle on disk, and the pid under /run.
	for _, path := range []string{b.Dir + "/init.pid", strings.Replace(b.Dir, "/var/lib/", "/run/", 1) + "/pidfile"} {
		content, _ := os.ReadFile(path)
		pid, parseErr := strconv.Atoi(strings.TrimSpace(string(content)))
		info, statErr := os.Stat(path)
		if parseErr != nil || statErr != nil {
			continue
		}
		// A later bearer of the pid is younger than the file, unless the clock has been
		// set since. Then the cgroup tells, which is usually named after the container.
		if started := process.Process(pid).Started(); !started.IsZero() && (started.Before(info.ModTime().Add(time.Second)) || process.Process(pid).InCgroupOf(b.ID)) {
			return pid
		}
	}
	return 0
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
