package install

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"nvshim/cmd/internal/containerd"
)

const (
	handlerName = "nvidia"
	defaultKey  = "default_runtime_name"
)

// criPlugins returns the names that the runtimes may stand under in a file of the
// given version, the likeliest first.
func criPlugins(version int) []string {
	const v1, v2, v3 = "cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
	switch {
	case version >= 3:
		return []string{v3}
	case version == 2:
		return []string{v2}
	default:
		return []string{v1, v2, v3}
	}
}

// addition is what one attempt puts in a config.
type addition struct {
	plugin string
	// handlers are by name.
	handlers    map[string]containerd.Handler
	makeDefault bool
}

// newHandler returns ours. It takes over those settings of the default handler that
// apply to any runtime, so that a pod runs the same under both.
func newHandler(current containerd.Effective, shim string) containerd.Handler {
	handler := containerd.Handler{"runtime_type": strconv.Quote(containerd.RuntimeType)}
	if !slices.Contains([]string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}, filepath.Dir(shim)) {
		handler["runtime_path"] = strconv.Quote(shim)
	}
	usual := current.Handlers()[current.DefaultHandler()]
	if usual.Text("runtime_type") != "io.containerd.runc.v2" {
		return handler
	}
	for _, setting := range []string{
		"base_runtime_spec", "cgroup_writable", "cni_conf_dir", "cni_max_conf_num", "container_annotations", "pod_annotations", "snapshotter",
		"privileged_without_host_devices", "privileged_without_host_devices_all_devices_allowed",
		// Without these, a host that needs them could start no pod.
		"options BinaryName", "options NoPivotRoot", "options NoNewKeyring",
	} {
		// NVIDIA's runtime is what we replace, and runc is the default.
		if value, set := usual[setting]; set && !strings.Contains(value, "nvidia-container-runtime") && value != `"runc"` {
			handler[setting] = value
		}
	}
	return handler
}

func (a addition) header(tables ...string) string {
	return fmt.Sprintf("[%s]", strings.Join(append([]string{"plugins", strconv.Quote(a.plugin), "containerd"}, tables...), "."))
}

func (a addition) handlerLines() []string {
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(a.handlers)) {
		lines = append(lines, a.header("runtimes", name))
		for _, setting := range slices.Sorted(maps.Keys(a.handlers[name])) {
			lines = append(lines, fmt.Sprintf("  %s = %s", strings.ReplaceAll(setting, " ", "."), a.handlers[name][setting]))
		}
	}
	return lines
}

var defaultLine = fmt.Sprintf("  %s = %q", defaultKey, handlerName)

// lines returns the whole addition, for a file that has none of its tables.
func (a addition) lines() []string {
	if a.makeDefault {
		return append([]string{a.header(), defaultLine}, a.handlerLines()...)
	}
	return a.handlerLines()
}

// withoutHandler returns TOML in which any handler of our name is a marked comment.
func withoutHandler(text string) string {
	e := newEditor(text)
	for _, plugin := range criPlugins(0) {
		e.disable("plugins", plugin, "containerd", "runtimes", handlerName)
	}
	return e.String()
}

// into returns TOML with the addition, in place of any handler of our name.
func (a addition) into(text string) string {
	e := newEditor(withoutHandler(text))
	table := []string{"plugins", a.plugin, "containerd"}
	if a.makeDefault {
		e.disable(append(table, defaultKey)...)
		if at := e.afterHeader(table...); at >= 0 {
			e.insert(at, defaultLine)
			a.makeDefault = false
		}
	}
	e.insert(len(e.lines), a.lines()...)
	return e.String()
}

// intoTemplate returns a template of k3s or RKE2 with the addition. They add a
// handler of our name themselves once they find NVIDIA's runtime, and a second one
// would keep containerd from starting.
func (a addition) intoTemplate(template string) string {
	e := newEditor(template)
	e.insert(len(e.lines), slices.Concat(
		[]string{`{{- if not (index .ExtraRuntimes "` + handlerName + `").BinaryName }}`}, a.lines(), []string{"{{- end }}"})...)
	return e.String()
}

// isOurKey reports whether a key of an Effective is one that installing may change.
func isOurKey(key string) bool {
	return strings.Contains(key, " containerd runtimes "+handlerName+" ") || strings.HasSuffix(key, " containerd "+defaultKey)
}

// onlyOursDiffers fails if the two configs differ in anything else.
func onlyOursDiffers(before, after containerd.Effective) error {
	// containerd 1.x also prints the tables of a version 1 file as they were written.
	others := slices.DeleteFunc(before.Differences(after), func(key string) bool { return isOurKey(key) || strings.HasPrefix(key, "plugins cri ") })
	if len(others) > 0 {
		return fmt.Errorf("it would change %s too", strings.ReplaceAll(others[0], " ", "."))
	}
	return nil
}
