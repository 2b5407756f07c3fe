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
)

func loadText(t *testing.T, text string) (gpu.Settings, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("config.toml", []byte(text), 0o600))
	return load("config.toml", "absent.toml")
}

func defaultSettings() gpu.Settings {
	settings := gpu.Settings{ProbeTimeout: time.Minute, KubeletDir: gpu.DefaultKubeletDir}
	settings.Request.TrustedNamespaces = gpu.DefaultTrustedNamespaces()
	return settings
}

func TestNoFileMeansTheDefaults(t *testing.T) {
	absent := t.TempDir() + "/absent.toml"
	settings, err := load(absent, absent)
	require.NoError(t, err)
	require.Equal(t, defaultSettings(), settings)

	_, err = load(t.TempDir(), absent)
	require.ErrorContains(t, err, "is a directory")
	require.NoError(t, os.Symlink("nowhere", absent))
	_, err = load(absent, absent)
	require.ErrorContains(t, err, "cannot read the settings")
}

func TestSettingsReadTheSameAsWindowsSavesThem(t *testing.T) {
	const text = "# mine\nversion = 1\nprobe_timeout = \"90s\"\nsearch_paths = [\n  \"/opt/a\",\n]\n"
	for _, variant := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")} {
		settings, err := loadText(t, variant)
		require.NoError(t, err)
		expected := defaultSettings()
		expected.ProbeTimeout, expected.SearchPaths = 90*time.Second, []string{"/opt/a"}
		require.Equal(t, expected, settings)
	}
}

func TestErrorsNameFileLineAndKey(t *testing.T) {
	const duration = `bad value for probe_timeout: set it to a positive duration in quotes, such as "90s"`
	for line, message := range map[string]string{
		`probe_timout = "1s"`:             `unknown key "probe_timout": use probe_timeout`,
		`[probe]`:                         `unknown key "probe"`,
		`probe_timeout = 30`:              duration,
		`probe_timeout = "30"`:            duration,
		`probe_timeout = "-1s"`:           duration,
		`probe_timeout = 30s`:             `probe_timeout`,
		`probe_timeout = "1s`:             `probe_timeout`,
		`search_paths = "/opt"`:           `bad value for search_paths`,
		`search_paths = ["opt"]`:          `bad value for search_paths`,
		`search_paths = ["/", 1]`:         `bad value for search_paths`,
		`search_paths.x = 1`:              `bad value for search_paths`,
		`driver_root = "run"`:             `bad value for driver_root`,
		`requirements = "strict"`:         `bad value for requirements: set it to "warn", "enforce" or "ignore"`,
		`imex_channels = true`:            `bad value for imex_channels`,
		`sockets = ["x"]`:                 `bad value for sockets`,
		`allowed_capabilities = ["cuda"]`: `bad value for allowed_capabilities`,
		`accept_volume_mounts = "false"`:  `bad value for accept_volume_mounts: set it to true or false`,
		"version = 2\nnew = 1":            `bad value for version`,
		`version = 2`:                     `bad value for version: set it to 1`,
	} {
		_, err := loadText(t, "# probe_timeout, search_paths, version\n\n"+line+"\n")
		require.ErrorContains(t, err, "config.toml, line 3: ", line)
		require.ErrorContains(t, err, message, line)
		require.NotContains(t, err.Error(), "\n")
	}

	_, err := loadText(t, "version = 1\nversion = 1\n")
	require.Regexp(t, `line 2: "version = 1" .*already defined`, err)
}

func TestTheToolkitsFileIsHonouredOnlyInPlaceOfOurs(t *testing.T) {
	for theirs, ours := range map[string]string{
		"disable-require = false\n#swarm-resource = \"X\"\n[nvidia-container-runtime]\nmode = \"auto\"\nruntimes = [\"runc\"]": "",
		`supported-driver-capabilities = "compat32,compute,display,graphics,ngx,utility,video"`:                                "",
		"\ufeffaccept-nvidia-visible-devices-envvar-when-unprivileged = false\r\n":                                             "accept_env_when_unprivileged = false",
		"accept-nvidia-visible-devices-as-volume-mounts = true":                                                                "accept_volume_mounts = true",
		`swarm-resource = "A, B"`:                                         `swarm_variables = ["A", "B"]`,
		`supported-driver-capabilities = "utility"`:                       `allowed_capabilities = ["utility"]`,
		"[nvidia-container-cli]\nroot = \"/driver/\"\nload-kmods = false": "driver_root = \"/driver\"\nload_modules = false",
		"[nvidia-container-runtime]\nmode = \"legacy\"":                   "strict_capabilities = true\nrequirements = \"enforce\"",
		"disable-require = true":                                          `requirements = "ignore"`,
		"[features]\nignore-imex-channel-requests = true":                 `imex_channels = "ignore"`,
		"[features]\ndisable-imex-channel-creation = true":                `imex_channels = "existing"`,
		"features.disable-cuda-compat-lib-hook = true":                    "cuda_compat = false",
		"features.no-additional-gids-for-device-nodes = true":             "device_groups = false",
	} {
		// Only the legacy mode creates channels.
		if !strings.Contains(ours, "imex") && !strings.Contains(theirs, "legacy") {
			ours += "\nimex_channels = \"existing\""
		}
		expected, err := loadText(t, ours)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile("toolkit.toml", []byte(theirs), 0o600))
		settings, err := load("absent.toml", "toolkit.toml")
		require.NoError(t, err, theirs)
		require.Equal(t, expected, settings, theirs)

		require.NoError(t, os.WriteFile("config.toml", nil, 0o600))
		settings, err = load("config.toml", "toolkit.toml")
		require.NoError(t, err)
		defaults := defaultSettings()
		if expected.Request.IgnoreUnprivilegedEnv {
			defaults.Warnings = []string{"toolkit.toml keeps unprivileged containers from naming GPUs, but config.toml replaces it: set accept_env_when_unprivileged there"}
		}
		require.Equal(t, defaults, settings)
	}
}

func TestAToolkitFileThatCannotBeReadInFullIsAnError(t *testing.T) {
	for text, message := range map[string]string{
		"\naccept-nvidia-visible-devices-envvar-when-unprivileged = \"false\"": "line 2: \"accept-nvidia",
		"[features": "line 1",
		"[nvidia-container-cli]\nroot = \"driver\"": "bad value for root",
	} {
		_, err := parseToolkit([]byte(text))
		require.ErrorContains(t, err, message)
	}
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
	require.ElementsMatch(t, slices.Collect(maps.Keys(expected())), keys)
	require.Len(t, keys, reflect.TypeFor[file]().NumField())

	documented, err := parse([]byte(text.String()))
	require.NoError(t, err)
	actual, err := parse(nil)
	require.NoError(t, err)
	require.Empty(t, cmp.Diff(actual, documented, cmpopts.EquateEmpty()))
}

func TestARestrictionThatOurFileEndsIsPointedOut(t *testing.T) {
	t.Chdir(t.TempDir())
	warnings := func() string {
		settings, err := load("ours", "theirs")
		require.NoError(t, err)
		return strings.Join(settings.Warnings, "\n")
	}
	require.NoError(t, os.WriteFile("theirs", []byte("accept-nvidia-visible-devices-envvar-when-unprivileged = false"), 0o600))
	require.Empty(t, warnings())
	require.NoError(t, os.WriteFile("ours", nil, 0o600))
	require.Contains(t, warnings(), "set accept_env_when_unprivileged there")
	require.NoError(t, os.WriteFile("ours", []byte("accept_env_when_unprivileged = true"), 0o600))
	require.Empty(t, warnings())
}

func TestTheRuntimesSurviveAMistakeInAnotherKey(t *testing.T) {
	t.Chdir(t.TempDir())
	require.Equal(t, []string{"runc", "crun"}, runtimes("ours", "theirs"))
	require.NoError(t, os.WriteFile("theirs", []byte("[nvidia-container-runtime]\nruntimes = [\"youki\"]"), 0o600))
	require.Equal(t, []string{"youki"}, runtimes("ours", "theirs"))
	require.NoError(t, os.WriteFile("ours", []byte("probe_timout = 1\nruntimes = [\"crun\"]\nnot TOML"), 0o600))
	require.Equal(t, []string{"crun"}, runtimes("ours", "theirs"))
}
