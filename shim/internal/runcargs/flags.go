package runcargs

import (
	"slices"
	"strings"
)

// flagSet lists the flags of a command by name, without dashes and separated by spaces.
type flagSet struct {
	// The runtime only prints something if it gets an informative flag.
	informative string
	// Switches take no value.
	switches, valued string
	// inputs are the long flags that say which file the runtime reads, and inputLetters are their
	// short forms.
	inputs, inputLetters string
	// remedy tells how to name that file.
	remedy string
}

func flagsOf(verb string) flagSet {
	container := flagSet{
		informative: "h help",
		switches:    "no-pivot no-new-keyring d detach keep no-subreaper",
		valued:      "b bundle console-socket pidfd-socket pid-file preserve-fds",
		// With --config or -f, crun reads another spec than the bundle's.
		inputs: "bundle config", inputLetters: "bf",
		remedy: "write --bundle in full, and keep the spec in the bundle's config.json",
	}
	switch verb {
	case "":
		return flagSet{
			informative: "h help v version",
			switches:    "debug systemd-cgroup",
			valued:      "log log-format root rootless criu log-level cgroup-manager",
		}
	case "update":
		return flagSet{
			informative: "h help",
			// With one dash, the flags for memory would otherwise look like short flags that include -r.
			valued: "r resources memory memory-reservation memory-swap kernel-memory kernel-memory-tcp",
			inputs: "resources", inputLetters: "r", remedy: "write --resources in full",
		}
	case "restore":
		container.switches += " tcp-established tcp-close ext-unix-sk shell-job file-locks auto-dedup lazy-pages"
		container.valued += " image-path work-path manage-cgroups-mode empty-ns lsm-profile lsm-mount-context"
	}
	return container
}

func makesContainer(verb string) bool {
	return verb == "create" || verb == "run" || verb == "restore"
}

func listed(names, name string) bool {
	return slices.Contains(strings.Fields(names), name)
}

// mayNameInput reports whether crun could take an unknown flag for one of the inputs. crun accepts
// any beginning of a long flag, as in --bun, and short flags that are run together, as in -db.
func (f flagSet) mayNameInput(arg, name string) bool {
	if !strings.HasPrefix(arg, "--") {
		// runc's long flags may have one dash too. No short flag is a dash, so crun would stop there.
		letters, _, _ := strings.Cut(name, "-")
		return strings.ContainsAny(letters, f.inputLetters)
	}
	return slices.ContainsFunc(strings.Fields(f.inputs), func(input string) bool { return strings.HasPrefix(input, name) })
}
