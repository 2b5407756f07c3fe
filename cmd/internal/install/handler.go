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

// criPlugins returns the names that the CRI plugin may have in a config of the given
// version, the likeliest first. For version 0, it returns all of its names.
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

// addition is what to add to a config.
type addition struct {
	// plugin is the name of the CRI plugin's table.
	plugin string
	// handlers maps the name of each handler to its settings.
	handlers    map[string]containerd.Handler
	makeDefault bool
}

// newHandler returns our handler. It copies those settings of the default handler that
// apply to any runtime, so that a pod runs the same under both.
func newHandler(current containerd.Effective, shim string) containerd.Handler {
	handler := containerd.Handler{"runtime_type": strconv.Quote(containerd.RuntimeType)}
	// containerd finds the shim by itself only in the folders on the PATH of a systemd service.
	if !slices.Contains([]string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}, filepath.Dir(shim)) {
		handler["runtime_path"] = strconv.Quote(shim)
	}
	defaultHandler := current.Handlers()[current.DefaultHandler()]
	if defaultHandler.Text("runtime_type") != "io.containerd.runc.v2" {
		return handler
	}
	for _, setting := range []string{
		"base_runtime_spec", "cgroup_writable", "cni_conf_dir", "cni_max_conf_num", "container_annotations", "pod_annotations", "snapshotter",
		"privileged_without_host_devices", "privileged_without_host_devices_all_devices_allowed",
		// A host that needs one of these options cannot start any pod without it.
		"options BinaryName", "options NoPivotRoot", "options NoNewKeyring",
	} {
		// Do not copy NVIDIA's runtime, which we replace, or runc, which the shim runs anyway.
		value, isSet := defaultHandler[setting]
		if isSet && !strings.Contains(value, "nvidia-container-runtime") && value != `"runc"` {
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

// withoutHandler returns TOML in which any handler named nvidia is commented out.
func withoutHandler(text string) string {
	e := newEditor(text)
	for _, plugin := range criPlugins(0) {
		e.commentOut("plugins", plugin, "containerd", "runtimes", handlerName)
	}
	return e.String()
}

// into returns TOML with the addition, in place of any handler named nvidia.
func (a addition) into(text string) string {
	e := newEditor(withoutHandler(text))
	table := []string{"plugins", a.plugin, "containerd"}
	if a.makeDefault {
		e.commentOut(append(table, defaultKey)...)
		// TOML allows a table only one header, so use the existing header if there is one.
		at := e.afterHeader(table...)
		if at >= 0 {
			e.insert(at, defaultLine)
			a.makeDefault = false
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

// isOurKey reports whether a key of an Effective is one that installing may change.
func isOurKey(key string) bool {
	return strings.Contains(key, " containerd runtimes "+handlerName+" ") || strings.HasSuffix(key, " containerd "+defaultKey)
}

// onlyOursDiffers fails if the two configs differ in more than our handler and the name of
// the default handler.
func onlyOursDiffers(before, after containerd.Effective) error {
	// containerd 1.x also prints the tables of a version 1 file as they were written.
	others := slices.DeleteFunc(before.Differences(after), func(key string) bool {
		return isOurKey(key) || strings.HasPrefix(key, "plugins cri ")
	})
	if len(others) > 0 {
		return fmt.Errorf("%s would change too", strings.ReplaceAll(others[0], " ", "."))
	}
	return nil
}
