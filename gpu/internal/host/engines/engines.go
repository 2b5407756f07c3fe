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
	{program.MicroK8sContainerd, containerdReadsGroups},
	{program.K3sContainerd, containerdReadsGroups},
	{program.RKE2Containerd, containerdReadsGroups},
	{program.K0sContainerd, containerdReadsGroups},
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

// answer is what a build said when it was asked for its version.
type answer struct {
	version version.Version
	asked   time.Time
}

// retryAfter limits how often a program that told no version is asked again. It may only have been
// too slow, or have lacked a library during an upgrade.
const retryAfter = time.Minute

var (
	// answersMutex guards answers, which spares a caller that polls from running each engine every time.
	answersMutex sync.Mutex
	answers      = map[build]answer{}
)

// versionOf returns an empty version, which is older than any other, if the program does not tell.
func versionOf(path string) version.Version {
	info, err := os.Stat(path)
	if err != nil {
		return nil
	}
	key := build{path: path, size: info.Size(), modified: info.ModTime().UnixNano()}
	answersMutex.Lock()
	defer answersMutex.Unlock()
	if last := answers[key]; len(last.version) == 0 && time.Since(last.asked) >= retryAfter {
		answers[key] = answer{version: askVersion(path), asked: time.Now()}
	}
	return answers[key].version
}

func askVersion(path string) version.Version {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	output, _ := exec.CommandContext(ctx, path, "--version").Output()
	told, _ := version.Parse(string(regexp.MustCompile(`\d+\.\d+\.\d+`).Find(output)))
	return told
}
