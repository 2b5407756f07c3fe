package install

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
)

// CDIFile is on a filesystem that a reboot empties, since it holds one boot's numbers.
const CDIFile = "/var/run/cdi/nvshim.yaml"

// Options say what to install. None of them takes back what an earlier run did.
type Options struct {
	// Daemon is nil on a machine without containerd.
	Daemon *containerd.Daemon
	// Shim is the absolute path of the shim.
	Shim string
	// Default makes the handler that of pods which name none.
	Default bool
	// Replace allows replacing another handler of our name.
	Replace  bool
	OldNames bool
	// CDI is the content of CDIFile, or empty.
	CDI string
}

// Install returns what it takes to register the runtime. It changes nothing.
func Install(ctx context.Context, options Options) (*Plan, error) {
	r, err := loadRecord()
	if err != nil {
		return nil, err
	}
	p := &Plan{record: r, Changes: []Change{}}
	if options.Daemon != nil {
		if err := p.addHandler(ctx, options); err != nil {
			return nil, err
		}
	}
	if options.OldNames {
		p.addOldNames(options)
	}
	if options.CDI != "" {
		present, err := readFile(CDIFile)
		if err != nil {
			return nil, err
		}
		p.change(CDIFile, present, &options.CDI)
		p.record.CDI = true
	}
	return p, nil
}

func (p *Plan) addHandler(ctx context.Context, options Options) error {
	t, err := newTarget(ctx, *options.Daemon)
	if err != nil {
		return err
	}
	places := t.places()
	current, originals, err := p.record.read(places)
	if err != nil {
		return err
	}
	now, err := t.effective(ctx, current)
	if err != nil {
		return fmt.Errorf("containerd cannot use %s as it is (%w): repair that first", t.daemon.Config, err)
	}
	if now.CRIDisabled() {
		p.note("%s disables the CRI plugin, so kubelet cannot use this containerd. ctr needs no handler.", t.daemon.Config)
	}

	switch present := now.Handlers()[handlerName]; {
	case present.IsOurs() && (!options.Default || now.DefaultHandler() == handlerName):
		if t.daemon.NeedsRestart() {
			p.Restart = t.daemon.RestartCommand()
		}
		return nil
	case present != nil && !present.IsOurs() && t.daemon.Distribution != "":
		return fmt.Errorf("%s has a handler named %s already, which %s adds when it finds nvidia-container-runtime: remove that program or the template's entry, restart %[3]s, and run this again",
			t.daemon.Config, handlerName, t.daemon.Distribution)
	case present != nil && !present.IsOurs() && !options.Replace:
		return fmt.Errorf("containerd has a handler named %s already (%s %s): pass --replace to replace it",
			handlerName, present.Text("runtime_type"), present.Text("options BinaryName"))
	}

	var firstObjection error
	for _, path := range places {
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
				if firstObjection == nil {
					firstObjection = err
				}
				continue
			}
			for _, other := range places {
				if p.change(other, current[other], files[other]) && files[other] != nil {
					p.record.add(fileRecord{Path: other, Config: t.daemon.Config, Original: originals[other], Installed: *files[other]})
				}
			}
			if a.handlers[handlerName].HasOptions() {
				p.note("The handler takes over runtime options from the default one. containerd 1.6 ignores those, and later ones start no user-namespace pods on it.")
			}
			p.Restart = t.daemon.RestartCommand()
			return nil
		}
	}
	return fmt.Errorf("found no safe way to add the handler to %s (%w), and changed nothing: %s", t.daemon.Config, firstObjection, remedyFor(t, options))
}

func remedyFor(t target, options Options) string {
	switch {
	case t.daemon.Distribution != "" && options.Default:
		return "leave out --default, and select the runtime by RuntimeClass"
	default:
		return `add a runtime named nvidia with runtime_type = "` + containerd.RuntimeType + `" by hand`
	}
}

func attempts(t target, now containerd.Effective, options Options) []addition {
	handler := now.Handlers()[handlerName]
	if !handler.IsOurs() {
		handler = newHandler(now, options.Shim)
	}
	// A replaced handler stays the default, by the line that says so already.
	makeDefault := options.Default && now.DefaultHandler() != handlerName
	var all []addition
	for _, plugin := range criPlugins(t.header().Version) {
		all = append(all,
			addition{plugin: plugin, makeDefault: makeDefault, handlers: map[string]containerd.Handler{handlerName: handler}},
			// containerd 1.x forgets its built-in handler once a file has any.
			addition{plugin: plugin, makeDefault: makeDefault, handlers: map[string]containerd.Handler{handlerName: handler, "runc": now.Handlers()["runc"]}})
	}
	return all
}

// check fails unless containerd has taken the addition, and nothing else has changed.
func (a addition) check(before, after containerd.Effective) error {
	wanted, got := a.handlers[handlerName], after.Handlers()[handlerName]
	for _, setting := range containerd.Effective(wanted).Differences(containerd.Effective(got)) {
		// containerd may fill in defaults, but another handler's options must not linger.
		if wanted[setting] != "" || strings.HasPrefix(setting, "options ") {
			return fmt.Errorf("containerd would not take the handler's %s", strings.ReplaceAll(setting, " ", "."))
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

func (p *Plan) addOldNames(options Options) {
	names := []string{"nvidia-container-cli", "nvidia-container-runtime-hook", "nvidia-container-runtime"}
	// Finding the last, k3s and RKE2 would add a handler in place of ours.
	if options.Daemon != nil && options.Daemon.Distribution != "" {
		names = names[:2]
	}
	dir := filepath.Dir(options.Shim)
	for _, name := range names {
		link := filepath.Join(dir, name)
		// One elsewhere on PATH would be shadowed, which is as good as replaced.
		places := []string{link, "/usr/bin/" + name, "/usr/local/bin/" + name}
		switch i := slices.IndexFunc(places, func(path string) bool { _, err := os.Lstat(path); return err == nil }); {
		case i < 0:
			p.Changes = append(p.Changes, Change{Path: link, Action: "link", linkTarget: containerd.ShimName})
			if !slices.Contains(p.record.Links, link) {
				p.record.Links = append(p.record.Links, link)
			}
		case !isOurLink(places[i]):
			p.note("%s exists, and was left alone.", places[i])
		}
	}
}

func isOurLink(path string) bool {
	target, _ := os.Readlink(path)
	return filepath.Base(target) == containerd.ShimName
}
