package install

import (
	"context"
	"errors"
	"slices"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
)

// Uninstall returns the changes that undo every Install, without making them. If onlyConfig
// is the absolute path of a main config file, it undoes only the edits for the containerd
// that reads that file. find returns the containerd for a main config file, or the host's
// usual containerd for "".
func Uninstall(ctx context.Context, onlyConfig string, find func(config string) (containerd.Daemon, error)) (*ChangeSet, error) {
	before, err := loadState(statePath)
	if err != nil {
		return nil, err
	}
	s := &ChangeSet{state: before, isUninstall: true, Changes: []Change{}}
	var configs []string
	for _, file := range before.Files {
		configs = append(configs, file.Config)
	}
	// If the state has been lost, the marks in the config are enough.
	if len(configs) == 0 || onlyConfig != "" {
		configs = []string{onlyConfig}
	}
	slices.Sort(configs)
	for _, config := range slices.Compact(configs) {
		daemon, err := find(config)
		if errors.Is(err, containerd.ErrNotFound) {
			err = s.removeUnchecked(config)
		} else if err == nil {
			err = s.removeHandler(ctx, daemon)
		}
		if err != nil {
			return nil, err
		}
	}

	if onlyConfig != "" {
		return s, nil
	}
	s.state.Links, s.state.CDI, s.removesCDI = nil, false, before.CDI
	for _, link := range before.Links {
		if isOurLink(link) {
			s.Changes = append(s.Changes, Change{Path: link, Action: "remove"})
		}
	}
	if before.CDI {
		present, err := readFile(CDIFile)
		if err != nil {
			return nil, err
		}
		s.change(CDIFile, present, nil)
	}
	return s, nil
}

// RemovesCDI reports whether the changes undo `nvshim install --cdi`.
func (s *ChangeSet) RemovesCDI() bool {
	return s.removesCDI
}

// removeUnchecked restores the files on a host where containerd has already been removed,
// and so cannot check the result.
func (s *ChangeSet) removeUnchecked(config string) error {
	for _, file := range s.state.Files {
		if file.Config == config {
			current, err := readFile(file.Path)
			if err != nil {
				return err
			}
			s.change(file.Path, current, s.state.unedited(file.Path, current))
		}
	}
	s.state.forget(config)
	return nil
}

func (s *ChangeSet) removeHandler(ctx context.Context, daemon containerd.Daemon) error {
	t, err := newTarget(ctx, daemon)
	if err != nil {
		return err
	}
	paths := t.candidateFiles()
	for _, file := range s.state.Files {
		if file.Config == daemon.Config && !slices.Contains(paths, file.Path) {
			paths = append(paths, file.Path)
		}
	}
	current, restored, err := s.state.read(paths)
	if err != nil {
		return err
	}

	// Check the result only if containerd can read the config now. A config that is already
	// broken cannot get worse.
	stays := false
	now, err := t.effective(ctx, current)
	if err == nil {
		after, err := t.effective(ctx, restored)
		if err == nil {
			err = checkRemoval(now, after)
		}
		if err != nil {
			return problem.Causef("cannot undo the installation in %s (%w), and changed nothing", daemon.Config, err).
				Remedyf("remove what you have added for the handler %s, and run this again", handlerName)
		}
		stays = after.Handlers()[handlerName].IsOurs()
	}
	if stays {
		s.note("The handler %s stays, because the comments by which `nvshim install` marks its lines are missing. Remove it from %s by hand.", handlerName, daemon.Config)
		if len(s.state.Files) > 0 {
			s.note("%s holds the file as it was before.", statePath)
		}
	} else {
		s.state.forget(daemon.Config)
	}
	for _, path := range paths {
		if s.change(path, current[path], restored[path]) {
			s.Restart = daemon.RestartCommand()
		}
	}
	return nil
}

// checkRemoval fails if the operator has added settings that depend on our handler.
func checkRemoval(before, after containerd.Effective) error {
	handlers := after.Handlers()
	remaining := handlers[handlerName]
	if remaining != nil && remaining.Text("runtime_type") == "" {
		return errors.New("the handler's other settings would stay")
	}
	if handlers[after.DefaultHandler()] == nil {
		return errors.New("the default runtime would be the missing " + after.DefaultHandler())
	}
	return onlyOursDiffers(before, after)
}
