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

// ErrNotFound means that the host seems to have no containerd.
var ErrNotFound error = problem.Causef("containerd was not found").Remedyf("install it, or name it with --containerd")

// Daemon is one installation of containerd, which may or may not be running.
type Daemon struct {
	// Program and Config are the paths of the executable and of the main config file.
	Program, Config string
	Host            Host
	// Started is the zero time unless the daemon is running with Config.
	Started time.Time

	// unit is the systemd unit in which the daemon is running, if any.
	unit string
	// address is the running daemon's socket, unless its config decides that.
	address string
}

// Find returns the daemon with the given executable and config file. Either may be empty.
// Of several daemons, it returns the one that most likely serves kubelet.
func Find(executable, config string) (Daemon, error) {
	config, err := AbsoluteConfig(config)
	if err != nil {
		return Daemon{}, err
	}
	candidates := slices.DeleteFunc(slices.Concat(running(), installed()), func(d Daemon) bool { return config != "" && d.Config != config })
	slices.SortStableFunc(candidates, func(a, b Daemon) int { return cmp.Compare(a.rank(), b.rank()) })
	config = cmp.Or(config, DefaultConfig)
	daemon := append(candidates, Daemon{Config: config, Host: hostOf(config)})[0]
	for _, other := range candidates {
		if other.rank() == daemon.rank() && other.Config != daemon.Config {
			return Daemon{}, problem.Causef("this host has two containerd daemons, with %s and %s", daemon.Config, other.Config).
				Remedyf("name the one that kubelet uses with --config")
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

// rank is lower for a daemon that more likely serves kubelet. On a host that brings its own
// containerd, a second one serves Docker.
func (d Daemon) rank() int {
	content, _ := os.ReadFile(d.Config)
	isRunning, isHostsOwn := !d.Started.IsZero(), d.Host.Program != ""
	hasCRI := !slices.ContainsFunc(d.HeaderOf(string(content)).DisabledPlugins, isCRI)
	switch {
	case isHostsOwn && isRunning:
		return 0
	case isHostsOwn && d.Host.enabledUnit() != "":
		return 1
	case isRunning && hasCRI:
		return 2
	case isHostsOwn:
		return 3
	case d.Config == DefaultConfig:
		return 4
	default:
		return 5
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
	return withoutRevision(absolute), nil
}

// installed returns the daemons of the hosts that bring their own, if they have run here.
func installed() []Daemon {
	var daemons []Daemon
	for _, host := range ownContainerd {
		if exists(host.Config) && exists(host.Program) {
			daemons = append(daemons, Daemon{Config: host.Config, Program: host.Program, Host: hostOf(host.Config)})
		}
	}
	return daemons
}

func running() []Daemon {
	var daemons []Daemon
	for _, p := range process.Named("containerd") {
		config, address := cmp.Or(p.PathFlag("c", "config"), DefaultConfig), p.PathFlag("a", "address")
		// k3s hides its containerd's arguments, but the program's path shows the data folder.
		executable := p.Executable()
		dataEnd := strings.LastIndex(executable, "/data/")
		if config == DefaultConfig && dataEnd >= 0 && exists(executable[:dataEnd]+rancherConfig) {
			config, address = executable[:dataEnd]+rancherConfig, cmp.Or(address, rancherSocket)
		}
		// dockerd has started such a daemon itself, and would overwrite any edit of its config.
		if strings.Contains(config, "/docker/containerd/") {
			continue
		}
		config = withoutRevision(config)
		// The k3s executable acts as containerd only when it is run through a link of that name.
		executable = filepath.Join(filepath.Dir(executable), "containerd")
		daemons = append(daemons, Daemon{
			Program: executable, Config: config, Host: hostOf(config), Started: p.Started(), unit: p.Unit(), address: address,
		})
	}
	return daemons
}

// Unit returns the systemd unit whose restart makes containerd read its config again. Containers
// keep running through that restart.
func (d Daemon) Unit() string {
	// A daemon that was started by hand runs in an unrelated unit, such as that of sshd.
	isHostsUnit := func(unit string) bool { return strings.HasPrefix(d.unit, unit) }
	if strings.Contains(d.unit, "containerd") || slices.ContainsFunc(d.Host.Units, isHostsUnit) {
		return d.unit
	}
	return cmp.Or(d.Host.enabledUnit(), d.Host.Units[0])
}

// Imported returns the files that the main config file imports.
func (d Daemon) Imported() []string {
	content, _ := os.ReadFile(d.Config)
	return d.importedFiles(string(content), nil)
}

// Sources returns the files on this node from which the host generates the main config file.
func (d Daemon) Sources() []string {
	pattern := map[Generator]string{GoTemplate: filepath.Dir(d.Config) + "/*.tmpl", ShellTemplate: d.Host.Source, DropIns: d.Host.Source + "/*.toml"}
	files, _ := filepath.Glob(pattern[d.Host.Generator])
	return files
}

// NeedsRestart reports whether the daemon is running, and a part of its config has changed since
// it started.
func (d Daemon) NeedsRestart() bool {
	files := slices.Concat(d.Sources(), d.Imported())
	// A shell template is rendered by the process that goes on to become containerd, so the
	// result is always newer than that process.
	if d.Host.Generator != ShellTemplate {
		files = append(files, d.Config)
	}
	return process.ChangedSince(d.Started, files...)
}
