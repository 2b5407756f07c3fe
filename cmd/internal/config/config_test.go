package config

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/gpu"
)

func loadText(t *testing.T, text string) (gpu.Settings, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("config.toml", []byte(text), 0o600))
	return load("config.toml")
}

func TestNoFileMeansTheDefaults(t *testing.T) {
	settings, err := load(t.TempDir() + "/absent.toml")
	require.NoError(t, err)
	require.Zero(t, settings)

	_, err = load(t.TempDir())
	require.ErrorContains(t, err, "is a directory")
}

func TestSettingsReadTheSameAsWindowsSavesThem(t *testing.T) {
	const text = "# mine\nversion = 1\nprobe_timeout = \"90s\"\nsearch_paths = [\n  \"/opt/a\",\n]\n"
	for _, variant := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")} {
		settings, err := loadText(t, variant)
		require.NoError(t, err)
		require.Equal(t, gpu.Settings{ProbeTimeout: 90 * time.Second, SearchPaths: []string{"/opt/a"}}, settings)
	}
}

func TestErrorsNameFileLineAndKey(t *testing.T) {
	const duration = `bad value for probe_timeout: set it to a positive duration in quotes, such as "90s"`
	for line, message := range map[string]string{
		`probe_timout = "1s"`:     `unknown key "probe_timout": use probe_timeout, search_paths, version`,
		`[probe]`:                 `unknown key "probe"`,
		`probe_timeout = 30`:      duration,
		`probe_timeout = "30"`:    duration,
		`probe_timeout = "-1s"`:   duration,
		`probe_timeout = 30s`:     `probe_timeout`,
		`probe_timeout = "1s`:     `probe_timeout`,
		`search_paths = "/opt"`:   `bad value for search_paths`,
		`search_paths = ["opt"]`:  `bad value for search_paths`,
		`search_paths = ["/", 1]`: `bad value for search_paths`,
		`search_paths.x = 1`:      `bad value for search_paths`,
		"version = 2\nnew = 1":    `bad value for version`,
		`version = 2`:             `bad value for version: set it to 1`,
	} {
		_, err := loadText(t, "# probe_timeout, search_paths, version\n\n"+line+"\n")
		require.ErrorContains(t, err, "config.toml, line 3: ", line)
		require.ErrorContains(t, err, message, line)
		require.NotContains(t, err.Error(), "\n")
	}

	_, err := loadText(t, "version = 1\nversion = 1\n")
	require.Regexp(t, `line 2: "version = 1" .*already defined`, err)
}

func TestEveryKeyIsDocumented(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/configuration.md")
	require.NoError(t, err)
	for key := range expected() {
		require.Contains(t, string(manual), "| `"+key+"` |")
	}
}
