package install

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/docker"
	"nvshim/cmd/internal/systemd"
	"nvshim/cmd/internal/toolkit"
	"nvshim/internal/problem"
)

// The keys of daemon.json that --docker may set.
var (
	runtimesKey       = []string{"runtimes"}
	nvidiaRuntimeKey  = []string{"runtimes", docker.NamedRuntime}
	gpusRuntimeKey    = []string{"runtimes", docker.GPUsRuntime}
	defaultRuntimeKey = []string{"default-runtime"}

	ourRuntimeKeys = [][]string{nvidiaRuntimeKey, gpusRuntimeKey}
)

// setUpDocker adds the changes that make `docker run --gpus` and `--runtime nvidia` work.
func (s *ChangeSet) setUpDocker(ctx context.Context, options Options) error {
	daemon := *options.Docker
	current, file, err := readDaemonFile(daemon.Config)
	if err != nil {
		return err
	}
	if err := daemon.Validate(ctx, file.String()); err != nil {
		return problem.Causef("dockerd cannot use %s as it is (%w)", daemon.Config, err).Remedyf("repair that first")
	}
	stored := s.state.Docker
	// Without this, the edits of an installation whose state has been lost would count as the operator's.
	if recognized := s.recognizeDocker(); stored == nil && recognized != nil && recognized.File.Path == daemon.Config {
		stored = recognized
	}
	if stored == nil {
		stored = &dockerState{File: editedFile{Path: daemon.Config, Original: current, Installed: orEmpty(current)}}
	}
	if stored.File.Path != daemon.Config {
		return problem.Causef("Docker has been set up in %s already", stored.File.Path).Remedyf("run nvshim uninstall --docker first")
	}
	original, err := uneditedDaemonFile(stored.File, current)
	if err != nil {
		return err
	}

	before := file.Settings()
	usesCDI, err := editDaemonFile(ctx, file, options)
	if err != nil {
		return err
	}
	if err := daemon.Validate(ctx, file.String()); err != nil {
		return problem.Causef("dockerd would not accept the new %s (%w), so nothing was changed", daemon.Config, err).Remedyf("correct what it reports")
	}
	stored.File.Original, stored.File.Installed = original, file.String()
	s.state.Docker = stored
	s.change(daemon.Config, current, new(file.String()))

	// dockerd offers --gpus only if it finds one of NVIDIA's programs when it starts.
	if usesCDI {
		s.link(options.Shim, toolkit.CDIHook, &stored.Links)
		_, err := os.Stat(CDIFile)
		s.writesCDI, stored.CDI = true, stored.CDI || s.state.CDI || err != nil
		stored.CDIUnit = stored.CDIUnit || !systemd.IsEnabled(CDIUnit)
	} else {
		s.link(options.Shim, toolkit.Hook, &stored.Links)
	}
	if len(s.Changes) > 0 {
		s.explainDefaultRuntime(daemon, before, file.Settings())
	}
	if len(s.Changes) > 0 || daemon.NeedsRestart() {
		s.restartDocker(file.Settings())
	}
	return nil
}

// explainDefaultRuntime notes what happens from now on to the containers that name no runtime.
func (s *ChangeSet) explainDefaultRuntime(daemon docker.Daemon, before, after docker.Settings) {
	oldName, name := daemon.DefaultRuntime(before), daemon.DefaultRuntime(after)
	switch {
	case name == docker.NamedRuntime:
		s.note("The default runtime is %s, so every container gets the GPUs that its variables name, even without --gpus.", name)
	case name == docker.GPUsRuntime:
		s.note("This dockerd cannot serve --gpus through CDI, so %s becomes its default runtime. That runtime changes only the containers that are run with --gpus.", name)
	case toolkit.IsRuntime(after.Runtimes[name].Path):
		s.note("The default runtime %s is NVIDIA's, so containers still run through NVIDIA's toolkit. To end that, pass --default.", name)
	}
	old := before.Runtimes[oldName]
	if name != oldName && oldName != "runc" && !old.IsOurs() && !toolkit.IsRuntime(old.Path) {
		s.note("Containers that name no runtime no longer run under %s, and lose any isolation that it gave them.", oldName)
	}
}

// editDaemonFile sets our keys, and reports whether --gpus is to work through CDI.
func editDaemonFile(ctx context.Context, file *docker.File, options Options) (usesCDI bool, err error) {
	daemon, settings := *options.Docker, file.Settings()
	define := func(key []string, wrapper string) error {
		present, exists := settings.Runtimes[key[1]]
		if exists && !present.IsOurs() && !options.Replace {
			return problem.Causef("%s has a runtime named %s already (%s%s)", daemon.Config, key[1], present.Path, present.Type).Remedyf("pass --replace to replace it")
		}
		path := strconv.Quote(filepath.Join(filepath.Dir(options.Shim), wrapper))
		if !present.IsOurs() {
			file.Set(key, `{"path": `+path+"}")
		} else if present.IsMissing() {
			file.Set(append(slices.Clone(key), "path"), path)
		}
		return nil
	}
	if err := define(nvidiaRuntimeKey, containerd.WrapperName); err != nil {
		return false, err
	}

	oldDefault := daemon.DefaultRuntime(settings)
	switch {
	case oldDefault == docker.GPUsRuntime && !options.Default:
		return false, define(gpusRuntimeKey, docker.GPUsWrapperName)
	case oldDefault == docker.NamedRuntime, !options.Default && settings.Runtimes[oldDefault].IsOurs():
		return false, nil
	case !options.Default && daemon.ServesGPUsThroughCDI(ctx, settings):
		return true, nil
	case daemon.DefaultRuntimeFlag != "":
		return false, problem.Causef("dockerd is running with --default-runtime=%s, and would not start with that key in %s too", oldDefault, daemon.Config).
			Remedyf("move the setting from its unit to that file, and restart it")
	case options.Default:
		file.Set(defaultRuntimeKey, strconv.Quote(docker.NamedRuntime))
		return false, nil
	case oldDefault != "runc":
		return false, problem.Causef("this dockerd can serve --gpus only through our runtime, but %s makes %s the default", daemon.Config, oldDefault).
			Remedyf("pass --default to replace that choice, or use Docker 29.2 or later with CDI enabled")
	default:
		file.Set(defaultRuntimeKey, strconv.Quote(docker.GPUsRuntime))
		return false, define(gpusRuntimeKey, docker.GPUsWrapperName)
	}
}

func readDaemonFile(path string) (content *string, file *docker.File, err error) {
	content, err = readFile(path)
	if err != nil {
		return nil, nil, err
	}
	file, err = docker.Parse(path, orEmpty(content))
	return content, file, err
}

func (s *ChangeSet) restartDocker(settings docker.Settings) {
	s.restart(docker.Unit)
	if !settings.LiveRestore {
		s.note("Restarting Docker stops its running containers, because live-restore is off.")
	}
}
