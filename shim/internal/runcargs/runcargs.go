// Package runcargs reads the command line of runc, and of the runtimes that
// imitate it, far enough to find the bundle.
package runcargs

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"nvshim/internal/problem"
)

// Call is one command line.
type Call struct {
	Log, LogFormat string
	Verb, ID       string
	// Bundle is empty unless the command makes a container.
	Bundle string
}

// flagSet lists flags by name, without dashes and separated by spaces. Switches take no value.
type flagSet struct {
	switches, valued string
}

var (
	globalFlags = flagSet{
		switches: "debug systemd-cgroup",
		valued:   "log log-format root rootless criu log-level cgroup-manager",
	}
	containerFlags = flagSet{
		switches: "no-pivot no-new-keyring d detach keep no-subreaper",
		valued:   "b bundle console-socket pidfd-socket pid-file preserve-fds",
	}
	restoreFlags = flagSet{
		switches: containerFlags.switches + " tcp-established tcp-close ext-unix-sk shell-job file-locks auto-dedup lazy-pages",
		valued:   containerFlags.valued + " image-path work-path manage-cgroups-mode empty-ns lsm-profile lsm-mount-context",
	}
)

func makesContainer(verb string) bool {
	return verb == "create" || verb == "run" || verb == "restore"
}

func isHelp(arg string) bool {
	return slices.Contains([]string{"-h", "--help", "-help", "-v", "--version", "-version"}, arg)
}

// Parse reads a command line. An unknown flag is an error only if the command may create a
// container, because a wrong guess at its meaning could lead to editing the wrong bundle, or none.
// Other commands are left for the real runtime to check. Log and LogFormat are set even if there
// is an error.
func Parse(args []string) (Call, error) {
	values := map[string]string{}
	rest, err := globalFlags.read(args, values)
	call := Call{Log: values["log"], LogFormat: values["log-format"]}
	switch {
	case !slices.ContainsFunc(args, makesContainer) || (len(rest) > 0 && isHelp(rest[0])):
		return call, nil
	case err != nil:
		return call, err
	case len(rest) == 0 || !makesContainer(rest[0]):
		return call, nil
	}

	verb, flags := rest[0], containerFlags
	if verb == "restore" {
		flags = restoreFlags
	}
	var ids []string
	// runc takes flags after the id too.
	for rest = rest[1:]; len(rest) > 0; {
		rest, err = flags.read(rest, values)
		switch {
		case err != nil && isHelp(rest[0]):
			return call, nil
		case err != nil:
			return call, err
		case len(rest) > 0:
			ids, rest = append(ids, rest[0]), rest[1:]
		}
	}
	if len(ids) != 1 {
		return call, fmt.Errorf("%s takes one container id, and got %q", verb, ids)
	}
	call.Verb, call.ID, call.Bundle = verb, ids[0], cmp.Or(values["bundle"], ".")
	return call, nil
}

// read stores the leading flags in values, and returns the remaining arguments. After an error,
// those begin with the flag that caused it.
func (f flagSet) read(args []string, values map[string]string) ([]string, error) {
	for ; len(args) > 0 && strings.HasPrefix(args[0], "-"); args = args[1:] {
		if args[0] == "--" {
			return args[1:], nil
		}
		name, value, joined := strings.Cut(strings.TrimLeft(args[0], "-"), "=")
		switch {
		case slices.Contains(strings.Fields(f.switches), name):
		case !slices.Contains(strings.Fields(f.valued), name):
			return args, problem.Causef("unknown flag %.80q", args[0]).Remedyf("use only those of runc")
		case !joined && len(args) == 1:
			return args, fmt.Errorf("the flag %s needs a value", args[0])
		case !joined:
			args = args[1:]
			value = args[0]
		}
		if name == "b" {
			name = "bundle"
		}
		values[name] = value
	}
	return args, nil
}
