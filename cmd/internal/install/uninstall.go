package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
)

// Finder returns the containerd for a main config file, or the host's usual containerd for "".
type Finder func(config string) (containerd.Daemon, error)

// Uninstall returns the changes that undo every Install, without making them. If onlyConfig
// is the absolute path of a main config file, it undoes only the edits for the containerd
// that reads that file.
func Uninstall(ctx context.Context, onlyConfig string, find Finder) (*ChangeSet, error) {
	s, err := newUninstall()
	if err != nil {
		return nil, err
	}
	var configs []string
	for _, file := range s.state.Files {
		configs = append(configs, file.Config)
	}
	// If the state has been lost, the marks in the config are enough.
	if s.state.isEmpty() || onlyConfig != "" {
		configs = []string{onlyConfig}
	}
	slices.Sort(configs)
	for _, config := range slices.Compact(configs) {
		daemon, err := find(config)
		if errors.Is(err, containerd.ErrNotFound) {
			err = s.removeUnchecked(config)
		} else if err == nil {
			err = s.removeHandlers(ctx, daemon, cmp.Or(config, daemon.Config))
		}
		if err != nil {
			return nil, err
		}
	}
	if onlyConfig != "" {
		return s, nil
	}

	links, hadCDI := s.state.Links, s.state.CDI
	s.state.Links, s.state.CDI = nil, false
	if stored := s.state.Docker; stored != nil {
		if err := s.restoreDocker(stored.File); err != nil {
			return nil, err
		}
		links, hadCDI = slices.Concat(links, stored.Links), hadCDI || stored.CDI
	}
	return s, s.removeShared(links, hadCDI)
}

func newUninstall() (*ChangeSet, error) {
	before, err := loadState(statePath)
	return &ChangeSet{state: before, isUninstall: true, Changes: []Change{}}, err
}

// removeShared removes the given links, and the CDI file if asked, unless the remaining state still lists them.
func (s *ChangeSet) removeShared(links []string, cdi bool) error {
	for _, link := range slices.Compact(slices.Sorted(slices.Values(links))) {
		if isOurLink(link) && !slices.Contains(s.state.Links, link) {
			s.Changes = append(s.Changes, Change{Path: link, Action: "remove"})
		}
	}
	if !cdi || s.state.CDI {
		return nil
	}
	s.removesCDI = true
	present, err := readFile(CDIFile)
	s.change(CDIFile, present, nil)
	return err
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

// removeHandlers undoes the edits for one containerd. storedConfig is its main config file, as the state names it.
func (s *ChangeSet) removeHandlers(ctx context.Context, daemon containerd.Daemon, storedConfig string) error {
	// The generated file may have been edited with --edit-generated.
	if daemon.Host.Generator == containerd.Remote {
		daemon.Host.Generator = containerd.NotGenerated
	}
	t, err := newTarget(ctx, daemon)
	if err != nil {
		return err
	}
	paths := t.candidateFiles()
	for _, file := range s.state.Files {
		if file.Config == storedConfig && !slices.Contains(paths, file.Path) {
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
		s.state.forget(storedConfig)
	}
	for _, path := range paths {
		if s.change(path, current[path], restored[path]) {
			s.restart(daemon.Unit())
		}
	}
	return nil
}

// checkRemoval fails if the operator has added settings that depend on our handler.
func checkRemoval(before, after containerd.Effective) error {
	remaining, names := after.Handlers(), Survey{Next: before, Base: after}.ourHandlers()
	for _, name := range names {
		if remaining[name] != nil && remaining[name].Text("runtime_type") == "" {
			return fmt.Errorf("other settings of the handler %s would stay", name)
		}
	}
	if remaining[after.DefaultHandler()] == nil {
		return errors.New("the default runtime would be the missing " + after.DefaultHandler())
	}
	return onlyOursDiffers(before, after, names)
}
