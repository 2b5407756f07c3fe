package doctor

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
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
// that does not use containerd.
func checkOCIRuntime(ctx context.Context, daemon containerd.Daemon, effective containerd.Effective) diagnose.Finding {
	const check diagnose.Check = "runc"
	names := []string{"runc", filepath.Join(filepath.Dir(daemon.Program), "runc")}
	if daemon.Program == "" || (daemon.Started.IsZero() && len(ourHandlers(effective)) == 0) {
		var err error
		names, err = config.LoadRuntimes()
		if err != nil {
			return check.Skip(badSettings)
		}
		names = program.WithCRIOs(names)
	}
	for _, handler := range effective.Handlers() {
		binary := handler.Text(containerd.BinaryName)
		if handler.IsOurs() && binary != "" && !handler.NamesToolkit() {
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
