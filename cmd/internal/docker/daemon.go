// Package docker finds the host's dockerd, and reads and edits its daemon.json.
package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/cmd/internal/process"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

const (
	// DefaultConfig is the file that dockerd reads unless it is told otherwise.
	DefaultConfig = "/etc/docker/daemon.json"
	// Unit is the systemd unit that runs dockerd.
	Unit = "docker"
)

// ErrNotFound means that the host seems to have no dockerd.
var ErrNotFound error = problem.Causef("dockerd was not found").Remedyf("install Docker Engine on this host")

// Daemon is one installation of dockerd, which may or may not be running.
type Daemon struct {
	// Program and Config are the paths of the executable and of daemon.json, which need not exist.
	Program, Config string
	// Started is the zero time unless the daemon is running with Config.
	Started time.Time
	// DefaultRuntimeFlag is the value of the running daemon's --default-runtime.
	DefaultRuntimeFlag string

	dataRootFlag string
	// featureFlags and cdiFolderFlags are the values of its --feature and --cdi-spec-dir.
	featureFlags, cdiFolderFlags []string
}

// Find returns the daemon with the given config file, which is absolute or empty. It prefers a running one.
func Find(config string) (Daemon, error) {
	for _, p := range process.Named("dockerd") {
		daemon := Daemon{
			Program: p.Executable(), Config: cmp.Or(p.PathFlag("config-file"), DefaultConfig), Started: p.Started(),
			DefaultRuntimeFlag: p.Flag("default-runtime"), dataRootFlag: p.PathFlag("data-root"),
			featureFlags: p.Flags("feature"), cdiFolderFlags: p.Flags("cdi-spec-dir"),
		}
		if config == "" || config == daemon.Config {
			return daemon, nil
		}
	}
	if path := program.Find("dockerd"); path != "" {
		return Daemon{Program: path, Config: cmp.Or(config, DefaultConfig)}, nil
	}
	if _, err := os.Stat("/snap/docker/current"); err == nil {
		return Daemon{}, problem.Causef("Docker is installed as a snap, which cannot run this host's programs").Remedyf("install it from a .deb or an .rpm")
	}
	return Daemon{}, ErrNotFound
}

// run runs dockerd. If that fails, the error is the last line of its output.
func (d Daemon) run(ctx context.Context, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, d.Program, args...).CombinedOutput()
	text := strings.TrimSpace(string(output))
	if err != nil && text != "" {
		return "", errors.New(text[strings.LastIndexByte(text, '\n')+1:])
	}
	return text, err
}

// Validate has dockerd check the given content of daemon.json. Before Docker 23, it checks nothing.
func (d Daemon) Validate(ctx context.Context, content string) error {
	help, err := d.run(ctx, "--help")
	if err != nil || !strings.Contains(help, "--validate") {
		return err
	}
	dir, err := os.MkdirTemp("", "nvshim")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	draft := dir + "/daemon.json"
	if err := os.WriteFile(draft, []byte(content), 0o600); err != nil {
		return err
	}
	if _, err := d.run(ctx, "--validate", "--config-file", draft); err != nil {
		return errors.New(strings.ReplaceAll(err.Error(), draft, d.Config))
	}
	return nil
}

// DefaultRuntime returns the name of the runtime for containers that name none.
func (d Daemon) DefaultRuntime(settings Settings) string {
	return cmp.Or(d.DefaultRuntimeFlag, settings.DefaultRuntime, "runc")
}

// ServesGPUsThroughCDI reports whether dockerd can turn --gpus into devices of our CDI file. That
// takes Docker 29.2, and settings that neither disable CDI nor leave out the file's folder.
func (d Daemon) ServesGPUsThroughCDI(ctx context.Context, settings Settings) bool {
	// A version that cannot be read counts as an old one, whose way works on every release.
	output, _ := d.run(ctx, "--version")
	version := make([]int, 2)
	_, _ = fmt.Sscanf(output, "Docker version %d.%d", &version[0], &version[1])
	enabled, isSet := settings.Features["cdi"]
	if slices.Contains(d.featureFlags, "cdi=false") || (isSet && !enabled) {
		return false
	}
	hasUsualFolders := settings.CDIFolders == nil && len(d.cdiFolderFlags) == 0
	readsFolder := hasUsualFolders || slices.ContainsFunc(slices.Concat(settings.CDIFolders, d.cdiFolderFlags), func(folder string) bool {
		return strings.TrimPrefix(filepath.Clean(folder), "/var") == "/run/cdi"
	})
	return slices.Compare(version, []int{29, 2}) >= 0 && readsFolder
}

// NeedsRestart reports whether the daemon is running, and its config has changed since it started.
func (d Daemon) NeedsRestart() bool {
	return process.ChangedSince(d.Started, d.Config)
}

// ContainersWith returns the names of the containers, running or not, whose runtime matches.
func (d Daemon) ContainersWith(settings Settings, matches func(runtime string) bool) []string {
	var names []string
	folders, _ := filepath.Glob(cmp.Or(d.dataRootFlag, settings.DataRoot, "/var/lib/docker") + "/containers/*")
	for _, folder := range folders {
		var container struct{ Name, Runtime string }
		for _, file := range []string{"/config.v2.json", "/hostconfig.json"} {
			content, _ := os.ReadFile(folder + file)
			_ = json.Unmarshal(content, &container)
		}
		if matches(container.Runtime) {
			names = append(names, strings.TrimPrefix(container.Name, "/"))
		}
	}
	slices.Sort(names)
	return names
}
