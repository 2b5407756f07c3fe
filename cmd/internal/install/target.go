package install

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
)

const (
	dropInName   = "99-nvshim.toml"
	baseTemplate = "{{ template \"base\" . }}\n"
)

// target is a containerd and its main file as it is now.
type target struct {
	daemon containerd.Daemon
	main   *string
	// version1 is set for containerd 1.x, where an import replaces a plugin's whole table.
	version1 bool
}

func newTarget(ctx context.Context, daemon containerd.Daemon) (t target, err error) {
	t.daemon = daemon
	if t.main, err = readFile(daemon.Config); err != nil {
		return t, err
	}
	if t.main == nil && daemon.Distribution != "" {
		return t, fmt.Errorf("%s has not written %s yet: start it once", daemon.Distribution, daemon.Config)
	}
	if t.main == nil && daemon.Config != containerd.DefaultConfig {
		return t, fmt.Errorf("%s does not exist: correct --config, or create the file", daemon.Config)
	}
	t.version1, err = daemon.IsVersion1(ctx)
	return t, err
}

func (t target) header() containerd.Header {
	header := t.daemon.HeaderOf(orEmpty(t.main))
	if t.main == nil {
		if header.Version = 3; t.version1 {
			header.Version = 2
		}
	}
	return header
}

// places returns the files that could hold the handler, the best first.
func (t target) places() []string {
	var places []string
	for _, pattern := range t.header().Imports {
		dropIn := filepath.Join(filepath.Dir(pattern), dropInName)
		if matched, _ := filepath.Match(pattern, dropIn); matched && !t.version1 && !strings.Contains(dropIn, "*") {
			places = []string{dropIn}
		}
	}
	if t.daemon.Distribution == "" {
		places = append(places, t.daemon.Config)
		// Under containerd 1.x, the last file that has CRI's table has all of it.
		for _, file := range slices.Backward(t.daemon.Imported()) {
			if !slices.Contains(places, file) {
				places = append(places, file)
			}
		}
		return places
	}
	if t.header().Version >= 3 {
		return append(places, filepath.Join(filepath.Dir(t.daemon.Config), "config-v3.toml.tmpl"))
	}
	return append(places, t.daemon.Config+".tmpl")
}

func isTemplate(path string) bool {
	return strings.HasSuffix(path, ".tmpl")
}

// edited returns a file with the addition.
func (t target) edited(path string, original *string, a addition) string {
	switch {
	case original != nil && isTemplate(path):
		return a.intoTemplate(*original)
	case isTemplate(path):
		return a.intoTemplate(baseTemplate)
	case original != nil:
		return a.into(*original)
	case t.header().Version == 0:
		return a.into("")
	default:
		return a.into(fmt.Sprintf("version = %d\n", t.header().Version))
	}
}

// effective asks containerd about its config with some files replaced. Only k3s can
// fill in a template, so its last result stands in for all but our part of one.
func (t target) effective(ctx context.Context, files map[string]*string) (containerd.Effective, error) {
	main, dropIns := orEmpty(t.main), map[string]string{}
	for path, content := range files {
		switch {
		case path == t.daemon.Config:
			main = orEmpty(content)
		case isTemplate(path):
			main = unmark(main) + "\n" + ourPart(orEmpty(content))
		default:
			dropIns[path] = orEmpty(content)
		}
	}
	return t.daemon.With(ctx, main, dropIns)
}

// ourPart returns the TOML in a template's marked block.
func ourPart(template string) string {
	_, block, _ := strings.Cut(template, beginMark)
	block, _, _ = strings.Cut(block, endMark)
	return strings.Join(slices.DeleteFunc(slices.Collect(strings.Lines(block)), func(line string) bool { return strings.HasPrefix(line, "{{") }), "")
}
