package install

import (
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

func TestTheHandlerCopiesWhatAppliesToAnyRuntime(t *testing.T) {
	type settings = map[string]string
	for _, c := range []struct {
		name, shim string
		config     settings
		expected   containerd.Handler
	}{
		{"a shim outside the usual folders is named", "/opt/shim", nil, containerd.Handler{"runtime_path": `"/opt/shim"`}},
		{"annotations are copied", "/usr/bin/shim", settings{"runtimes runc pod_annotations": `["a"]`}, containerd.Handler{"pod_annotations": `["a"]`}},
		{"another OCI runtime is copied", "/usr/bin/shim", settings{"runtimes runc options BinaryName": `"crun"`}, containerd.Handler{"options BinaryName": `"crun"`}},
		{"NVIDIA's runtime is not copied", "/usr/bin/shim", settings{"runtimes runc options BinaryName": `"/usr/bin/nvidia-container-runtime"`}, nil},
		{"nothing is copied from a sandbox", "/usr/bin/shim", settings{"runtimes runc runtime_type": `"io.containerd.kata.v2"`, "runtimes runc snapshotter": `"a"`}, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			expected := containerd.Handler{"runtime_type": `"io.containerd.nvidia.v2"`}
			maps.Copy(expected, c.expected)
			require.Equal(t, expected, newHandler(effectiveWith(c.config), c.shim))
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
			err := testAddition(c.makeDefault).check(effectiveWith(nil), effectiveWith(after))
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
		name, main, distribution string
		isVersion1               bool
		expected                 []string
	}{
		{name: "without imports there is only the main file", expected: []string{"config.toml"}},
		{name: "a drop-in comes first", main: imports, expected: []string{"conf.d/99-nvshim.toml", "config.toml", "conf.d/b.toml", "conf.d/a.toml"}},
		{name: "containerd 1.x gets no drop-in", main: imports, isVersion1: true, expected: []string{"config.toml", "conf.d/b.toml", "conf.d/a.toml"}},
		{name: "a drop-in must match the pattern", main: "imports = ['conf.d/a*']", expected: []string{"config.toml", "conf.d/a.toml"}},
		{name: "k3s gets a template", main: "version = 2", distribution: "k3s", expected: []string{"config.toml.tmpl"}},
		{name: "version 3 has its own template", main: "version = 3", distribution: "rke2", expected: []string{"config-v3.toml.tmpl"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			require.NoError(t, os.Mkdir("conf.d", 0o700))
			for _, path := range []string{"config.toml", "conf.d/a.toml", "conf.d/b.toml"} {
				require.NoError(t, os.WriteFile(path, []byte(c.main), 0o600))
			}
			daemon := containerd.Daemon{Config: "config.toml", Distribution: c.distribution}
			require.Equal(t, c.expected, target{daemon: daemon, main: &c.main, isVersion1: c.isVersion1}.candidateFiles())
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
		{"a main file for containerd 1.x has version 2", "version = 2\n", target{isVersion1: true}},
		{"a main file for containerd 2.x has version 3", "version = 3\n", target{}},
	} {
		t.Run(c.name, func(t *testing.T) {
			require.Equal(t, expand(c.start+handlerBlock), c.target.edited("new.toml", nil, testAddition(false)))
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
			edited := target{}.edited("config.toml.tmpl", c.original, testAddition(false))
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
