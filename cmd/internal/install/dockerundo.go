package install

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/docker"
	"nvshim/cmd/internal/toolkit"
)

// UninstallDocker returns the changes that undo only what --docker did, without making them.
func UninstallDocker() (*ChangeSet, error) {
	s, err := newUninstall()
	if err != nil {
		return nil, err
	}
	stored := s.state.Docker
	if s.state.isEmpty() {
		stored = s.recognizeDocker()
	}
	if stored == nil {
		s.noteOperatorsRuntimes()
		return s, nil
	}
	if err := s.restoreDocker(stored.File); err != nil {
		return nil, err
	}
	return s, s.removeShared(stored.shared)
}

// noteOperatorsRuntimes names the runtimes that will break without our programs, for a host on which
// there is nothing to undo.
func (s *ChangeSet) noteOperatorsRuntimes() {
	path, _, file := presentDaemonFile()
	if file == nil {
		return
	}
	for _, key := range ourRuntimeKeys {
		if file.Settings().Runtimes[key[1]].IsOurs() {
			s.note("The runtime %s stays in %s, because nvshim install is not known to have written it. If you remove the programs, remove it by hand.", key[1], path)
		}
	}
}

// presentDaemonFile returns a nil file unless the host has a dockerd with a readable daemon.json.
func presentDaemonFile() (path, content string, file *docker.File) {
	daemon, err := docker.Find("")
	if err != nil {
		return "", "", nil
	}
	current, file, err := readDaemonFile(daemon.Config)
	if err != nil || current == nil {
		return "", "", nil
	}
	return daemon.Config, *current, file
}

// recognizeDocker stands in for a state that has been lost. An operator may have written the same
// runtime as --docker does, so it also asks for a trace that only an installation leaves: a link
// beside the wrapper, or the runtime for --gpus. It returns nil if there is no such trace.
func (s *ChangeSet) recognizeDocker() *dockerState {
	path, content, file := presentDaemonFile()
	if file == nil {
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
	if isOurLink(beside(toolkit.Hook)) && !isOurLink(beside(toolkit.CLI)) {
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
	if _, err := os.Stat(CDIFile); err == nil {
		s.note("%s stays, because another engine may use it. If none does, remove it, and run: systemctl disable --now %s", CDIFile, CDIUnit)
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
	if file.Compact(runtimesKey) == "{}" {
		file.Set(runtimesKey, original.Compact(runtimesKey))
	}
	return new(file.String()), nil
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
	before, after := file.Settings(), restoredFile.Settings()
	isRemoved := func(runtime string) bool {
		_, existed := before.Runtimes[runtime]
		_, stays := after.Runtimes[runtime]
		return existed && !stays
	}
	// dockerd does not start if its default runtime is missing.
	if isRemoved(after.DefaultRuntime) {
		restoredFile.Set(defaultRuntimeKey, "")
		restored = new(restoredFile.String())
		s.note("default-runtime named %s, and is removed too.", after.DefaultRuntime)
	}
	for _, key := range ourRuntimeKeys {
		if file.Compact(key) != restoredFile.Compact(key) && !isAsWritten(file, key) {
			s.note("The runtime %s had been edited since the installation. It was: %s", key[1], file.Compact(key))
		}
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
