package install

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/docker"
	"nvshim/cmd/internal/toolkit"
	"nvshim/internal/problem"
)

// The keys of daemon.json that --docker may set.
var (
	runtimesKey       = []string{"runtimes"}
	nvidiaRuntimeKey  = []string{"runtimes", docker.NamedRuntime}
	gpusRuntimeKey    = []string{"runtimes", docker.GPUsRuntime}
	defaultRuntimeKey = []string{"default-runtime"}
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
	} else {
		s.link(options.Shim, toolkit.Hook, &stored.Links)
	}
	switch name := daemon.DefaultRuntime(file.Settings()); {
	case len(s.Changes) == 0:
	case name == docker.NamedRuntime:
		s.note("The default runtime is %s, so every container gets the GPUs that its variables name, even without --gpus.", name)
	case name == docker.GPUsRuntime:
		s.note("This dockerd cannot serve --gpus through CDI, so %s becomes its default runtime. That runtime changes only the containers that are run with --gpus.", docker.GPUsRuntime)
	}
	if len(s.Changes) > 0 || daemon.NeedsRestart() {
		s.restartDocker(file.Settings())
	}
	return nil
}

// editDaemonFile sets our keys, and reports whether --gpus is to work through CDI.
func editDaemonFile(ctx context.Context, file *docker.File, options Options) (usesCDI bool, err error) {
	daemon, settings := *options.Docker, file.Settings()
	define := func(key []string, wrapper string) error {
		present, exists := settings.Runtimes[key[1]]
		if exists && !present.IsOurs() && !options.Replace {
			return problem.Causef("%s has a runtime named %s already (%s%s)", daemon.Config, key[1], present.Path, present.Type).Remedyf("pass --replace to replace it")
		}
		if !present.IsOurs() || present.IsMissing() {
			file.Set(key, fmt.Sprintf(`{"path": %q}`, filepath.Join(filepath.Dir(options.Shim), wrapper)))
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

// uneditedDaemonFile returns daemon.json without our edits. JSON has no comments to mark them with.
// So if somebody has edited the file since, each key that still has our value gets its old one back.
func uneditedDaemonFile(stored editedFile, current *string) (*string, error) {
	if current == nil {
		return nil, nil
	}
	if *current == stored.Installed {
		return stored.Original, nil
	}
	var files [3]*docker.File
	for i, content := range []string{*current, stored.Installed, orEmpty(stored.Original)} {
		var err error
		files[i], err = docker.Parse(stored.Path, content)
		if err != nil {
			return nil, err
		}
	}
	file, installed, original := files[0], files[1], files[2]
	for _, key := range [][]string{nvidiaRuntimeKey, gpusRuntimeKey, defaultRuntimeKey} {
		if file.Compact(key) == installed.Compact(key) {
			file.Set(key, original.Get(key))
		}
	}
	if file.Compact(runtimesKey) == "{}" {
		file.Set(runtimesKey, original.Compact(runtimesKey))
	}
	return new(file.String()), nil
}

// UninstallDocker returns the changes that undo only what --docker did, without making them.
func UninstallDocker() (*ChangeSet, error) {
	s, err := newUninstall()
	if err != nil {
		return nil, err
	}
	stored := cmp.Or(s.state.Docker, recognizeDocker())
	if stored == nil {
		return s, nil
	}
	if err := s.restoreDocker(stored.File); err != nil {
		return nil, err
	}
	return s, s.removeShared(stored.Links, stored.CDI)
}

// recognizeDocker stands in for a state that has been lost. It goes by the runtimes that name our
// wrappers by absolute paths, as --docker writes them. It returns nil if there are none.
func recognizeDocker() *dockerState {
	daemon, err := docker.Find("")
	if err != nil {
		return nil
	}
	current, file, err := readDaemonFile(daemon.Config)
	if err != nil || current == nil {
		return nil
	}
	settings, found := file.Settings(), false
	for _, key := range [][]string{nvidiaRuntimeKey, gpusRuntimeKey} {
		if runtime := settings.Runtimes[key[1]]; runtime.IsOurs() && filepath.IsAbs(runtime.Path) {
			found = true
			file.Set(key, "")
			if settings.DefaultRuntime == key[1] {
				file.Set(defaultRuntimeKey, "")
			}
		}
	}
	if !found {
		return nil
	}
	if file.Compact(runtimesKey) == "{}" {
		file.Set(runtimesKey, "")
	}
	return &dockerState{File: editedFile{Path: daemon.Config, Original: new(file.String()), Installed: *current}}
}

func (s *ChangeSet) restoreDocker(stored editedFile) error {
	current, file, err := readDaemonFile(stored.Path)
	if err != nil {
		return err
	}
	restored, err := uneditedDaemonFile(stored, current)
	if err != nil {
		return err
	}
	restoredFile, err := docker.Parse(stored.Path, orEmpty(restored))
	if err != nil {
		return err
	}
	before, after := file.Settings(), restoredFile.Settings()
	isRemoved := func(runtime string) bool {
		_, existed := before.Runtimes[runtime]
		_, stays := after.Runtimes[runtime]
		return existed && !stays
	}
	if isRemoved(after.DefaultRuntime) {
		return problem.Causef("cannot undo the installation in %s (the default runtime would be the missing %s), and changed nothing", stored.Path, after.DefaultRuntime).
			Remedyf("remove default-runtime from that file, and run this again")
	}
	s.state.Docker = nil
	if !s.change(stored.Path, current, restored) {
		return nil
	}
	// If Docker has been removed, there is nothing to restart.
	daemon, err := docker.Find(stored.Path)
	if err != nil {
		return nil //nolint:nilerr // See above.
	}
	if stranded := daemon.ContainersWith(before, isRemoved); len(stranded) > 0 {
		s.note("Docker remembers each container's runtime, so these will start again only once they are recreated: %s.", strings.Join(stranded, ", "))
	}
	s.restartDocker(after)
	return nil
}

func (s *ChangeSet) restartDocker(settings docker.Settings) {
	s.restart(docker.Unit)
	if !settings.LiveRestore {
		s.note("Restarting Docker stops its running containers, because live-restore is off.")
	}
}
