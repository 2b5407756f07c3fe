package config

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	restrictsEnv   = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
	legacy         = "[nvidia-container-runtime]\nmode = \"legacy\"\n"
	noLegacyCompat = "[nvidia-container-runtime.modes.legacy]\ncuda-compat-mode = \"disabled\"\n"

	// stockValues has the keys that we read, as the toolkit's packages set them.
	stockValues = `#accept-nvidia-visible-devices-envvar-when-unprivileged = true
disable-require = false
supported-driver-capabilities = "compat32,compute,display,graphics,ngx,utility,video"
#swarm-resource = "DOCKER_RESOURCE_GPU"
[nvidia-container-cli]
load-kmods = true
[nvidia-container-runtime]
mode = "auto"
runtimes = ["docker-runc", "runc", "crun"]
[nvidia-container-runtime.modes.legacy]
cuda-compat-mode = "ldconfig"
`
)

// toolkitCases pair a file of NVIDIA's with the file of ours that means the same.
var toolkitCases = []struct {
	name, nvidia, ours string
	isRestriction      bool
}{
	{"the values of the stock file", stockValues, "", false},
	{"no runtimes", "[nvidia-container-runtime]\nruntimes = []", "", false},
	{"an empty item in runtimes", "[nvidia-container-runtime]\nruntimes = [\"\", \"/usr/bin/runc\"]", "", false},
	{"runtimes that only the wrapper would refuse", "[nvidia-container-runtime]\nruntimes = \"runc\"", "", false},
	{"volume mounts", "accept-nvidia-visible-devices-as-volume-mounts = true", "accept_volume_mounts = true", false},
	{"swarm variables", `swarm-resource = "A, B"`, `swarm_variables = ["A", "B"]`, false},
	{"a driver root", "[nvidia-container-cli]\nroot = \"/driver/\"", `driver_root = "/driver"`, false},
	{"no requirements", "disable-require = true", `requirements = "ignore"`, false},
	{"a key of legacy mode in another mode", noLegacyCompat, "", false},
	{"legacy mode", legacy, "strict_capabilities = true\nrequirements = \"enforce\"", true},
	{"legacy mode without forward compatibility", legacy + noLegacyCompat, "strict_capabilities = true\nrequirements = \"enforce\"\ncuda_compat = false", true},
	{"another runtime", "[nvidia-container-runtime]\nruntimes = [\"runsc\", \"runc\"]", `runtimes = ["runsc", "runc"]`, true},
	{"some capabilities", `supported-driver-capabilities = "utility,video"`, `allowed_capabilities = ["utility", "video"]`, true},
	{"no module loading", "[nvidia-container-cli]\nload-kmods = false", "load_modules = false", true},
	{"no IMEX channels", "[features]\nignore-imex-channel-requests = true", `imex_channels = "ignore"`, true},
	{"no new IMEX channels", "[features]\ndisable-imex-channel-creation = true", `imex_channels = "existing"`, true},
	{"both IMEX restrictions", "[features]\nignore-imex-channel-requests = true\ndisable-imex-channel-creation = true", `imex_channels = "ignore"`, true},
	{"no forward compatibility", "features.disable-cuda-compat-lib-hook = true", "cuda_compat = false", true},
	{"no groups", "features.no-additional-gids-for-device-nodes = true", "device_groups = false", true},
}

func TestNVIDIAsFileIsReadWhileOursIsMissing(t *testing.T) {
	for _, c := range toolkitCases {
		t.Run(c.name, func(t *testing.T) {
			// Only NVIDIA's legacy mode creates IMEX channels.
			if !strings.Contains(c.ours, "imex") && !strings.Contains(c.nvidia, legacy) {
				c.ours += "\nimex_channels = \"existing\""
			}
			require.Equal(t, mustLoad(t, c.ours, absent), mustLoad(t, absent, c.nvidia))
		})
	}
}

func TestBesideOurFileNVIDIAsRestrictionsOnlyCauseWarnings(t *testing.T) {
	for _, c := range toolkitCases {
		t.Run(c.name, func(t *testing.T) {
			settings := mustLoad(t, "", c.nvidia)
			var advice []string
			for _, found := range regexp.MustCompile(`write (.*) there`).FindAllStringSubmatch(strings.Join(settings.Warnings, "\n"), -1) {
				advice = append(advice, found[1])
			}
			if c.isRestriction {
				require.Equal(t, c.ours, strings.Join(advice, "\n"))
				require.Equal(t, mustLoad(t, c.ours, absent), mustLoad(t, c.ours, c.nvidia), "the advice ends the warning")
				settings.Warnings = nil
			}
			require.Equal(t, defaultSettings(), settings)
		})
	}
	t.Run("legacy mode without requirements", func(t *testing.T) {
		require.Empty(t, mustLoad(t, "strict_capabilities = false", "disable-require = true\n"+legacy).Warnings)
	})
}

func TestNVIDIAsRestrictionOnVariablesStaysInForceUntilOurFileSetsTheKey(t *testing.T) {
	const restricts = "accept_env_when_unprivileged = false"
	nvidia := "\ufeff" + strings.ReplaceAll(restrictsEnv, "\n", "\r\n")
	require.True(t, mustLoad(t, absent, nvidia).Request.IgnoreUnprivilegedEnv)

	carried := mustLoad(t, "# "+restricts, nvidia)
	require.Regexp(t, "nvidia.toml, line 1.* stays in force", carried.Warnings)
	carried.Warnings = nil
	require.Equal(t, mustLoad(t, restricts, absent), carried)
	require.Equal(t, carried, mustLoad(t, restricts, nvidia))
	require.Equal(t, defaultSettings(), mustLoad(t, "accept_env_when_unprivileged = true", nvidia))
}

func TestAMistakeInNVIDIAsFileIsAnErrorWhileOursIsMissing(t *testing.T) {
	for _, c := range []struct{ name, nvidia, message string }{
		{"a wrong type", "\naccept-nvidia-visible-devices-envvar-when-unprivileged = \"false\"", `nvidia.toml, line 2: "accept-nvidia`},
		{"bad syntax", "[features", "nvidia.toml, line 1"},
		{"a no-break space", "disable-require =\u00a0true", "line 1: a no-break space is not valid TOML: type an ordinary space"},
		{"old line ends", "# Ours.\rdisable-require = true", "line 1: a carriage return without a line feed"},
		{"a bad value", "[nvidia-container-cli]\nroot = \"driver\"", "nvidia.toml, line 2: bad value for nvidia-container-cli.root"},
	} {
		t.Run(c.name, func(t *testing.T) { require.Contains(t, refusal(t, absent, c.nvidia), c.message) })
	}
	t.Run("the remedy leads to no second error", func(t *testing.T) {
		nvidia := "not TOML\n" + restrictsEnv
		require.Contains(t, refusal(t, absent, nvidia), "set accept_env_when_unprivileged")
		mustLoad(t, "accept_env_when_unprivileged = false", nvidia)
	})
}

func TestBesideOurFileAMistakeInNVIDIAsIsAnErrorOnlyIfItMayHideTheRestrictionOnVariables(t *testing.T) {
	const broken, decided = "not TOML\n", "accept_env_when_unprivileged = true"
	allowsEnv := strings.Replace(restrictsEnv, "false", "true # Why.", 1)
	for _, c := range []struct {
		name, ours, nvidia string
		isError            bool
	}{
		{"the restriction after the mistake", "", broken + restrictsEnv, true},
		{"a mistake in the restriction", "", strings.Replace(restrictsEnv, "false", "no", 1), true},
		{"a later line that contradicts the restriction", "", restrictsEnv + "A" + allowsEnv[1:], true},
		{"a comment that ends in a carriage return alone", "", "# Ours.\r" + restrictsEnv, true},
		{"a dangling link", "", danglingLink, true},
		{"UTF-16", "", "\xff\xfe#\x00", true},
		{"the restriction where our file decides", decided, broken + restrictsEnv, false},
		{"a dangling link where our file decides", decided, danglingLink, false},
		{"the restriction in a comment", "", broken + "#" + restrictsEnv, false},
		{"the value that restricts nothing", "", broken + allowsEnv, false},
		{"another restriction", "", broken + "[nvidia-container-cli]\nload-kmods = false", false},
		{"an unknown capability", "", `supported-driver-capabilities = "cuda"`, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.isError {
				require.Regexp(t, "nvidia.toml.* set accept_env_when_unprivileged in ours.toml", refusal(t, c.ours, c.nvidia))
				return
			}
			settings := mustLoad(t, c.ours, c.nvidia)
			require.Len(t, settings.Warnings, 1)
			require.Contains(t, settings.Warnings[0], "nvidia.toml")
			settings.Warnings = nil
			require.Equal(t, defaultSettings(), settings)
		})
	}
}
