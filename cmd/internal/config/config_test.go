package config

import (
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/stretchr/testify/require"

	"nvshim/gpu"
	"nvshim/internal/problem"
)

// These stand in for the text of a file that has none.
const (
	absent       = "<absent>"
	folder       = "<folder>"
	danglingLink = "<dangling link>"
)

// writeFiles creates ours.toml and nvidia.toml in a new working directory.
func writeFiles(t *testing.T, ours, nvidia string) {
	t.Helper()
	t.Chdir(t.TempDir())
	for path, text := range map[string]string{"ours.toml": ours, "nvidia.toml": nvidia} {
		switch text {
		case absent:
		case folder:
			require.NoError(t, os.Mkdir(path, 0o700))
		case danglingLink:
			require.NoError(t, os.Symlink("nowhere", path))
		default:
			require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		}
	}
}

func loadFiles(t *testing.T, ours, nvidia string) (gpu.Settings, error) {
	t.Helper()
	writeFiles(t, ours, nvidia)
	result, err := read("ours.toml", "nvidia.toml", "operator.toml")
	return result.Settings, err
}

func mustLoad(t *testing.T, ours, nvidia string) gpu.Settings {
	t.Helper()
	settings, err := loadFiles(t, ours, nvidia)
	require.NoError(t, err)
	return settings
}

// refusal returns the error's text, which must be one line with a remedy.
func refusal(t *testing.T, ours, nvidia string) string {
	t.Helper()
	_, err := loadFiles(t, ours, nvidia)
	require.Error(t, err)
	require.NotEmpty(t, problem.Of(err).Remedy, err)
	require.NotContains(t, err.Error(), "\n")
	return err.Error()
}

func defaultSettings() gpu.Settings {
	settings := gpu.Settings{ProbeTimeout: time.Minute, KubeletDir: gpu.DefaultKubeletDir}
	settings.Request.TrustedNamespaces = gpu.DefaultTrustedNamespaces()
	return settings
}

func TestOnlyAMissingFileMeansTheDefaults(t *testing.T) {
	require.Equal(t, defaultSettings(), mustLoad(t, absent, absent))
	require.Contains(t, refusal(t, folder, absent), "is a directory")
	require.Contains(t, refusal(t, danglingLink, absent), "cannot read the settings")
	require.Contains(t, refusal(t, absent, danglingLink), "cannot read the settings")
}

func TestSettingsReadTheSameAsWindowsSavesThem(t *testing.T) {
	const text = "# mine\nversion = 1\nprobe_timeout = \"90s\"\nsearch_paths = [\n  \"/opt/a\",\n]\n"
	expected := defaultSettings()
	expected.ProbeTimeout, expected.SearchPaths = 90*time.Second, []string{"/opt/a"}
	require.Equal(t, expected, mustLoad(t, text, absent))
	require.Equal(t, expected, mustLoad(t, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"), absent))
	require.Equal(t, "ours.toml, line 1: the file is UTF-16: save it as UTF-8", refusal(t, "\xff\xfe#\x00", absent))
}

func TestErrorsNameFileLineAndKey(t *testing.T) {
	const duration = `bad value for probe_timeout: set it to a positive duration in quotes, such as "90s"`
	for _, c := range []struct{ name, line, message string }{
		{"a mistyped key gets a suggestion", `probe_timout = "1s"`, `unknown key "probe_timout": use probe_timeout`},
		{"a table is unknown", `[probe]`, `unknown key "probe"`},
		{"a duration is not a number", `probe_timeout = 30`, duration},
		{"a duration needs a unit", `probe_timeout = "30"`, duration},
		{"a duration is positive", `probe_timeout = "-1s"`, duration},
		{"a duration needs quotes", `probe_timeout = 30s`, `probe_timeout`},
		{"a string needs its closing quote", `probe_timeout = "1s`, `probe_timeout`},
		{"a no-break space is named", "version =\u00a01", "a no-break space"},
		{"old line ends are named", "# Ours.\rversion = 1", "a carriage return without a line feed"},
		{"a list is not a string", `search_paths = "/opt"`, `bad value for search_paths`},
		{"a list holds only strings", `search_paths = ["/", 1]`, `bad value for search_paths`},
		{"a list is not a table", `search_paths.x = 1`, `bad value for search_paths`},
		{"search paths are absolute", `search_paths = ["opt"]`, `bad value for search_paths`},
		{"the driver root is absolute", `driver_root = "run"`, `bad value for driver_root`},
		{"a path does not end in a space", `kubelet_dir = "/var/lib/kubelet/device-plugins "`, `bad value for kubelet_dir`},
		{"a choice lists its values", `requirements = "strict"`, `bad value for requirements: set it to "warn", "enforce" or "ignore"`},
		{"a choice is not a boolean", `imex_channels = true`, `bad value for imex_channels`},
		{"a socket must be known", `sockets = ["x"]`, `bad value for sockets`},
		{"a capability must be known", `allowed_capabilities = ["cuda"]`, `bad value for allowed_capabilities`},
		{"a boolean has no quotes", `accept_volume_mounts = "false"`, `bad value for accept_volume_mounts: set it to true or false`},
		{"a newer format is refused", `version = 2`, `bad value for version: set it to 1`},
		{"a newer format is the cause of its unknown keys", "version = 2\nnew = 1", `bad value for version`},
		{"a key in another case is found", `Driver_Root = "run"`, `bad value for driver_root`},

		{"two namespaces do not share quotes", `trusted_namespaces = ["a, b"]`, `bad value for trusted_namespaces`},
		{"a space does not separate namespaces", `trusted_namespaces = ["a b"]`, `bad value for trusted_namespaces`},
		{"a namespace is in lower case", `trusted_namespaces = ["Monitoring"]`, `bad value for trusted_namespaces`},
		{"a pattern belongs in trusted_pods", `trusted_namespaces = ["team-*"]`, `trusted_pods`},
		{"two pods do not share quotes", `trusted_pods = ["a/b, c"]`, `bad value for trusted_pods`},
		{"a pod needs its namespace", `trusted_pods = ["dcgm-exporter-*"]`, `bad value for trusted_pods`},
		{"a pod's namespace is not empty", `trusted_pods = ["/b"]`, `bad value for trusted_pods`},
		{"a pod has no container part", `trusted_pods = ["a/b/c"]`, `bad value for trusted_pods`},
		{"a pod's pattern is well formed", `trusted_pods = ["a/b*[0-9"]`, `bad value for trusted_pods`},
		{"a pod's pattern is not a regular expression", `trusted_pods = ["a/b-.*"]`, `bad value for trusted_pods`},
		{"a pod's pattern has no anchor", `trusted_pods = ["monitoring/^dcgm"]`, `bad value for trusted_pods`},
		{"a pod's pattern has no stray bracket", `trusted_pods = ["a/b]"]`, `bad value for trusted_pods`},
		{"a pod's namespace has no dot", `trusted_pods = ["a.b/c"]`, `bad value for trusted_pods`},
		{"two folders do not share quotes", `search_paths = ["/opt/a, /opt/b"]`, `bad value for search_paths`},
		{"a colon does not separate folders", `search_paths = ["/opt/a:/opt/b"]`, `bad value for search_paths`},
		{"two runtimes do not share quotes", `runtimes = ["runc,crun"]`, `bad value for runtimes`},
		{"two runtimes' paths do not share quotes", `runtimes = ["/bin/runc /bin/crun"]`, `bad value for runtimes`},
		{"two variables do not share quotes", `swarm_variables = ["A;B"]`, `bad value for swarm_variables`},
		{"two sockets do not share quotes", `sockets = ["mps, persistenced"]`, `bad value for sockets`},
	} {
		t.Run(c.name, func(t *testing.T) {
			message := refusal(t, "# probe_timeout, search_paths, version\n\n"+c.line+"\n", absent)
			require.Contains(t, message, "ours.toml, line 3: ")
			require.Contains(t, message, c.message)
		})
	}
}

func TestAKeyThatIsSetTwiceIsRefused(t *testing.T) {
	for _, c := range []struct{ name, ours, nvidia, message string }{
		{"in the same case", "version = 1\nversion = 1\n", absent, `ours.toml, line 2: "version = 1" .*already defined`},
		{"in another case", "trust_pod_env = false\n\nTrust_Pod_Env = true", absent, `ours.toml, line 3: .*"Trust_Pod_Env" .* line 1`},
		{"with lists that differ in a later line", "sockets = [\n]\nSOCKETS = [\n'mps']", absent, `ours.toml, line 3: .*"SOCKETS" .* line 1`},
		{"in NVIDIA's file", absent, "[nvidia-container-cli]\nload-kmods = false\n[NVIDIA-container-cli]\nload-kmods = true", `nvidia.toml, line 4: .* line 2`},
		{"in an inline table", absent, "nvidia-container-cli = {load-kmods = false, LOAD-KMODS = true}", `nvidia.toml, line 1: .*LOAD-KMODS`},
	} {
		t.Run(c.name, func(t *testing.T) { require.Regexp(t, c.message, refusal(t, c.ours, c.nvidia)) })
	}
}

func TestUnusualSpellingsWithOneMeaningAreUnderstood(t *testing.T) {
	for _, c := range []struct{ name, unusual, usual string }{
		{"a key in another case", "Load_Modules = false", "load_modules = false"},
		{"a key in two cases with one value", "load_modules = false # Why.\nLOAD_MODULES=false", "load_modules = false"},
		{"capabilities that share quotes", `allowed_capabilities = ["compute, utility"]`, `allowed_capabilities = ["compute", "utility"]`},
	} {
		t.Run(c.name, func(t *testing.T) { require.Equal(t, mustLoad(t, c.usual, absent), mustLoad(t, c.unusual, absent)) })
	}
	t.Run("an empty namespace trusts nobody", func(t *testing.T) {
		require.False(t, mustLoad(t, `trusted_namespaces = [""]`, absent).Request.Trusts("kube-system", "a"))
	})
	t.Run("a folder that exists may look like two", func(t *testing.T) {
		path := t.TempDir() + "/a, /b"
		require.NoError(t, os.MkdirAll(path, 0o700))
		require.Equal(t, []string{path}, mustLoad(t, "search_paths = ['"+path+"']", absent).SearchPaths)
	})
	t.Run("a missing folder may have a space or a colon in its name", func(t *testing.T) {
		require.Equal(t, []string{"/my driver/550:1"}, mustLoad(t, "search_paths = ['/my driver/550:1']", absent).SearchPaths)
	})
}

func TestTrustedPodsAddToTheDefaultNamespaces(t *testing.T) {
	policy := mustLoad(t, `trusted_pods = ["monitoring/dcgm-exporter-*", "team-[^b-z]/agent.v?"]`, absent).Request
	require.True(t, policy.Trusts("monitoring", "dcgm-exporter-x7k2p"))
	require.True(t, policy.Trusts("team-a", "agent.v2"))
	require.True(t, policy.Trusts("kube-system", "nvshim-device-plugin-x7k2p"))
	require.False(t, policy.Trusts("monitoring", "notebook"))
	require.False(t, policy.Trusts("default", "dcgm-exporter-x7k2p"))
}

func TestTheManualHasEveryKeyWithItsDefault(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/configuration.md")
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(manual), "\n## Settings")
	section, _, _ = strings.Cut(section, "\n### ")
	var keys []string
	var text strings.Builder
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\| `(.*?)` \\|").FindAllStringSubmatch(section, -1) {
		keys = append(keys, row[1])
		text.WriteString(row[1] + " = " + row[2] + "\n")
	}
	require.ElementsMatch(t, slices.Collect(maps.Keys(expectedValues())), keys)
	require.Len(t, keys, reflect.TypeFor[file]().NumField())

	require.Empty(t, cmp.Diff(defaultSettings(), mustLoad(t, text.String(), absent), cmpopts.EquateEmpty()))
}

func TestCheckFileJudgesOneFile(t *testing.T) {
	path := t.TempDir() + "/ours.toml"
	require.NoError(t, CheckFile(path), "a missing file is valid")
	require.NoError(t, os.WriteFile(path, []byte("load_modules = false\n"), 0o600))
	require.NoError(t, CheckFile(path))
	require.NoError(t, os.WriteFile(path, []byte("\nload_module = false\n"), 0o600))
	require.ErrorContains(t, CheckFile(path), `ours.toml, line 2: unknown key "load_module"`)
}
