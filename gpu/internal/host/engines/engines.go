// Package engines finds out which CDI files the host's container engines can read.
package engines

import (
	"context"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"time"

	"nvshim/gpu/internal/version"
	"nvshim/internal/program"
)

// engine is a program that reads CDI files, with its first release that knows version 0.7.0.
type engine struct {
	program          string
	readsGroupsSince version.Version
}

var containerdReadsGroups = version.Version{1, 7, 16}

var known = []engine{
	{"containerd", containerdReadsGroups},
	// MicroK8s, k3s, RKE2 and k0s keep their own containerd outside PATH.
	{"/snap/microk8s/current/bin/containerd", containerdReadsGroups},
	{"/var/lib/rancher/k3s/data/current/bin/containerd", containerdReadsGroups},
	{"/var/lib/rancher/rke2/bin/containerd", containerdReadsGroups},
	{"/var/lib/k0s/bin/containerd", containerdReadsGroups},
	{"dockerd", version.Version{26, 1}},
	{"podman", version.Version{5, 1}},
	{"crio", version.Version{1, 30}},
}

// AllReadGroups reports whether every engine can read a CDI file that names groups. It reports
// false if it finds no engine, as it does from inside a pod.
func AllReadGroups() bool {
	found := false
	for _, e := range known {
		for path := range program.All(e.program) {
			if versionOf(path).Compare(e.readsGroupsSince) < 0 {
				return false
			}
			found = true
		}
	}
	return found
}

// build identifies one content of an executable.
type build struct {
	path           string
	size, modified int64
}

var (
	// versionsMutex guards versions, which spares a caller that polls from running each engine every time.
	versionsMutex sync.Mutex
	versions      = map[build]version.Version{}

	versionPattern = regexp.MustCompile(`\d+\.\d+\.\d+`)
)

// versionOf returns an empty version, which is older than any other, if the program does not tell.
func versionOf(path string) version.Version {
	info, err := os.Stat(path)
	if err != nil {
		return nil
	}
	key := build{path: path, size: info.Size(), modified: info.ModTime().UnixNano()}
	versionsMutex.Lock()
	defer versionsMutex.Unlock()
	if _, asked := versions[key]; !asked {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		output, _ := exec.CommandContext(ctx, path, "--version").Output()
		versions[key], _ = version.Parse(string(versionPattern.Find(output)))
	}
	return versions[key]
}
