package install

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/docker"
	"nvshim/cmd/internal/toolkit"
)

// UninstallDocker returns the changes that undo only what --docker did, without making them.
func UninstallDocker() (*ChangeSet, error) {
	s, err := newUninstall()
	if err != nil {
		return nil, err
	}
	added, err := s.undoDocker()
	if err != nil {
		return nil, err
	}
	return s, s.removeShared(added)
}

// undoDocker adds the change that restores daemon.json, if there is one. It returns what else --docker has added.
func (s *ChangeSet) undoDocker() (shared, error) {
	if stored := cmp.Or(s.state.Docker, s.recognizeDocker()); stored != nil {
		return stored.shared, s.restoreDocker(stored.File)
	}
	path, content := presentDaemonFile()
	file, err := docker.Parse(path, content)
	if err == nil {
		s.noteRemainingRuntimes(path, file.Settings())
	} else if strings.Contains(content, containerd.WrapperName) {
		s.note("Docker's config names %s, and was left alone: %v", containerd.WrapperName, err)
	}
	return shared{}, nil
}

// noteRemainingRuntimes names the runtimes that will break without our programs.
func (s *ChangeSet) noteRemainingRuntimes(path string, settings docker.Settings) {
	for _, name := range slices.Sorted(maps.Keys(settings.Runtimes)) {
		if settings.Runtimes[name].IsOurs() {
			s.note("The runtime %s stays in %s, because nvshim install is not known to have written it. If you remove the programs, remove it by hand.", name, path)
		}
	}
}

// presentDaemonFile returns empty content unless the host has a dockerd with a readable daemon.json.
func presentDaemonFile() (path, content string) {
	daemon, err := docker.Find("")
	if err != nil {
		return "", ""
	}
	current, _ := readFile(daemon.Config)
	return daemon.Config, orEmpty(current)
}

// recognizeDocker stands in for a state that has been lost. An operator may have written the same
// runtime as --docker does, so it also asks for a trace that only an installation leaves: a link
// beside the wrapper, or the runtime for --gpus. It returns nil if there is no such trace.
func (s *ChangeSet) recognizeDocker() *dockerState {
	path, content := presentDaemonFile()
	file, err := docker.Parse(path, content)
	if err != nil {
		return nil
	}
	settings := file.Settings()
	keys := slices.DeleteFunc(slices.Clone(ourRuntimeKeys), func(key []string) bool { return !isAsWritten(file, key) })
	if len(keys) == 0 {
		return nil
	}
	folder := filepath.Dir(settings.Runtimes[keys[0][1]].Path)
	beside := func(name string) string { return filepath.Join(folder, name) }
	var links []string
	if isOurLink(beside(toolkit.CDIHook)) {
		links = append(links, beside(toolkit.CDIHook))
	}
	// --old-names makes this link too, but together with the one for NVIDIA's CLI.
	if isOurLink(beside(toolkit.Hook)) && !isOurLink(beside(toolkit.CLI)) && !slices.Contains(s.state.Links, beside(toolkit.Hook)) {
		links = append(links, beside(toolkit.Hook))
	}
	if len(links) == 0 && !isAsWritten(file, gpusRuntimeKey) {
		return nil
	}

	for _, key := range keys {
		file.Set(key, "")
		if settings.DefaultRuntime == key[1] {
			file.Set(defaultRuntimeKey, "")
		}
	}
	if file.Compact(runtimesKey) == "{}" {
		file.Set(runtimesKey, "")
	}
	return &dockerState{File: editedFile{Path: path, Original: new(file.String()), Installed: content}, shared: shared{Links: links}}
}

// isAsWritten reports whether a runtime has the absolute path of one of our wrappers, and nothing else.
func isAsWritten(file *docker.File, key []string) bool {
	runtime := file.Settings().Runtimes[key[1]]
	return runtime.IsOurs() && filepath.IsAbs(runtime.Path) && file.Compact(key) == fmt.Sprintf(`{"path":%q}`, runtime.Path)
}

// uneditedDaemonFile returns daemon.json without our edits. JSON has no comments to mark them with.
// So if somebody has edited the file since, each key that still has our value gets its old one back.
// A runtime that we set counts as our value for as long as it runs our program.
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
	for _, key := range ourRuntimeKeys {
		if installed.Compact(key) != original.Compact(key) && file.Settings().Runtimes[key[1]].IsOurs() {
			file.Set(key, original.Get(key))
		}
	}
	if file.Compact(defaultRuntimeKey) == installed.Compact(defaultRuntimeKey) {
		file.Set(defaultRuntimeKey, original.Get(defaultRuntimeKey))
	}
	if file.Compact(runtimesKey) == "{}" && len(original.Settings().Runtimes) == 0 {
		file.Set(runtimesKey, original.Compact(runtimesKey))
	}
	return new(file.String()), nil
}

// removedRuntimes returns the programs of our runtimes that a change takes out of daemon.json. It
// returns nil for the change of a file that is not JSON.
func removedRuntimes(change Change) []string {
	before, beforeErr := docker.Parse(change.Path, orEmpty(change.before))
	after, afterErr := docker.Parse(change.Path, orEmpty(change.after))
	if beforeErr != nil || afterErr != nil {
		return nil
	}
	var programs []string
	for name, runtime := range before.Settings().Runtimes {
		if runtime.IsOurs() && !after.Settings().Runtimes[name].IsOurs() {
			programs = append(programs, cmp.Or(runtime.Path, containerd.ShimName))
		}
	}
	return programs
}

// restoreDocker adds the change that undoes the edits of daemon.json. If it fails, it has added nothing.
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
	original, err := docker.Parse(stored.Path, orEmpty(stored.Original))
	if err != nil {
		return err
	}
	before, after := file.Settings(), restoredFile.Settings()
	// A runtime that the file has never defined may come from dockerd's flags, or be built in.
	isRemoved := func(runtime string) bool {
		_, existsNow := before.Runtimes[runtime]
		_, existedAtFirst := original.Settings().Runtimes[runtime]
		_, stays := after.Runtimes[runtime]
		return (existsNow || existedAtFirst) && !stays
	}
	// dockerd does not start if its default runtime is missing.
	if isRemoved(after.DefaultRuntime) {
		restoredFile.Set(defaultRuntimeKey, "")
		restored = new(restoredFile.String())
		s.note("default-runtime would name the missing %s, and is removed.", after.DefaultRuntime)
	}
	for _, key := range ourRuntimeKeys {
		if file.Compact(key) != restoredFile.Compact(key) && !isAsWritten(file, key) {
			s.note("The runtime %s had more settings than its path. It was: %s", key[1], file.Compact(key))
		}
	}
	s.noteRemainingRuntimes(stored.Path, after)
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
