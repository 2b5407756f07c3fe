package config

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const restrictsEnv = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"

// toolkitCases pair a file of NVIDIA's with the file of ours that means the same.
var toolkitCases = []struct {
	name, nvidia, ours string
	isRestriction      bool
}{
	{"default values", "disable-require = false\n#swarm-resource = \"X\"\n[nvidia-container-runtime]\nmode = \"auto\"\nruntimes = []", "", false},
	{"all capabilities", `supported-driver-capabilities = "compat32,compute,display,graphics,ngx,utility,video"`, "", false},
	{"volume mounts", "accept-nvidia-visible-devices-as-volume-mounts = true", "accept_volume_mounts = true", false},
	{"swarm variables", `swarm-resource = "A, B"`, `swarm_variables = ["A", "B"]`, false},
	{"a driver root", "[nvidia-container-cli]\nroot = \"/driver/\"", `driver_root = "/driver"`, false},
	{"legacy mode", "[nvidia-container-runtime]\nmode = \"legacy\"", "strict_capabilities = true\nrequirements = \"enforce\"", false},
	{"no requirements", "disable-require = true", `requirements = "ignore"`, false},
	{"no variables when unprivileged", "\ufeff" + strings.ReplaceAll(restrictsEnv, "\n", "\r\n"), "accept_env_when_unprivileged = false", true},
	{"some capabilities", `supported-driver-capabilities = "utility"`, `allowed_capabilities = ["utility"]`, true},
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
			if !strings.Contains(c.ours, "imex") && !strings.Contains(c.nvidia, "legacy") {
				c.ours += "\nimex_channels = \"existing\""
			}
			require.Equal(t, mustLoad(t, c.ours, absent), mustLoad(t, absent, c.nvidia))
		})
	}
}

func TestOnlyNVIDIAsRestrictionsStayInForceBesideOurFile(t *testing.T) {
	for _, c := range toolkitCases {
		t.Run(c.name, func(t *testing.T) {
			if !c.isRestriction {
				require.Equal(t, defaultSettings(), mustLoad(t, "", c.nvidia))
				return
			}
			restricted := mustLoad(t, c.ours, absent)
			require.Equal(t, restricted, mustLoad(t, c.ours, c.nvidia), "setting the key ends the warning")

			for _, ours := range []string{"", "# " + c.ours} {
				carried := mustLoad(t, ours, c.nvidia)
				require.NotEmpty(t, carried.Warnings)
				advice := regexp.MustCompile(`write (.*) there`).FindStringSubmatch(carried.Warnings[0])
				carried.Warnings = nil
				require.Equal(t, restricted, carried)
				require.NotNil(t, advice)
				require.Equal(t, defaultSettings(), mustLoad(t, advice[1], c.nvidia), "the warning's advice lifts the restriction")
			}
		})
	}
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
}

func TestBesideOurFileAMistakeInNVIDIAsIsAnErrorOnlyIfItMayHideARestriction(t *testing.T) {
	const broken, decided = "not TOML\n", "accept_env_when_unprivileged = true"
	for _, c := range []struct{ name, ours, nvidia, missingKey string }{
		{"a restriction after the mistake", "", broken + restrictsEnv, "accept_env_when_unprivileged"},
		{"a mistake in the restriction", "", strings.Replace(restrictsEnv, "false", "no", 1), "accept_env_when_unprivileged"},
		{"a restriction that a later line contradicts", "", restrictsEnv + "A" + strings.Replace(restrictsEnv[1:], "false", "true", 1), "accept_env_when_unprivileged"},
		{"a restriction in a table", decided, broken + "[nvidia-container-cli]\nload-kmods = false", "load_modules"},
		{"an unknown capability", "", `supported-driver-capabilities = "cuda"`, "allowed_capabilities"},
		{"a comment that ends in a carriage return alone", "", "# Ours.\r" + restrictsEnv, "accept_env_when_unprivileged"},
		{"a dangling link", "", danglingLink, "accept_env_when_unprivileged"},
		{"UTF-16", "", "\xff\xfe#\x00", "accept_env_when_unprivileged"},
		{"a restriction that our file decides", decided, broken + restrictsEnv, ""},
		{"a dangling link where our file decides", decided, danglingLink, ""},
		{"a restriction in a comment", "", broken + "#" + restrictsEnv, ""},
		{"values that restrict nothing", "", broken + "[nvidia-container-cli]\nload-kmods = true", ""},
		{"a bad value for another key", "", "[nvidia-container-cli]\nroot = \"driver\"", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.missingKey != "" {
				require.Regexp(t, "nvidia.toml.* set "+c.missingKey+" in ours.toml", refusal(t, c.ours, c.nvidia))
				return
			}
			settings := mustLoad(t, c.ours, c.nvidia)
			require.Equal(t, c.nvidia == danglingLink, len(settings.Warnings) > 0, settings.Warnings)
			settings.Warnings = nil
			require.Equal(t, defaultSettings(), settings)
		})
	}
}
