package install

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
	"time"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/toolkit"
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
		_, statErr := os.Stat(daemon.Config)
		isStored := slices.ContainsFunc(s.state.Files, func(file editedFile) bool { return file.Config == config })
		if errors.Is(err, containerd.ErrNotFound) || (err == nil && isStored && errors.Is(statErr, fs.ErrNotExist)) {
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

	// A problem with Docker's config is no reason to leave containerd with the handler.
	var added shared
	added, s.unfinished = s.undoDocker()
	added.Links, added.CDI = slices.Concat(added.Links, s.state.Links), added.CDI || s.state.CDI
	s.state.Links, s.state.CDI = nil, false
	return s, s.removeShared(added)
}

// Removed is what the changes take away besides containerd's handlers.
type Removed struct {
	CDIFile bool
	Links   []string
	// DockerRuntimes are the programs of our runtimes that leave Docker's config.
	DockerRuntimes []string
}

// Removed is for the changes of Uninstall and UninstallDocker.
func (s *ChangeSet) Removed() Removed {
	var removed Removed
	for _, change := range s.Changes {
		switch {
		case change.Path == CDIFile:
			removed.CDIFile = true
		case change.Action == "remove" && change.before == nil:
			removed.Links = append(removed.Links, change.Path)
		default:
			removed.DockerRuntimes = append(removed.DockerRuntimes, removedRuntimes(change)...)
		}
	}
	return removed
}

func newUninstall() (*ChangeSet, error) {
	before, err := loadState(statePath)
	return &ChangeSet{state: before, isUninstall: true, Changes: []Change{}}, err
}

// removeShared removes what was added, unless the remaining state still lists it.
func (s *ChangeSet) removeShared(added shared) error {
	var dockers shared
	if s.state.Docker != nil {
		dockers = s.state.Docker.shared
	}
	for _, link := range slices.Compact(slices.Sorted(slices.Values(added.Links))) {
		if isOurLink(link) && !slices.Contains(s.state.Links, link) && !slices.Contains(dockers.Links, link) {
			s.Changes = append(s.Changes, Change{Path: link, Action: "remove"})
		}
	}
	if s.state.CDI || dockers.CDI || dockers.CDIUnit {
		return nil
	}
	s.stopsCDIUnit = added.CDI || added.CDIUnit
	if added.CDI {
		present, err := readFile(CDIFile)
		s.change(CDIFile, present, nil)
		return err
	}
	dockerUsedIt := slices.ContainsFunc(added.Links, func(link string) bool { return filepath.Base(link) == toolkit.CDIHook })
	if _, err := os.Stat(CDIFile); err == nil && dockerUsedIt {
		s.note("%s stays, because another engine may use it. If none does, disable %s and remove the file.", CDIFile, CDIUnit)
	}
	return nil
}

// removeUnchecked restores the files on a host where containerd or its main config file has already
// been removed, so that nothing can check the result.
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
	t, err := newTarget(ctx, daemon, true)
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
	var staysIn string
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
		if after.Handlers()[handlerName].IsOurs() {
			staysIn = daemon.Config
		}
	}
	// Another file may override a handler that stays, so look at each edited file too.
	for _, file := range s.state.Files {
		if file.Config == storedConfig && namesShim(restored[file.Path]) && !namesShim(file.Original) {
			staysIn = file.Path
		}
	}
	if staysIn != "" {
		s.note("The handler %s stays, because the comments by which `nvshim install` marks its lines are missing. Remove it from %s by hand.", handlerName, staysIn)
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
	if !slices.Contains(s.Restart, daemon.Unit()) && servesRemovedHandler(ctx, daemon, now) {
		s.restart(daemon.Unit())
	}
	return nil
}

// servesRemovedHandler reports whether an earlier uninstall still waits for the daemon's restart.
// Until then, the daemon starts new pods under our shim.
func servesRemovedHandler(ctx context.Context, daemon containerd.Daemon, config containerd.Effective) bool {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	live, _ := daemon.Serving(ctx)
	return config != nil && slices.ContainsFunc(live.OurHandlers, func(name string) bool { return !config.Handlers()[name].IsOurs() })
}

func namesShim(content *string) bool {
	return strings.Contains(orEmpty(content), containerd.RuntimeType) || strings.Contains(orEmpty(content), containerd.ShimName)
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
