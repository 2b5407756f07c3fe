package config

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheDefaultRuntimesNeverReplaceTheOperatorsChoice(t *testing.T) {
	const nvidia = "[nvidia-container-runtime]\nruntimes = [\"youki\"]"
	defaults, crun := []string{"runc", "crun"}, []string{"crun"}
	for _, c := range []struct {
		name, ours, nvidia string
		expected           []string
		// mistake is in the error, if one is expected.
		mistake string
	}{
		{"no file means the defaults", absent, absent, defaults, ""},
		{"NVIDIA's file is read while ours is missing", absent, nvidia, []string{"youki"}, ""},
		{"an empty item in NVIDIA's list is skipped", absent, `nvidia-container-runtime = {runtimes = ["", "crun"]}`, crun, ""},
		{"an empty list in NVIDIA's file means the defaults", absent, "[nvidia-container-runtime]\nruntimes = []", defaults, ""},
		{"our file replaces NVIDIA's", "", nvidia, defaults, ""},
		{"a mistake in a file that names none means the defaults", "probe_timout = 1\n# runtimes = [\"crun\"]", absent, defaults, ""},
		{"a path is not taken for the key", "search_paths = [\"/opt/runtimes/lib\"]\nprobe_timeout = 1m", absent, defaults, ""},
		{"the list survives a later mistake", "probe_timout = 1\nruntimes = [\"crun\"]\nnot TOML", nvidia, crun, ""},
		{"the list survives an earlier mistake", "not TOML\nruntimes = [\n\"crun\",\n]\n", absent, crun, ""},
		{"the list survives an earlier mistake in NVIDIA's file", absent, "not TOML\n" + nvidia, []string{"youki"}, ""},
		{"the list survives a comment that ends in a carriage return alone", "# Ours.\rruntimes = [\"crun\"]", absent, crun, ""},
		{"a mistyped key is an error", "\nruntime = [\"crun\"]", absent, defaults, "ours.toml, line 2"},
		{"a string is an error", `runtimes = "crun"`, absent, defaults, "ours.toml, line 1"},
		{"a string for a quoted key is an error", `"runtimes" = "crun"`, absent, defaults, "ours.toml, line 1"},
		{"a string in NVIDIA's file is an error", absent, "[nvidia-container-runtime]\nruntimes = \"crun\"", defaults, "nvidia.toml, line 2"},
		{"a number in NVIDIA's list is an error", absent, "[nvidia-container-runtime]\nruntimes = [1, \"crun\"]", defaults, "nvidia.toml, line 2"},
		{"an unfinished list is an error", `runtimes = ["crun",`, absent, defaults, "ours.toml, line 1"},
		{"an empty list is an error", `runtimes = []`, absent, defaults, "ours.toml, line 1"},
		{"a bad item is an error, but the others are returned", `runtimes = ["crun", ""]`, absent, crun, "ours.toml, line 1"},
		{"a second list is an error", "runtimes = [\"crun\"]\nruntimes = [\"runc\"]", absent, crun, "ours.toml, line 2"},
		{"an unreadable file is an error", danglingLink, absent, defaults, "cannot read the settings"},
	} {
		t.Run(c.name, func(t *testing.T) {
			writeFiles(t, c.ours, c.nvidia)
			runtimes, err := loadRuntimes("ours.toml", "nvidia.toml")
			require.Equal(t, c.expected, runtimes)
			if c.mistake == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.mistake)
			}
		})
	}
}
