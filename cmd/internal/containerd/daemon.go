// Package containerd finds the host's containerd and asks it what its config means.
package containerd

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/cmd/internal/process"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// DefaultConfig is the file that containerd reads unless it is told otherwise.
const DefaultConfig = "/etc/containerd/config.toml"

// generatedConfig is where k3s and RKE2 write containerd's config, within their data folder.
const generatedConfig = "/agent/etc/containerd/config.toml"

// ErrNotFound means that the host seems to have no containerd.
var ErrNotFound error = problem.Causef("containerd was not found").Remedyf("install it, or name it with --containerd")

// Daemon is one installation of containerd, which may or may not be running.
type Daemon struct {
	// Program and Config are the paths of the executable and of the main config file.
	Program, Config string
	// Distribution is "k3s" or "rke2" if one of them generates Config at each start.
	Distribution string
	// Started is the zero time unless the daemon is running with Config.
	Started time.Time
}

// Find returns the daemon with the given executable and config file. Either may be empty.
// It prefers a running daemon, then that of k3s or RKE2, then the one on PATH.
func Find(executable, config string) (Daemon, error) {
	config, err := AbsoluteConfig(config)
	if err != nil {
		return Daemon{}, err
	}
	candidates := slices.Concat(running(), distributions(), []Daemon{{Config: cmp.Or(config, DefaultConfig)}})
	daemon := candidates[slices.IndexFunc(candidates, func(d Daemon) bool { return config == "" || d.Config == config })]
	for _, name := range []string{"k3s", "rke2"} {
		if strings.HasSuffix(daemon.Config, "/"+name+generatedConfig) {
			daemon.Distribution = name
		}
	}

	name := cmp.Or(executable, daemon.Program, "containerd")
	if strings.Contains(name, "/") {
		name, _ = filepath.Abs(name)
	}
	daemon.Program = program.Find(name)
	switch {
	case daemon.Program != "":
		return daemon, nil
	case executable != "":
		return Daemon{}, problem.Causef("cannot run --containerd, because %s is missing or not executable", executable).Remedyf("name the containerd program")
	default:
		return Daemon{}, ErrNotFound
	}
}

// AbsoluteConfig makes the value of --config an absolute path. An empty value stays empty.
func AbsoluteConfig(config string) (string, error) {
	if config == "" {
		return "", nil
	}
	absolute, err := filepath.Abs(config)
	if err != nil {
		return "", problem.Causef("cannot resolve --config (%w)", err).Remedyf("give an absolute path")
	}
	return absolute, nil
}

// distributions returns the daemons of k3s and RKE2 that have run on this host.
func distributions() []Daemon {
	return slices.DeleteFunc([]Daemon{
		{Config: "/var/lib/rancher/k3s" + generatedConfig, Program: "/var/lib/rancher/k3s/data/current/bin/containerd"},
		{Config: "/var/lib/rancher/rke2" + generatedConfig, Program: "/var/lib/rancher/rke2/bin/containerd"},
	}, func(d Daemon) bool {
		_, err := os.Stat(d.Config)
		return err != nil
	})
}

// running returns the running daemons. The daemon of k3s or RKE2 comes first, because a
// second daemon on such a host serves only Docker.
func running() []Daemon {
	var daemons []Daemon
	for _, p := range process.OfHost() {
		args := p.Args()
		if len(args) == 0 || filepath.Base(strings.TrimSpace(args[0])) != "containerd" {
			continue
		}
		daemon := Daemon{Program: p.Executable(), Config: configArgument(args), Started: p.Started()}
		if !filepath.IsAbs(daemon.Config) {
			daemon.Config = filepath.Join(p.Dir(), daemon.Config)
		}
		// k3s hides its containerd's arguments, but the program's path shows the data folder.
		dataDir, _, isK3s := strings.Cut(daemon.Program, "/k3s/data/")
		if isK3s && daemon.Config == DefaultConfig {
			daemon.Config = dataDir + "/k3s" + generatedConfig
		}
		// The k3s executable acts as containerd only when it is run through a link of that name.
		daemon.Program = filepath.Join(filepath.Dir(daemon.Program), "containerd")
		switch {
		case strings.Contains(daemon.Config, "/docker/containerd/"):
			// dockerd started this daemon itself, and would overwrite any edit of its config.
		case strings.HasSuffix(daemon.Config, generatedConfig):
			daemons = slices.Insert(daemons, 0, daemon)
		default:
			daemons = append(daemons, daemon)
		}
	}
	return daemons
}

// configArgument returns the config file that containerd's command line selects.
func configArgument(args []string) string {
	config := DefaultConfig
	for i, arg := range args {
		name, value, hasValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		if !strings.HasPrefix(arg, "-") || (name != "c" && name != "config") {
			continue
		}
		config = value
		if !hasValue && i+1 < len(args) {
			config = args[i+1]
		}
	}
	return config
}

// RestartCommand returns the command that makes containerd read its config again.
// Containers keep running through it.
func (d Daemon) RestartCommand() []string {
	units := map[string][]string{"": {"containerd"}, "k3s": {"k3s", "k3s-agent"}, "rke2": {"rke2-server", "rke2-agent"}}[d.Distribution]
	for _, unit := range units[1:] {
		enabled, _ := filepath.Glob("/etc/systemd/system/*.wants/" + unit + ".service")
		if len(enabled) > 0 {
			return []string{"systemctl", "restart", unit}
		}
	}
	return []string{"systemctl", "restart", units[0]}
}

// Imported returns the files that the main config file imports.
func (d Daemon) Imported() []string {
	content, _ := os.ReadFile(d.Config)
	return d.importedFiles(string(content), nil)
}

// NeedsRestart reports whether the daemon is running, and its main config file, an import
// or a template has changed since it started.
func (d Daemon) NeedsRestart() bool {
	// The kernel gives the start time only in clock ticks.
	started := d.Started.Add(100 * time.Millisecond)
	templates, _ := filepath.Glob(filepath.Dir(d.Config) + "/*.tmpl")
	return !d.Started.IsZero() && slices.ContainsFunc(slices.Concat(templates, []string{d.Config}, d.Imported()), func(file string) bool {
		info, err := os.Stat(file)
		return err == nil && info.ModTime().After(started)
	})
}
