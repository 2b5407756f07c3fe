package install

import (
	"cmp"
	"maps"
	"os"
	"strings"
	"testing"
	"text/template"

	"github.com/stretchr/testify/require"

	"nvshim/cmd/internal/containerd"
)

// effectiveWith returns a config whose default handler is runc. The keys of settings are
// relative to CRI's containerd table.
func effectiveWith(settings map[string]string) containerd.Effective {
	all := map[string]string{defaultKey: `"runc"`, "runtimes runc runtime_type": `"io.containerd.runc.v2"`}
	maps.Copy(all, settings)
	effective := containerd.Effective{}
	for key, value := range all {
		effective["plugins "+testPlugin+" containerd "+key] = value
	}
	return effective
}

type settings = map[string]string

const (
	runcType       = `"io.containerd.runc.v2"`
	nvidiasRuntime = `"/usr/bin/nvidia-container-runtime"`
)

var recent = containerd.Version{2, 4, 0}

func TestTheHandlerInheritsWhatAppliesToAnyRuntime(t *testing.T) {
	for _, c := range []struct {
		name, shim string
		config     settings
		expected   containerd.Handler
	}{
		{name: "a shim outside the usual folders is named", shim: "/opt/shim", expected: containerd.Handler{"runtime_path": `"/opt/shim"`}},
		{name: "annotations are inherited", config: settings{"runtimes runc pod_annotations": `["a"]`}, expected: containerd.Handler{"pod_annotations": `["a"]`}},
		{name: "another OCI runtime is inherited", config: settings{"runtimes runc options BinaryName": `"crun"`}, expected: containerd.Handler{"options BinaryName": `"crun"`}},
		{name: "NVIDIA's runtime is not inherited", config: settings{"runtimes runc options BinaryName": nvidiasRuntime}},
		{name: "the cgroup driver is left to the shim", config: settings{"runtimes runc options SystemdCgroup": "true"}},
		{name: "nothing is inherited from a sandbox", config: settings{"runtimes runc runtime_type": `"io.containerd.kata.v2"`, "runtimes runc snapshotter": `"a"`}},
		{name: "a replaced handler keeps its own settings, and names the shim",
			config: settings{
				"runtimes runc pod_annotations": `["a"]`, "runtimes nvidia runtime_type": runcType,
				"runtimes nvidia privileged_without_host_devices": "true", "runtimes nvidia options BinaryName": nvidiasRuntime,
			},
			expected: containerd.Handler{"privileged_without_host_devices": "true", "runtime_path": `"/usr/bin/shim"`}},
	} {
		t.Run(c.name, func(t *testing.T) {
			expected := containerd.Handler{"runtime_type": `"io.containerd.nvidia.v2"`}
			maps.Copy(expected, c.expected)
			d := design{base: effectiveWith(c.config), shim: cmp.Or(c.shim, "/usr/bin/shim"), defaultHandler: "runc"}
			require.Equal(t, expected, d.newHandler(handlerName))
		})
	}
}

func TestTheHandlerKeepsOurTypeUnlessKubeletWouldNotice(t *testing.T) {
	systemd := settings{"runtimes runc options SystemdCgroup": "true"}
	with := func(more settings) settings {
		maps.Copy(more, systemd)
		return more
	}
	spare := with(settings{"runtimes crun runtime_type": runcType, "runtimes crun options SystemdCgroup": "false"})
	options := with(settings{"runtimes runc options NoPivotRoot": "true"})
	for _, c := range []struct {
		name                   string
		config                 settings
		version                containerd.Version
		isDefault, hasRuncType bool
	}{
		{name: "a further handler changes nothing", config: spare, version: recent},
		{name: "as the default, it lets runc answer", config: systemd, version: recent, isDefault: true},
		{name: "as the default, it must not let a spare handler answer", config: spare, version: recent, isDefault: true, hasRuncType: true},
		{name: "containerd 1.7 tells kubelet nothing", config: spare, version: containerd.Version{1, 7, 0}, isDefault: true},
		{name: "containerd 2.2.6 would deny user namespaces", config: systemd, version: containerd.Version{2, 2, 6}, isDefault: true, hasRuncType: true},
		{name: "containerd 2.2.7 allows them", config: systemd, version: containerd.Version{2, 2, 7}, isDefault: true},
		{name: "containerd 2.3.3 denies them again", config: systemd, version: containerd.Version{2, 3, 3}, isDefault: true, hasRuncType: true},
		{name: "options would break user namespaces", config: options, version: recent, isDefault: true, hasRuncType: true},
		{name: "containerd 1.6 would drop the options", config: options, version: containerd.Version{1, 6, 38}, hasRuncType: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			d := design{base: effectiveWith(c.config), version: c.version, shim: "/usr/bin/" + containerd.ShimName, defaultHandler: "runc"}
			if c.isDefault {
				d.defaultHandler = handlerName
			}
			best := d.forms(handlers{handlerName: d.newHandler(handlerName)})[0]
			require.Equal(t, c.hasRuncType, best[handlerName].HasRuncType())
			require.True(t, best[handlerName].RunsOurShim())
			require.NoError(t, containerd.SameForKubelet(c.version, d.base, d.base.With(best, d.defaultHandler)))
		})
	}
}

func TestAnAdditionPassesOnlyIfNothingElseChanges(t *testing.T) {
	for _, c := range []struct {
		name, key, value, complaint string
		makeDefault                 bool
	}{
		{name: "containerd may fill in a default", key: "runtimes nvidia sandboxer", value: `"podsandbox"`},
		{name: "the default may change when asked", key: defaultKey, value: `"nvidia"`, makeDefault: true},
		{name: "the default must change when asked", key: defaultKey, value: `"runc"`, makeDefault: true, complaint: "would be runc"},
		{name: "the default must not change unasked", key: defaultKey, value: `"nvidia"`, complaint: "would be nvidia"},
		{name: "another file must not override ours", key: "runtimes nvidia runtime_type", value: `"theirs"`, complaint: "runtime_type"},
		{name: "an old option must not remain", key: "runtimes nvidia options BinaryName", value: `"theirs"`, complaint: "options.BinaryName"},
		{name: "another handler must not change", key: "runtimes nvidia-cdi runtime_type", value: `"a"`, complaint: "nvidia-cdi.runtime_type would change too"},
	} {
		t.Run(c.name, func(t *testing.T) {
			after := map[string]string{"runtimes nvidia runtime_type": `"ours"`}
			after[c.key] = c.value
			err := testAddition(c.makeDefault).check(containerd.Version{1, 7, 0}, effectiveWith(nil), effectiveWith(after))
			if c.complaint == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.complaint)
			}
		})
	}
}

func TestTheHandlerGoesIntoTheBestFileFirst(t *testing.T) {
	const imports = "imports = ['conf.d/*.toml']\n"
	for _, c := range []struct {
		name, main string
		host       containerd.Host
		isVersion1 bool
		expected   []string
	}{
		{name: "without imports there is only the main file", expected: []string{"config.toml"}},
		{name: "a drop-in comes first", main: imports, expected: []string{"conf.d/99-nvshim.toml", "config.toml", "conf.d/b.toml", "conf.d/a.toml"}},
		{name: "containerd 1.x gets no drop-in", main: imports, isVersion1: true, expected: []string{"config.toml", "conf.d/b.toml", "conf.d/a.toml"}},
		{name: "a drop-in must match the pattern", main: "imports = ['conf.d/a*']", expected: []string{"config.toml", "conf.d/a.toml"}},
		{name: "k3s gets a template", main: "version = 2", host: containerd.Host{Generator: containerd.GoTemplate}, expected: []string{"config.toml.tmpl"}},
		{name: "version 3 has its own template", main: "version = 3", host: containerd.Host{Generator: containerd.GoTemplate}, expected: []string{"config-v3.toml.tmpl"}},
		{name: "a file that is generated elsewhere leaves only its imports", main: imports, host: containerd.Host{Generator: containerd.Remote},
			expected: []string{"conf.d/99-nvshim.toml", "conf.d/b.toml", "conf.d/a.toml"}},
		{name: "a host's folder of drop-ins needs no import", host: containerd.Host{Generator: containerd.DropIns, Source: "conf.d"}, isVersion1: true,
			expected: []string{"conf.d/99-nvshim.toml", "conf.d/b.toml", "conf.d/a.toml"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			require.NoError(t, os.Mkdir("conf.d", 0o700))
			for _, path := range []string{"config.toml", "conf.d/a.toml", "conf.d/b.toml"} {
				require.NoError(t, os.WriteFile(path, []byte(c.main), 0o600))
			}
			daemon := containerd.Daemon{Config: "config.toml", Host: c.host}
			version := recent
			if c.isVersion1 {
				version = containerd.Version{1, 7, 0}
			}
			require.Equal(t, c.expected, target{daemon: daemon, main: &c.main, version: version}.candidateFiles())
		})
	}
}

func TestANewFileGetsTheVersionOfTheMainFile(t *testing.T) {
	for _, c := range []struct {
		name, start string
		target      target
	}{
		{"a drop-in has the main file's version", "version = 2\n", target{main: new("version = 2")}},
		{"a drop-in has no version if the main file has none", "", target{main: new("")}},
		{"a main file for containerd 1.x has version 2", "version = 2\n", target{version: containerd.Version{1, 7, 0}}},
		{"a main file for containerd 2.x has version 3", "version = 3\n", target{version: recent}},
	} {
		t.Run(c.name, func(t *testing.T) {
			require.Equal(t, expand(c.start+handlerBlock), *c.target.edited(contents{}, "new.toml", testAddition(false))["new.toml"])
		})
	}
}

func TestATemplateRendersTheHandlerOnlyIfK3sAddsNone(t *testing.T) {
	const base = `{{ template "base" . }}`
	for _, c := range []struct {
		name     string
		original *string
	}{
		{"a new template includes the base", nil},
		{"a template may lack its last line end", new(base)},
		{"a template may have CRLF", new(base + "\r\n")},
		{"a template may end in an action that trims white space", new(`{{ template "base" . -}}` + "\n")},
	} {
		t.Run(c.name, func(t *testing.T) {
			const path = "config.toml.tmpl"
			edited := *target{}.edited(contents{path: c.original}, path, testAddition(false))[path]
			parsed, err := template.New("").Parse(`{{ define "base" }}version = 2` + "\n{{ end }}" + edited)
			require.NoError(t, err)
			type runtimes map[string]struct{ BinaryName string }
			render := func(found runtimes) string {
				var output strings.Builder
				require.NoError(t, parsed.Execute(&output, struct{ ExtraRuntimes runtimes }{found}))
				require.Equal(t, "version = 2", strings.TrimSpace(unmark(output.String())))
				return output.String()
			}
			require.Equal(t, settingsOf(expand("version = 2\n"+handlerBlock)), settingsOf(render(nil)))
			require.Equal(t, settingsOf("version = 2"), settingsOf(render(runtimes{"nvidia": {"theirs"}})))
		})
	}
}
