package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// CDIFile is on a filesystem that a reboot empties, because the device numbers in the file
// are valid only until then.
const CDIFile = "/var/run/cdi/nvshim.yaml"

// Options say what to install. Leaving an option out does not undo what an earlier run did.
type Options struct {
	// Daemon is nil on a machine without containerd.
	Daemon *containerd.Daemon
	// Shim is the absolute path of the shim.
	Shim string
	// Default selects the handler for pods that have no RuntimeClass.
	Default bool
	// Replace allows replacing another runtime's handler that is named nvidia.
	Replace bool
	// OldNames links the names of NVIDIA's programs to the shim.
	OldNames bool
	// CDI is the content for CDIFile. If it is empty, that file is left alone.
	CDI string
}

// Install returns the changes that register the runtime, without making them.
func Install(ctx context.Context, options Options) (*ChangeSet, error) {
	before, err := loadState(statePath)
	if err != nil {
		return nil, err
	}
	s := &ChangeSet{state: before, Changes: []Change{}}
	if options.Daemon != nil {
		if err := s.addHandler(ctx, options); err != nil {
			return nil, err
		}
	}
	if options.OldNames {
		s.addOldNames(options)
	}
	if options.CDI != "" {
		present, err := readFile(CDIFile)
		if err != nil {
			return nil, err
		}
		s.change(CDIFile, present, &options.CDI)
		s.state.CDI = true
	}
	return s, nil
}

func (s *ChangeSet) addHandler(ctx context.Context, options Options) error {
	t, err := newTarget(ctx, *options.Daemon)
	if err != nil {
		return err
	}
	candidates := t.candidateFiles()
	current, originals, err := s.state.read(candidates)
	if err != nil {
		return err
	}
	now, err := t.effective(ctx, current)
	if err != nil {
		return problem.Causef("containerd cannot use %s as it is (%w)", t.daemon.Config, err).Remedyf("repair that first")
	}
	if now.CRIDisabled() {
		s.note("%s disables the CRI plugin, so kubelet cannot use this containerd. ctr works without a handler.", t.daemon.Config)
	}

	present := now.Handlers()[handlerName]
	switch {
	case present.IsOurs() && (!options.Default || now.DefaultHandler() == handlerName):
		if t.daemon.NeedsRestart() {
			s.Restart = t.daemon.RestartCommand()
		}
		return nil
	case present != nil && !present.IsOurs() && t.daemon.Distribution != "":
		return problem.Causef("%s has a handler named %s already, which %s adds when it finds nvidia-container-runtime", t.daemon.Config, handlerName, t.daemon.Distribution).
			Remedyf("remove that program or the template's entry, restart %s, and run this again", t.daemon.Distribution)
	case present != nil && !present.IsOurs() && !options.Replace:
		return problem.Causef("containerd has a handler named %s already (%s %s)", handlerName, present.Text("runtime_type"), present.Text("options BinaryName")).
			Remedyf("pass --replace to replace it")
	}

	// Try each form of the addition in each file, and keep the first that passes the check.
	var firstErr error
	for _, path := range candidates {
		for _, a := range attempts(t, now, options) {
			files := maps.Clone(originals)
			for other, content := range files {
				if other != path && content != nil && !isTemplate(other) {
					files[other] = new(withoutHandler(*content))
				}
			}
			files[path] = new(t.edited(path, originals[path], a))
			after, err := t.effective(ctx, files)
			if err == nil {
				err = a.check(now, after)
			}
			if err != nil {
				firstErr = cmp.Or(firstErr, err)
				continue
			}
			for _, other := range candidates {
				if s.change(other, current[other], files[other]) && files[other] != nil {
					s.state.add(editedFile{Path: other, Config: t.daemon.Config, Original: originals[other], Installed: *files[other]})
				}
			}
			if a.handlers[handlerName].HasOptions() {
				s.note("The new handler copies runtime options from the default handler. containerd 1.6 ignores those options, " +
					"and later releases cannot start pods with a user namespace on this handler.")
			}
			s.Restart = t.daemon.RestartCommand()
			return nil
		}
	}
	return problem.Causef("found no safe way to add the handler to %s (%w), and changed nothing", t.daemon.Config, firstErr).
		Remedyf("%s", remedyFor(t, options))
}

func remedyFor(t target, options Options) string {
	switch {
	case t.daemon.Distribution != "" && options.Default:
		return "leave out --default, and select the runtime by RuntimeClass"
	default:
		return `add a runtime named nvidia with runtime_type = "` + containerd.RuntimeType + `" by hand`
	}
}

// attempts returns the forms of the addition that may work, the likeliest first.
func attempts(t target, now containerd.Effective, options Options) []addition {
	handler := now.Handlers()[handlerName]
	if !handler.IsOurs() {
		handler = newHandler(now, options.Shim)
	}
	// If the handler that we replace is the default, the config already has the right line.
	makeDefault := options.Default && now.DefaultHandler() != handlerName
	var all []addition
	for _, plugin := range criPlugins(t.header().Version) {
		all = append(all,
			addition{plugin: plugin, makeDefault: makeDefault, handlers: map[string]containerd.Handler{handlerName: handler}},
			// containerd 1.x drops its built-in runc handler once a file defines any handler.
			addition{plugin: plugin, makeDefault: makeDefault, handlers: map[string]containerd.Handler{handlerName: handler, "runc": now.Handlers()["runc"]}})
	}
	return all
}

// check fails unless containerd has accepted the addition, and nothing else has changed.
func (a addition) check(before, after containerd.Effective) error {
	wanted, got := a.handlers[handlerName], after.Handlers()[handlerName]
	for _, setting := range containerd.Effective(wanted).Differences(containerd.Effective(got)) {
		// containerd may fill in defaults, but no option of a replaced handler may remain.
		if wanted[setting] != "" || strings.HasPrefix(setting, "options ") {
			return fmt.Errorf("containerd would not accept the handler's %s", strings.ReplaceAll(setting, " ", "."))
		}
	}
	expected := before.DefaultHandler()
	if a.makeDefault {
		expected = handlerName
	}
	if after.DefaultHandler() != expected {
		return errors.New("the default runtime would be " + after.DefaultHandler())
	}
	return onlyOursDiffers(before, after)
}

// addOldNames links the names of NVIDIA's programs to the shim, except those that are taken.
func (s *ChangeSet) addOldNames(options Options) {
	names := []string{"nvidia-container-cli", "nvidia-container-runtime-hook", "nvidia-container-runtime"}
	// If k3s or RKE2 found nvidia-container-runtime, it would add its own handler in place of ours.
	if options.Daemon != nil && options.Daemon.Distribution != "" {
		names = names[:2]
	}
	dir := filepath.Dir(options.Shim)
	for _, name := range names {
		link := filepath.Join(dir, name)
		existing := link
		if _, err := os.Lstat(link); err != nil {
			// The link could hide a program of that name in another folder on PATH.
			existing = program.Find(name)
		}
		switch {
		case existing == "":
			s.Changes = append(s.Changes, Change{Path: link, Action: "link", linkTarget: containerd.ShimName})
			if !slices.Contains(s.state.Links, link) {
				s.state.Links = append(s.state.Links, link)
			}
		case !isOurLink(existing):
			s.note("%s exists, and was left alone.", existing)
		}
	}
}

func isOurLink(path string) bool {
	target, _ := os.Readlink(path)
	return filepath.Base(target) == containerd.ShimName
}
