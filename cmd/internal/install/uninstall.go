package install

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"nvshim/cmd/internal/containerd"
)

// Uninstall returns what it takes to undo every Install, or only the edits for the
// main file at the absolute path only. It changes nothing. find returns the containerd
// that reads a main file, or the usual one for "".
func Uninstall(ctx context.Context, only string, find func(config string) (containerd.Daemon, error)) (*Plan, error) {
	r, err := loadRecord()
	if err != nil {
		return nil, err
	}
	p := &Plan{record: r, undoing: true, Changes: []Change{}}
	var configs []string
	for _, file := range r.Files {
		configs = append(configs, file.Config)
	}
	// The marks are enough, should the record have been lost.
	if len(configs) == 0 || only != "" {
		configs = []string{only}
	}
	slices.Sort(configs)
	for _, config := range slices.Compact(configs) {
		daemon, err := find(config)
		if errors.Is(err, containerd.ErrNotFound) {
			err = p.removeUnchecked(config)
		} else if err == nil {
			err = p.removeHandler(ctx, daemon)
		}
		if err != nil {
			return nil, err
		}
	}

	if only != "" {
		return p, nil
	}
	p.record.Links, p.record.CDI, p.endsCDI = nil, false, r.CDI
	for _, link := range r.Links {
		if isOurLink(link) {
			p.Changes = append(p.Changes, Change{Path: link, Action: "remove"})
		}
	}
	if r.CDI {
		present, err := readFile(CDIFile)
		if err != nil {
			return nil, err
		}
		p.change(CDIFile, present, nil)
	}
	return p, nil
}

// EndsCDI reports whether the plan takes back the CDI file.
func (p *Plan) EndsCDI() bool {
	return p.endsCDI
}

// removeUnchecked is for a host from which containerd has gone first.
func (p *Plan) removeUnchecked(config string) error {
	for _, file := range p.record.Files {
		if file.Config == config {
			current, err := readFile(file.Path)
			if err != nil {
				return err
			}
			p.change(file.Path, current, p.record.without(file.Path, current))
		}
	}
	p.record.forget(config)
	return nil
}

func (p *Plan) removeHandler(ctx context.Context, daemon containerd.Daemon) error {
	t, err := newTarget(ctx, daemon)
	if err != nil {
		return err
	}
	paths := t.places()
	for _, file := range p.record.Files {
		if file.Config == daemon.Config && !slices.Contains(paths, file.Path) {
			paths = append(paths, file.Path)
		}
	}
	current, restored, err := p.record.read(paths)
	if err != nil {
		return err
	}

	// A config that is broken already cannot be made worse.
	stays := false
	if now, err := t.effective(ctx, current); err == nil {
		after, err := t.effective(ctx, restored)
		if err == nil {
			err = checkRemoval(now, after)
		}
		if err != nil {
			return fmt.Errorf("cannot take our part out of %s (%w), and changed nothing: remove what you have added for the handler %s, and run this again", daemon.Config, err, handlerName)
		}
		stays = after.Handlers()[handlerName].IsOurs()
	}
	if stays {
		p.note("The handler %s stays, because it has no marks of `nvshim install`. Remove it from %s by hand.", handlerName, daemon.Config)
		if len(p.record.Files) > 0 {
			p.note("%s holds the file as it was before.", recordPath)
		}
	} else {
		p.record.forget(daemon.Config)
	}
	for _, path := range paths {
		if p.change(path, current[path], restored[path]) {
			p.Restart = daemon.RestartCommand()
		}
	}
	return nil
}

// checkRemoval fails if what the user has built on our part would be left broken.
func checkRemoval(before, after containerd.Effective) error {
	handlers := after.Handlers()
	if left := handlers[handlerName]; left != nil && left.Text("runtime_type") == "" {
		return errors.New("the handler's other settings would stay")
	}
	if handlers[after.DefaultHandler()] == nil {
		return errors.New("the default runtime would be the missing " + after.DefaultHandler())
	}
	return onlyOursDiffers(before, after)
}
