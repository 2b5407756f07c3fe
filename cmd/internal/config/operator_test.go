package config

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu"
)

func loadWithOperators(t *testing.T, ours, nvidia, operators string) gpu.Settings {
	t.Helper()
	writeFiles(t, ours, nvidia)
	require.NoError(t, os.WriteFile("operator.toml", []byte(operators), 0o600))
	result, err := read("ours.toml", "nvidia.toml", "operator.toml")
	require.NoError(t, err)
	return result.Settings
}

func TestGPUOperatorsFileIsReadLikeTheToolkitsAndWarnsThatItWillGo(t *testing.T) {
	for _, c := range toolkitCases {
		t.Run(c.name, func(t *testing.T) {
			settings := loadWithOperators(t, absent, absent, c.nvidia)
			if c.isRestriction {
				require.Len(t, settings.Warnings, 1)
				require.Contains(t, settings.Warnings[0], "write "+strings.ReplaceAll(c.ours, "\n", " and ")+" in ours.toml")
				settings.Warnings = nil
			}
			require.Equal(t, mustLoad(t, absent, c.nvidia), settings)
		})
	}
	t.Run("beside our file, the restriction on variables stays in force", func(t *testing.T) {
		settings := loadWithOperators(t, "", stockValues, restrictsEnv)
		require.True(t, settings.Request.IgnoreUnprivilegedEnv)
		require.Regexp(t, "operator.toml, line 1.* as long as GPU Operator keeps", settings.Warnings)
	})
}

func TestOfTwoFilesOfNVIDIAsTheStricterCounts(t *testing.T) {
	const mounts = "accept-nvidia-visible-devices-as-volume-mounts = true\n"
	for _, c := range []struct{ name, one, other, ours string }{
		{"variables", restrictsEnv, stockValues, "accept_env_when_unprivileged = false"},
		{"mounts that one accepts", mounts, "", ""},
		{"mounts that both accept", mounts, mounts, "accept_volume_mounts = true"},
		{"swarm variables", `swarm-resource = "A,B"`, `swarm-resource = "B,C"`, `swarm_variables = ["B"]`},
		{"capabilities", `supported-driver-capabilities = "compute,video"`, `supported-driver-capabilities = "Video,ngx"`, `allowed_capabilities = ["video"]`},
		{"capabilities beside all", `supported-driver-capabilities = "all"`, `supported-driver-capabilities = "ngx"`, `allowed_capabilities = ["ngx"]`},
		{"no common capability", `supported-driver-capabilities = "compute"`, `supported-driver-capabilities = "ngx"`, `allowed_capabilities = []`},
		{"legacy mode", legacy, "", "strict_capabilities = true\nrequirements = \"enforce\""},
	} {
		t.Run(c.name, func(t *testing.T) {
			for _, settings := range []gpu.Settings{loadWithOperators(t, absent, c.one, c.other), loadWithOperators(t, absent, c.other, c.one)} {
				settings.Warnings = nil
				require.Equal(t, mustLoad(t, c.ours+"\nimex_channels = \"existing\"", absent), settings)
			}
		})
	}
}

func TestCompleteAddsNVIDIAsRestrictions(t *testing.T) {
	for _, c := range toolkitCases {
		t.Run(c.name, func(t *testing.T) {
			writeFiles(t, absent, c.nvidia)
			text, err := complete("version = 1", "ours.toml", "nvidia.toml")
			require.NoError(t, err)
			if !c.isRestriction {
				require.Equal(t, "version = 1", text)
				return
			}
			require.Equal(t, mustLoad(t, c.ours, absent), mustLoad(t, text, c.nvidia), "they apply without a warning")
		})
	}
}

func TestCompleteKeepsARestrictionUntilSomebodyLiftsIt(t *testing.T) {
	const carried = "accept_env_when_unprivileged = false # Carried over from nvidia.toml\n"
	for _, c := range []struct{ name, text, present, nvidia, expected string }{
		{"it is added", "", absent, restrictsEnv, carried},
		{"it is added once", "", carried, restrictsEnv, carried},
		{"it outlasts NVIDIA's file", "", carried, absent, carried},
		{"NVIDIA's file lifts it", "", carried, stockValues, ""},
		{"our key lifts it", "accept_env_when_unprivileged = true\n", carried, absent, "accept_env_when_unprivileged = true\n"},
		{"a line of an earlier text is not kept", "", "load_modules = false\n", absent, ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			writeFiles(t, c.present, c.nvidia)
			text, err := complete(c.text, "ours.toml", "nvidia.toml")
			require.NoError(t, err)
			require.Equal(t, c.expected, text)
		})
	}
	t.Run("two files give the stricter value", func(t *testing.T) {
		writeFiles(t, absent, "supported-driver-capabilities = \"compute,video\"\nfeatures.ignore-imex-channel-requests = true")
		require.NoError(t, os.WriteFile("operator.toml", []byte("supported-driver-capabilities = \"video,ngx\"\nfeatures.disable-imex-channel-creation = true"), 0o600))
		text, err := complete("", "ours.toml", "nvidia.toml", "operator.toml")
		require.NoError(t, err)
		require.Equal(t, mustLoad(t, "allowed_capabilities = [\"video\"]\nimex_channels = \"ignore\"", absent), mustLoad(t, text, absent))
	})
}

func TestCompleteRefusesWhatWouldGiveBadOrLaxSettings(t *testing.T) {
	for _, c := range []struct{ name, text, nvidia, message string }{
		{"a mistyped key", "trusted_pod = []", absent, `the settings, line 1: unknown key "trusted_pod"`},
		{"a mistake that may hide the restriction", "", "not TOML\n" + restrictsEnv, "a restriction in NVIDIA's settings may be missed"},
		{"an unknown capability", "", `supported-driver-capabilities = "cuda"`, `from nvidia.toml", line 1: bad value for allowed_capabilities`},
	} {
		t.Run(c.name, func(t *testing.T) {
			writeFiles(t, absent, c.nvidia)
			_, err := complete(c.text, "ours.toml", "nvidia.toml")
			require.ErrorContains(t, err, c.message)
		})
	}
}
