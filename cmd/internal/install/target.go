package install

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
)

const (
	dropInName   = "99-nvshim.toml"
	baseTemplate = "{{ template \"base\" . }}\n"
)

// target is the containerd to change, with the current content of its main config file.
type target struct {
	daemon containerd.Daemon
	main   *string
	// isVersion1 is set for containerd 1.x, where an import replaces a plugin's whole table.
	isVersion1 bool
}

func newTarget(ctx context.Context, daemon containerd.Daemon) (target, error) {
	main, err := readFile(daemon.Config)
	if err != nil {
		return target{}, err
	}
	t := target{daemon: daemon, main: main}
	if t.main == nil && daemon.Distribution != "" {
		return t, problem.Causef("%s has not written %s yet", daemon.Distribution, daemon.Config).Remedyf("start it once")
	}
	if t.main == nil && daemon.Config != containerd.DefaultConfig {
		return t, problem.Causef("%s does not exist", daemon.Config).Remedyf("correct --config, or create the file")
	}
	t.isVersion1, err = daemon.IsVersion1(ctx)
	return t, err
}

// header returns the top-level keys of the main config file, or those that a new file gets.
func (t target) header() containerd.Header {
	switch {
	case t.main != nil:
		return t.daemon.HeaderOf(*t.main)
	case t.isVersion1:
		return containerd.Header{Version: 2}
	default:
		return containerd.Header{Version: 3}
	}
}

// candidateFiles returns the files that could hold the handler, the best first.
func (t target) candidateFiles() []string {
	var files []string
	for _, pattern := range t.header().Imports {
		dropIn := filepath.Join(filepath.Dir(pattern), dropInName)
		matched, _ := filepath.Match(pattern, dropIn)
		if matched && !t.isVersion1 && !strings.Contains(dropIn, "*") {
			files = []string{dropIn}
		}
	}
	if t.daemon.Distribution == "" {
		files = append(files, t.daemon.Config)
		// containerd 1.x takes CRI's whole table from the last file that has one.
		for _, file := range slices.Backward(t.daemon.Imported()) {
			if !slices.Contains(files, file) {
				files = append(files, file)
			}
		}
		return files
	}
	if t.header().Version >= 3 {
		return append(files, filepath.Join(filepath.Dir(t.daemon.Config), "config-v3.toml.tmpl"))
	}
	return append(files, t.daemon.Config+".tmpl")
}

func isTemplate(path string) bool {
	return strings.HasSuffix(path, ".tmpl")
}

// edited returns the content of the file at path with the addition. original is nil for a
// new file.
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

// effective asks containerd what its config would be if the given files had the given
// content. Only k3s or RKE2 can render a template. So for a template, this uses the config
// that they last generated, with our block replaced by the one in the template.
func (t target) effective(ctx context.Context, files map[string]*string) (containerd.Effective, error) {
	main, dropIns := orEmpty(t.main), map[string]string{}
	for path, content := range files {
		switch {
		case path == t.daemon.Config:
			main = orEmpty(content)
		case isTemplate(path):
			main = unmark(main) + "\n" + addedTOML(orEmpty(content))
		default:
			dropIns[path] = orEmpty(content)
		}
	}
	return t.daemon.With(ctx, main, dropIns)
}

// addedTOML returns the lines in a template's marked block, without the template's actions.
func addedTOML(template string) string {
	_, added := newEditor(template).split()
	isAction := func(line string) bool { return strings.HasPrefix(strings.TrimSpace(line), "{{") }
	return strings.Join(slices.DeleteFunc(added, isAction), "")
}
