package install

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
)

const (
	dropInName   = "99-nvshim.toml"
	baseTemplate = "{{ template \"base\" . }}\n"
	// k0sDefaults is as much of k0s's own CRI settings as the checks depend on.
	k0sDefaults = "version = %d\n[plugins.%q.containerd.runtimes.runc]\nruntime_type = \"" + containerd.RuncType + "\"\n"
)

// contents maps the paths of files to their content. Nil stands for no file.
type contents = map[string]*string

// target is the containerd to change, with the current content of its main config file.
type target struct {
	daemon  containerd.Daemon
	main    *string
	version containerd.Version
	// editsGenerated means that the main file is edited although the host will overwrite it.
	editsGenerated bool
}

// newTarget reads the main config file. If the host generates that file from elsewhere, the target
// edits it only if editGenerated is set, or if an earlier run has edited it.
func newTarget(ctx context.Context, daemon containerd.Daemon, editGenerated bool) (target, error) {
	main, err := readFile(daemon.Config)
	if err != nil {
		return target{}, err
	}
	t := target{daemon: daemon, main: main}
	if t.main == nil && daemon.Host.Program != "" {
		return t, problem.Causef("%s has not written %s yet", daemon.Host.Name, daemon.Config).Remedyf("start it once")
	}
	if t.main == nil && daemon.Config != containerd.DefaultConfig {
		return t, problem.Causef("%s does not exist", daemon.Config).Remedyf("correct --config, or create the file")
	}
	if daemon.Host.Generator == containerd.Remote && (editGenerated || unmark(orEmpty(main)) != orEmpty(main)) {
		t.daemon.Host.Generator, t.editsGenerated = containerd.NotGenerated, true
	}
	t.version, err = daemon.Version(ctx)
	return t, err
}

// header returns the top-level keys of the main config file, or those that a new file gets.
func (t target) header() containerd.Header {
	switch {
	case t.main != nil:
		return t.daemon.HeaderOf(*t.main)
	case t.version.AtLeast(2):
		return containerd.Header{Version: 3}
	default:
		return containerd.Header{Version: 2}
	}
}

// pluginNames returns the names under which the handler may go, the likeliest first. containerd 2.x
// accepts the tables of version 3 in a file of version 2, and then ignores the older tables that they
// overlap. So the newer name is tried only if the operator uses it too.
func (t target) pluginNames(files contents) []string {
	names := criPlugins(t.header().Version)
	usesV3 := func(content *string) bool { return strings.Contains(unmark(orEmpty(content)), criV3) }
	if t.header().Version == 2 && (usesV3(t.main) || slices.ContainsFunc(slices.Collect(maps.Values(files)), usesV3)) {
		return append([]string{criV3}, names...)
	}
	return names
}

// importedDropIn returns the path of a file of our own that containerd would import, or "".
// containerd 1.x gets none, because there an import replaces a plugin's whole table.
func (t target) importedDropIn() (path string) {
	for _, pattern := range t.header().Imports {
		dropIn := filepath.Join(filepath.Dir(pattern), dropInName)
		matched, _ := filepath.Match(pattern, dropIn)
		if matched && t.version.AtLeast(2) && !strings.Contains(dropIn, "*") {
			path = dropIn
		}
	}
	return path
}

// hostMergesDropIns reports whether the host combines its drop-ins into one file for containerd, as
// older releases of k0s do.
func (t target) hostMergesDropIns() bool {
	return t.daemon.Host.Generator == containerd.DropIns && t.importedDropIn() == ""
}

// candidateFiles returns the files in which an edit lasts, the best place for the handler first.
func (t target) candidateFiles() []string {
	// A later import overrides an earlier one.
	files, imported := []string{t.importedDropIn()}, t.daemon.Imported()
	switch host := t.daemon.Host; host.Generator {
	case containerd.NotGenerated:
		files = append(files, t.daemon.Config)
	case containerd.GoTemplate:
		template := t.daemon.Config + ".tmpl"
		if t.header().Version >= 3 {
			template = filepath.Join(filepath.Dir(t.daemon.Config), "config-v3.toml.tmpl")
		}
		files = append(files, template)
	case containerd.ShellTemplate:
		files = append(files, host.Source)
	case containerd.DropIns:
		files, imported = []string{filepath.Join(host.Source, dropInName)}, t.daemon.Sources()
	case containerd.Remote:
	}
	for _, file := range slices.Backward(imported) {
		if !slices.Contains(files, file) {
			files = append(files, file)
		}
	}
	return slices.DeleteFunc(files, func(file string) bool { return file == "" })
}

func isGoTemplate(path string) bool {
	return strings.HasSuffix(path, ".tmpl")
}

// edited returns the files with the addition in the one at path, and with the handlers that it
// replaces commented out in all of them.
func (t target) edited(originals contents, path string, a addition) contents {
	files := maps.Clone(originals)
	for other, content := range files {
		if content != nil && !isGoTemplate(other) {
			files[other] = new(a.withoutReplaced(*content))
		}
	}
	switch original := originals[path]; {
	case original != nil && isGoTemplate(path):
		files[path] = new(a.intoTemplate(*original))
	case isGoTemplate(path):
		files[path] = new(a.intoTemplate(baseTemplate))
	case original != nil:
		files[path] = new(a.into(*original))
	case t.header().Version == 0:
		files[path] = new(a.into(""))
	default:
		files[path] = new(a.into(fmt.Sprintf("version = %d\n", t.header().Version)))
	}
	return files
}

// effective asks containerd what its config would be if the given files had the given content, once
// the host had generated the main file anew.
func (t target) effective(ctx context.Context, files contents) (containerd.Effective, error) {
	main, dropIns, err := t.generate(files)
	if err != nil {
		return nil, err
	}
	return t.daemon.With(ctx, main, dropIns)
}

// generate imitates the host. It returns the main file's content, and that of the other files by path.
func (t target) generate(files contents) (main string, dropIns map[string]string, err error) {
	dropIns = map[string]string{}
	for path, content := range files {
		dropIns[path] = orEmpty(content)
	}
	host := t.daemon.Host
	switch {
	case host.Generator == containerd.NotGenerated:
		main = dropIns[t.daemon.Config]
	case host.Generator == containerd.ShellTemplate:
		main = host.Render(dropIns[host.Source])
	case t.hostMergesDropIns():
		version := t.header().Version
		texts := []string{fmt.Sprintf(k0sDefaults, version, criPlugins(version)[0])}
		for _, path := range slices.Sorted(maps.Keys(dropIns)) {
			if filepath.Dir(path) == host.Source {
				texts = append(texts, dropIns[path])
			}
		}
		main, err = containerd.Merge(texts...)
	default:
		// Only k3s or RKE2 can render a Go template. So take the file that the host last generated,
		// and replace our block by the one in the template, if there is one. The template skips that
		// block if the host adds its own handler of our name.
		main = unmark(orEmpty(t.main))
		hostAddsHandler := addition{handlers: handlers{handlerName: nil}}.withoutReplaced(main) != main
		for path, content := range dropIns {
			if isGoTemplate(path) && !hostAddsHandler {
				main += "\n" + addedTOML(content)
			}
		}
	}
	return main, dropIns, err
}

// addedTOML returns the lines in a template's marked block, without the template's actions.
func addedTOML(template string) string {
	_, added := newEditor(template).split()
	isAction := func(line string) bool { return strings.HasPrefix(strings.TrimSpace(line), "{{") }
	return strings.Join(slices.DeleteFunc(added, isAction), "")
}
