// Package containerd finds the host's containerd and asks it what its config means.
package containerd

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/cmd/internal/process"
	"nvshim/internal/problem"
)

// DefaultConfig is the file that containerd reads unless it is told otherwise.
const DefaultConfig = "/etc/containerd/config.toml"

// ErrNotFound means that the host seems to have no containerd.
var ErrNotFound = error(problem.Causef("containerd was not found").Remedyf("install it, or name it with --containerd"))

// Host is one containerd.
type Host struct {
	Program, Config string
	// Distribution is "k3s" or "rke2" if that writes Config anew at each start.
	Distribution string
	// Started is zero unless it is running with Config.
	Started time.Time
}

// Find fills in what the arguments leave empty. It prefers a containerd that is
// running, then that of k3s or RKE2, then the one on PATH.
func Find(program, config string) (Host, error) {
	var err error
	if config != "" {
		if config, err = filepath.Abs(config); err != nil {
			return Host{}, problem.Causef("cannot resolve --config (%w)", err).Remedyf("give an absolute path")
		}
	}
	candidates := slices.Concat(running(), distributions(), []Host{{Config: cmp.Or(config, DefaultConfig)}})
	host := candidates[slices.IndexFunc(candidates, func(h Host) bool { return config == "" || h.Config == config })]
	for _, name := range []string{"k3s", "rke2"} {
		if strings.HasSuffix(host.Config, "/"+name+generatedConfig) {
			host.Distribution = name
		}
	}
	if host.Program, err = exec.LookPath(cmp.Or(program, host.Program, "containerd")); err != nil {
		if program != "" {
			return Host{}, problem.Causef("cannot run --containerd (%w)", err).Remedyf("name the containerd program")
		}
		return Host{}, ErrNotFound
	}
	return host, nil
}

const generatedConfig = "/agent/etc/containerd/config.toml"

func distributions() []Host {
	var hosts []Host
	for _, h := range []Host{
		{Config: "/var/lib/rancher/k3s" + generatedConfig, Program: "/var/lib/rancher/k3s/data/current/bin/containerd"},
		{Config: "/var/lib/rancher/rke2" + generatedConfig, Program: "/var/lib/rancher/rke2/bin/containerd"},
	} {
		if _, err := os.Stat(h.Config); err == nil {
			hosts = append(hosts, h)
		}
	}
	return hosts
}

// running puts the containerd of k3s or RKE2 before one that only serves Docker.
func running() []Host {
	var hosts []Host
	for _, p := range process.OfHost() {
		args := p.Args()
		if len(args) == 0 || filepath.Base(strings.TrimSpace(args[0])) != "containerd" {
			continue
		}
		host := Host{Program: p.Executable(), Config: DefaultConfig, Started: p.Started()}
		for i, arg := range args {
			if name, value, joined := strings.Cut(strings.TrimLeft(arg, "-"), "="); arg != name && (name == "c" || name == "config") {
				if !joined && i+1 < len(args) {
					value = args[i+1]
				}
				if host.Config = value; !filepath.IsAbs(value) {
					host.Config = filepath.Join(p.Dir(), value)
				}
			}
		}
		// k3s hides its containerd's arguments, and keeps the program in its data folder.
		if dataDir, _, found := strings.Cut(host.Program, "/k3s/data/"); found && host.Config == DefaultConfig {
			host.Config = dataDir + "/k3s" + generatedConfig
		}
		// k3s is many programs in one, and goes by the name of the link.
		if filepath.Base(host.Program) != "containerd" {
			host.Program = filepath.Join(filepath.Dir(host.Program), "containerd")
		}
		switch {
		case strings.HasSuffix(host.Config, generatedConfig):
			hosts = slices.Insert(hosts, 0, host)
		case !strings.Contains(host.Config, "/docker/containerd/"): // dockerd's own, and rewritten by it
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// RestartCommand makes containerd read its config again. Containers keep running.
func (h Host) RestartCommand() []string {
	units := map[string][]string{"": {"containerd"}, "k3s": {"k3s", "k3s-agent"}, "rke2": {"rke2-server", "rke2-agent"}}[h.Distribution]
	for _, unit := range units[1:] {
		if enabled, _ := filepath.Glob("/etc/systemd/system/*.wants/" + unit + ".service"); len(enabled) > 0 {
			return []string{"systemctl", "restart", unit}
		}
	}
	return []string{"systemctl", "restart", units[0]}
}

// Imported returns the files that the main file imports.
func (h Host) Imported() []string {
	content, _ := os.ReadFile(h.Config)
	return h.importedFiles(string(content), nil)
}

// NeedsRestart reports whether the main file, an import or a template has changed
// since a running containerd started.
func (h Host) NeedsRestart() bool {
	// The start time is only as exact as the kernel's ticks.
	return !h.Started.IsZero() && h.changed().After(h.Started.Add(100*time.Millisecond))
}

func (h Host) changed() time.Time {
	files, _ := filepath.Glob(filepath.Dir(h.Config) + "/*.tmpl")
	var latest time.Time
	for _, file := range slices.Concat(files, []string{h.Config}, h.Imported()) {
		if info, err := os.Stat(file); err == nil && info.ModTime().After(latest) {
			latest = info.ModTime()
		}
	}
	return latest
}
