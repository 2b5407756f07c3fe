package install

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"nvshim/cmd/internal/containerd"
)

const defaultKey = "default_runtime_name"

// The names that the CRI plugin has had in each version of the config.
const criV1, criV2, criV3 = "cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"

// criPlugins returns the names that the CRI plugin may have in a config of the given
// version, the likeliest first. For version 0, it returns all of its names.
func criPlugins(version int) []string {
	switch {
	case version >= 3:
		return []string{criV3}
	case version == 2:
		return []string{criV2}
	default:
		return []string{criV1, criV2, criV3}
	}
}

// addition is what to add to a config.
type addition struct {
	// plugin is the name of the CRI plugin's table.
	plugin string
	// handlers take the place of any that have their names.
	handlers handlers
	// builtInRunc is set if containerd's built-in handler has to be written out. containerd 1.x
	// drops that handler once a file defines any other.
	builtInRunc containerd.Handler
	// newDefault names the default handler. It is empty if that stays the same.
	newDefault string
}

var bareKey = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

// dotted writes a path as a TOML key.
func dotted(path ...string) string {
	keys := slices.Clone(path)
	for i, key := range keys {
		if !bareKey.MatchString(key) {
			keys[i] = strconv.Quote(key)
		}
	}
	return strings.Join(keys, ".")
}

// table returns the path of CRI's containerd table, or of something in it.
func (a addition) table(inner ...string) []string {
	return append([]string{"plugins", a.plugin, "containerd"}, inner...)
}

func (a addition) handlerLines() []string {
	all := maps.Clone(a.handlers)
	if a.builtInRunc != nil {
		all["runc"] = a.builtInRunc
	}
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(all)) {
		lines = append(lines, "["+dotted(a.table("runtimes", name)...)+"]")
		for _, setting := range slices.Sorted(maps.Keys(all[name])) {
			lines = append(lines, fmt.Sprintf("  %s = %s", dotted(strings.Fields(setting)...), all[name][setting]))
		}
	}
	return lines
}

func (a addition) defaultLine(key ...string) string {
	return fmt.Sprintf("  %s = %q", dotted(key...), a.newDefault)
}

// lines returns the whole addition, for a file that has none of its tables.
func (a addition) lines() []string {
	if a.newDefault != "" {
		return append([]string{"[" + dotted(a.table()...) + "]", a.defaultLine(defaultKey)}, a.handlerLines()...)
	}
	return a.handlerLines()
}

// withoutReplaced returns TOML in which the handlers that the addition replaces are commented out.
func (a addition) withoutReplaced(text string) string {
	e := newEditor(text)
	for _, plugin := range criPlugins(0) {
		for name := range a.handlers {
			e.commentOut("plugins", plugin, "containerd", "runtimes", name)
		}
	}
	return e.String()
}

// into returns TOML with the addition.
func (a addition) into(text string) string {
	e := newEditor(a.withoutReplaced(text))
	if a.newDefault != "" {
		// TOML allows a table to be defined only once, so the key has to join an existing definition.
		at, enclosing, isDefined := e.definitionOf(a.table()...)
		e.commentOut(a.table(defaultKey)...)
		if isDefined {
			e.insert(at, a.defaultLine(a.table(defaultKey)[len(enclosing):]...))
			a.newDefault = ""
		}
	}
	e.insert(len(e.lines), a.lines()...)
	return e.String()
}

// intoTemplate returns a template of k3s or RKE2 with the addition. Both add their own
// handler named nvidia if they find NVIDIA's runtime. The addition is skipped in that case,
// because containerd does not start with two handlers of one name.
func (a addition) intoTemplate(template string) string {
	e := newEditor(template)
	e.insert(len(e.lines), slices.Concat(
		[]string{`{{- if not (index .ExtraRuntimes "` + handlerName + `").BinaryName }}`}, a.lines(), []string{"{{- end }}"})...)
	return e.String()
}

// check fails unless containerd has accepted the addition, and nothing else has changed. before is
// the config without any edit of ours.
func (a addition) check(version containerd.Version, before, after containerd.Effective) error {
	names := slices.Sorted(maps.Keys(a.handlers))
	for _, name := range names {
		wanted, got := a.handlers[name], after.Handlers()[name]
		for _, setting := range containerd.Effective(wanted).Differences(containerd.Effective(got)) {
			// containerd may fill in defaults, but no option of a replaced handler may remain.
			if wanted[setting] != "" || strings.HasPrefix(setting, "options ") {
				return fmt.Errorf("containerd would not accept the %s of the handler %s", strings.ReplaceAll(setting, " ", "."), name)
			}
		}
	}
	if after.DefaultHandler() != cmp.Or(a.newDefault, before.DefaultHandler()) {
		return errors.New("the default runtime would be " + after.DefaultHandler())
	}
	if err := onlyOursDiffers(before, after, names); err != nil {
		return err
	}
	return containerd.SameForKubelet(version, before, after)
}

// onlyOursDiffers fails if the two configs differ in more than the named handlers and the name of
// the default handler.
func onlyOursDiffers(before, after containerd.Effective, names []string) error {
	others := slices.DeleteFunc(before.Differences(after), func(key string) bool {
		isInHandler := func(name string) bool { return strings.Contains(key, " containerd runtimes "+name+" ") }
		// containerd 1.x also prints the tables of a version 1 file as they were written.
		return slices.ContainsFunc(names, isInHandler) || strings.HasSuffix(key, " containerd "+defaultKey) || strings.HasPrefix(key, "plugins cri ")
	})
	if len(others) > 0 {
		return fmt.Errorf("%s would change too", strings.ReplaceAll(others[0], " ", "."))
	}
	return nil
}
