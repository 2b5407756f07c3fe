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
		expected           []string // nil for an error
	}{
		{"no file means the defaults", absent, absent, defaults},
		{"NVIDIA's file is read while ours is missing", absent, nvidia, []string{"youki"}},
		{"our file replaces NVIDIA's", "", nvidia, defaults},
		{"a mistake in a file that names none means the defaults", "probe_timout = 1\n# runtimes = [\"crun\"]", absent, defaults},
		{"they survive a later mistake", "probe_timout = 1\nruntimes = [\"crun\"]\nnot TOML", nvidia, crun},
		{"they survive an earlier mistake", "not TOML\nruntimes = [\n\"crun\",\n]\n", absent, crun},
		{"they survive an earlier mistake in NVIDIA's file", absent, "not TOML\n" + nvidia, []string{"youki"}},
		{"a mistyped key is an error", `runtime = ["crun"]`, absent, nil},
		{"they survive a comment that ends in a carriage return alone", "# Ours.\rruntimes = [\"crun\"]", absent, crun},
		{"a string is an error", `runtimes = "crun"`, absent, nil},
		{"an unfinished list is an error", `runtimes = ["crun",`, absent, nil},
		{"an empty list is an error", `runtimes = []`, absent, nil},
		{"two lists are an error", "runtimes = [\"crun\"]\nRuntimes = [\"runc\"]", absent, nil},
		{"an unreadable file is an error", danglingLink, absent, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			writeFiles(t, c.ours, c.nvidia)
			runtimes, err := loadRuntimes("ours.toml", "nvidia.toml")
			require.Equal(t, c.expected, runtimes)
			require.Equal(t, c.expected == nil, err != nil, err)
		})
	}
}
