package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/version"
	"nvshim/gpu"
	"nvshim/gpu/diagnose"
	"nvshim/internal/program"
)

// firstLine runs a program, and returns the first line that it prints.
func firstLine(ctx context.Context, path string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	output, err := exec.CommandContext(ctx, path, args...).CombinedOutput()
	line, _, _ := strings.Cut(string(output), "\n")
	return line, err
}

func checkShim(ctx context.Context) diagnose.Finding {
	const check diagnose.Check = "shim"
	shim, err := gpu.FindShim()
	if err != nil {
		return check.FailWith(err)
	}
	line, err := firstLine(ctx, shim, "-version")
	if err != nil || !strings.Contains(line, " "+version.Version+" (revision "+version.Revision) {
		return check.Fail(fmt.Sprintf("%s says %q, but nvshim is %s", shim, line, version.Version), "install both from one release")
	}
	return check.OK(shim + " " + version.Version)
}

// checkOCIRuntime checks the program that our shim runs, or that nvshim-runc runs on a host
// without containerd.
func checkOCIRuntime(ctx context.Context, daemon containerd.Daemon, effective containerd.Effective) diagnose.Finding {
	const check diagnose.Check = "runc"
	names := []string{"runc", filepath.Join(filepath.Dir(daemon.Program), "runc")}
	if daemon.Program == "" {
		var err error
		names, err = config.LoadRuntimes()
		if err != nil {
			return check.Skip(badSettings)
		}
	}
	for _, handler := range effective.Handlers() {
		binary := handler.Text("options BinaryName")
		if handler.IsOurs() && binary != "" {
			names = []string{binary}
		}
	}
	for _, name := range names {
		path := program.Find(name)
		if path == "" {
			continue
		}
		line, err := firstLine(ctx, path, "--version")
		if err != nil {
			return check.Fail(fmt.Sprintf("%s does not run (%v) %s", path, err, line), "reinstall it")
		}
		return check.OK(path + ": " + line)
	}
	return check.Fail(names[0]+" was not found", "install runc on containerd's PATH, or name another runtime in the handler's BinaryName")
}

// checkHandler checks that containerd is running with a handler for this runtime. err is
// from finding containerd or from reading its config.
func checkHandler(daemon containerd.Daemon, effective containerd.Effective, err error, hasKubelet bool) diagnose.Finding {
	const check diagnose.Check = "containerd"
	// A missing handler is a failure only for kubelet, because ctr selects the runtime by its type.
	report := check.Warn
	if hasKubelet {
		report = check.Fail
	}
	restart := "run " + strings.Join(daemon.RestartCommand(), " ")
	handlers := effective.Handlers()
	ours := slices.DeleteFunc(slices.Sorted(maps.Keys(handlers)), func(name string) bool { return !handlers[name].IsOurs() })
	switch {
	case errors.Is(err, containerd.ErrNotFound):
		return check.Skip("containerd was not found")
	case err != nil && daemon.Program == "":
		return check.FailWith(err)
	case err != nil:
		return check.Fail(fmt.Sprintf("containerd cannot read %s: %v", daemon.Config, err), "repair that file")
	case daemon.Started.IsZero():
		return check.Fail("containerd is not running with "+daemon.Config, restart)
	case len(ours) == 0 && handlers["nvidia"] != nil:
		return report(fmt.Sprintf("the handler nvidia in %s belongs to another runtime", daemon.Config), "run nvshim install --replace")
	case len(ours) == 0:
		return report(daemon.Config+" has no handler for this runtime", "run nvshim install")
	case effective.CRIDisabled():
		return report(daemon.Config+" disables the CRI plugin", "remove cri from disabled_plugins")
	}
	for _, name := range ours {
		path := handlers[name].Text("runtime_path")
		if path != "" && program.Find(path) == "" {
			return check.Fail(fmt.Sprintf("the handler %s runs %s, which is missing", name, path), "run nvshim uninstall, then nvshim install")
		}
	}
	if daemon.NeedsRestart() {
		return check.Warn("containerd's config has changed since it started", restart)
	}
	return check.OK(fmt.Sprintf("the handler %s in %s", strings.Join(ours, ", "), daemon.Config))
}
