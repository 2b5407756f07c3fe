package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/docker"
	"nvshim/cmd/internal/toolkit"
	"nvshim/gpu/cdi"
	"nvshim/gpu/diagnose"
	"nvshim/internal/program"
)

// checkEngines returns a finding for each engine other than containerd that the host has. An engine
// that is not set up causes only a warning, because nobody may mean to use it for GPUs.
func checkEngines(ctx context.Context, crio *crioConfig) []diagnose.Finding {
	var findings []diagnose.Finding
	if daemon, err := docker.Find(""); !errors.Is(err, docker.ErrNotFound) {
		findings = append(findings, checkDocker(ctx, daemon, err))
	}
	if program.Find("podman") != "" {
		findings = append(findings, checkPodman())
	}
	if path := program.Find("nerdctl"); path != "" {
		findings = append(findings, checkNerdctl(ctx, path))
	}
	if crio != nil {
		findings = append(findings, crio.check())
	}
	return findings
}

func checkDocker(ctx context.Context, daemon docker.Daemon, findErr error) diagnose.Finding {
	const check diagnose.Check = "Docker"
	const setUp = "run nvshim install --docker --restart"
	if findErr != nil {
		return check.WarnWith(findErr)
	}
	content, err := os.ReadFile(daemon.Config)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return check.FailWith(err)
	}
	file, err := docker.Parse(daemon.Config, string(content))
	if err != nil {
		return check.FailWith(err)
	}
	settings := file.Settings()
	for name, runtime := range settings.Runtimes {
		if runtime.IsOurs() && runtime.IsMissing() {
			return check.Fail(fmt.Sprintf("the runtime %s runs %s, which is missing", name, runtime.Path), setUp)
		}
	}

	defaultRuntime := daemon.DefaultRuntime(settings)
	prefersCDI := program.Find(toolkit.CDIHook) != "" && daemon.ServesGPUsThroughCDI(ctx, settings)
	cdiErr := cdiFolders{settings.CDIFolders}.reachesGPUs()
	var way string
	switch {
	case toolkit.IsRuntime(settings.Runtimes[docker.NamedRuntime].Path):
		return check.Warn("the runtime nvidia in "+daemon.Config+" is NVIDIA's", "run nvshim install --docker --replace --restart")
	case toolkit.IsRuntime(settings.Runtimes[defaultRuntime].Path):
		return check.Warn("the runtime "+defaultRuntime+" is the default, and is NVIDIA's", setUp+" --default")
	case prefersCDI && cdiErr == nil:
		way = "CDI"
	case settings.Runtimes[defaultRuntime].IsOurs() && program.Find(toolkit.Hook) != "":
		way = "the default runtime " + defaultRuntime
	case prefersCDI:
		return check.WarnWith(cdiErr)
	default:
		return check.Warn("--gpus does not reach this runtime", setUp)
	}
	if daemon.NeedsRestart() {
		return check.Warn(daemon.Config+" has changed since dockerd started", "run systemctl restart "+docker.Unit)
	}
	return check.OK("--gpus works through " + way)
}

type podmanConfig struct {
	Engine cdiFolders
}

func checkPodman() diagnose.Finding {
	const check diagnose.Check = "Podman"
	if hook := toolkitHookFile(); hook != "" {
		return check.Warn(hook+" can run NVIDIA's toolkit for each container", "remove that file")
	}
	var config podmanConfig
	dropIns, _ := filepath.Glob("/etc/containers/containers.conf.d/*.conf")
	err := readTOML(&config, append([]string{"/usr/share/containers/containers.conf", "/etc/containers/containers.conf"}, dropIns...)...)
	if err := cmp.Or(err, config.Engine.reachesGPUs()); err != nil {
		return check.WarnWith(err)
	}
	return check.OK("--device " + cdi.Kind + "=all works through CDI")
}

func checkNerdctl(ctx context.Context, path string) diagnose.Finding {
	const check diagnose.Check = "nerdctl"
	line, _ := firstLine(ctx, path, "--version")
	version := make([]int, 2)
	_, err := fmt.Sscanf(strings.TrimLeft(strings.TrimPrefix(line, "nerdctl version"), " v"), "%d.%d", &version[0], &version[1])
	// Before 2.3, --gpus adds a hook that calls NVIDIA's program. A build without a version is recent.
	usesHook := err == nil && slices.Compare(version, []int{2, 3}) < 0
	if usesHook && program.Find(toolkit.CLI) == "" {
		return check.Warn(line+" looks for "+toolkit.CLI, "upgrade to nerdctl 2.3, or run nvshim install --old-names, which also registers the handler with containerd")
	}
	if usesHook {
		return check.OK("--gpus works together with --runtime io.containerd.nvidia.v2")
	}
	var config cdiFolders
	err = readTOML(&config, "/etc/nerdctl/nerdctl.toml")
	if err := cmp.Or(err, config.reachesGPUs()); err != nil {
		return check.WarnWith(err)
	}
	return check.OK("--gpus works through CDI")
}
