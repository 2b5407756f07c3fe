package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/install"
	"nvshim/gpu/diagnose"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// containerdNode is what the checks know of the host's containerd.
type containerdNode struct {
	daemon containerd.Daemon
	install.Survey
	// current is the config in the main file now. It differs from Next if the host generates that file.
	current containerd.Effective
	// err is from finding containerd or from reading its config.
	err error
}

func readContainerd(ctx context.Context, find func() (containerd.Daemon, error)) (n containerdNode) {
	n.daemon, n.err = find()
	if n.err == nil {
		n.Survey, n.err = install.SurveyOf(ctx, n.daemon)
		n.current = n.Next
	}
	if n.err == nil && n.daemon.Host.Generator != containerd.NotGenerated {
		n.current, n.err = n.daemon.Current(ctx)
	}
	return n
}

func ourHandlers(effective containerd.Effective) []string {
	handlers := effective.Handlers()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(handlers)), func(name string) bool { return !handlers[name].IsOurs() })
}

// checkHandler checks that containerd is running with a handler for this runtime, and will keep it.
func (n containerdNode) checkHandler(servesKubelet bool) diagnose.Finding {
	const check diagnose.Check = "containerd"
	// A missing handler is a failure only for kubelet, because ctr selects the runtime by its type.
	report := check.Warn
	if servesKubelet {
		report = check.Fail
	}
	if errors.Is(n.err, containerd.ErrNotFound) {
		return check.Skip("containerd was not found")
	}
	if n.err != nil {
		return check.FailWith(n.err)
	}
	config, restart := n.daemon.Config, "run systemctl restart "+n.daemon.Unit()
	erased := fmt.Sprintf("%s has the handler, but %s will erase it", config, cmp.Or(n.daemon.Host.Name, "the host"))
	handlers, ours := n.Next.Handlers(), ourHandlers(n.Next)
	switch {
	case n.daemon.Started.IsZero() && len(ours) == 0 && !servesKubelet:
		return check.Skip("containerd is not running, and has no handler for this runtime")
	case n.daemon.Started.IsZero():
		return check.Fail("containerd is not running with "+config, restart)
	case len(ours) == 0 && len(ourHandlers(n.current)) > 0:
		return check.Warn(erased, "run nvshim install")
	case len(ours) == 0 && n.Next.CRIDisabled() && !servesKubelet:
		return check.OK(config + " disables CRI, and the other clients need no handler")
	case len(ours) == 0 && handlers[containerd.HandlerName] != nil:
		return report(fmt.Sprintf("the handler nvidia in %s belongs to another runtime", config), "run nvshim install --replace")
	case len(ours) == 0:
		return report(config+" has no handler for this runtime", "run nvshim install")
	case n.Next.CRIDisabled():
		return report(config+" disables the CRI plugin", "remove cri from disabled_plugins")
	}
	for _, name := range ours {
		path := handlers[name].Text("runtime_path")
		if path != "" && program.Find(path) == "" {
			return check.Fail(fmt.Sprintf("the handler %s runs %s, which is missing", name, path), "run nvshim uninstall, then nvshim install")
		}
	}
	if n.IsTemporary && len(ourHandlers(n.Base)) == 0 {
		return check.Warn(erased, "unless a script installs it at each boot, run nvshim uninstall and then nvshim install, which prints the lines for "+n.daemon.Host.Source)
	}
	if n.daemon.NeedsRestart() {
		return check.Warn("containerd's config has changed since it started", restart)
	}
	found := fmt.Sprintf("the handler %s in %s", strings.Join(ours, ", "), config)
	if n.daemon.Host.Name != "" {
		found += ", on " + n.daemon.Host.Name
	}
	return check.OK(found)
}

// waysToToolkit returns a problem for each way by which containerd may lead pods to NVIDIA's toolkit.
func (n containerdNode) waysToToolkit() []problem.Problem {
	if n.err != nil && !errors.Is(n.err, containerd.ErrNotFound) {
		return []problem.Problem{problem.Causef("containerd's handlers cannot be checked").Remedyf("correct what the check of containerd reports")}
	}
	return n.Next.WaysToToolkit()
}

// checkCRI checks what containerd tells kubelet.
func (n containerdNode) checkCRI() diagnose.Finding {
	const check diagnose.Check = "CRI"
	switch {
	case n.err != nil || n.Next.CRIDisabled():
		return check.Skip("no containerd with CRI was found")
	case !n.Version.AtLeast(2):
		return check.Skip("containerd 1.x leaves the cgroup driver to kubelet's own config")
	}
	if err := n.SameForKubelet(); err != nil {
		fix := "run nvshim install --restart"
		if handler := n.Next.Handlers()[containerd.HandlerName]; !handler.IsOurs() || handler.NamesToolkit() {
			fix += " --replace"
		}
		return check.Fail(fmt.Sprintf("with the installed handler, %v", err), fix)
	}
	// This also catches a handler that was written by hand.
	told, inUse := n.Next.CgroupDriver(), cgroupDriverInUse()
	if inUse != "" && inUse != told {
		return check.Warn(fmt.Sprintf("kubelet uses the cgroup driver %s, but containerd will tell it %s when it next starts", inUse, told),
			"give the default handler the type "+containerd.RuncType+" and the right SystemdCgroup option; its runtime_path can name our shim")
	}
	return check.OK("containerd tells kubelet the cgroup driver " + told)
}

// cgroupDriverInUse goes by the name of the cgroup that holds kubelet's pods. It returns "" if it cannot tell.
func cgroupDriverInUse() string {
	exists := func(name string) bool {
		v2, _ := filepath.Glob("/sys/fs/cgroup/" + name)
		v1, _ := filepath.Glob("/sys/fs/cgroup/memory/" + name)
		return len(v1)+len(v2) > 0
	}
	switch hasSlice, hasFolder := exists("kubepods.slice"), exists("kubepods"); {
	case hasSlice && !hasFolder:
		return containerd.Systemd
	case hasFolder && !hasSlice:
		return containerd.Cgroupfs
	default:
		return ""
	}
}
