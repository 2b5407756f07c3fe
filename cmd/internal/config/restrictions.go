package config

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"nvshim/gpu"
	"nvshim/internal/problem"
)

// These keys, in our file and in NVIDIA's, decide who can get a GPU at all.
const (
	acceptEnvKey        = "accept_env_when_unprivileged"
	toolkitAcceptEnvKey = "accept-nvidia-visible-devices-envvar-when-unprivileged"
)

// checkRestrictions warns of each restriction in NVIDIA's file whose key our file does not
// set. Our file takes the place of NVIDIA's, so only the restriction on who can get a GPU is
// applied to f.
func (f *file) checkRestrictions(ours assignmentList, path, toolkitPath string) ([]problem.Problem, error) {
	_, text, err := readFirst(toolkitPath)
	unreadable := err != nil
	toolkit, decodeErr := decodeToolkit(text)
	if decodeErr != nil {
		err = fmt.Errorf("%s, %w", toolkitPath, decodeErr)
	}
	if err != nil {
		missed := problem.Causef("%s, so a restriction in NVIDIA's settings may be missed", problem.Of(err).Cause)
		if !ours.has(acceptEnvKey) && (unreadable || mayRestrictEnv(text)) {
			return nil, missed.Remedyf("correct or remove %s, or set %s in %s", toolkitPath, acceptEnvKey, path)
		}
		return []problem.Problem{missed.Remedyf("correct or remove %s", toolkitPath)}, nil
	}

	describe := func(key string) string {
		return fmt.Sprintf("the restriction %s (%s, line %d)", key, toolkitPath, assignments(text).lineOf(key))
	}
	var warnings []problem.Problem
	if !toolkit.AcceptEnv && !ours.has(acceptEnvKey) {
		f.AcceptEnvWhenUnprivileged = false
		warnings = append(warnings, problem.Causef("%s stays in force, because %s does not set %s", describe(toolkitAcceptEnvKey), path, acceptEnvKey).
			Remedyf("to lift it, write %s = true there; to keep it without this warning, write false", acceptEnvKey))
	}
	for _, r := range toolkit.restrictions(withoutEmpty(decodeRuntimes(text))) {
		if r.isSet && !ours.has(r.ourKey) {
			warnings = append(warnings, problem.Causef("%s is not applied, because %s takes the place of that file", describe(r.toolkitKey), path).
				Remedyf("to apply it, write %s = %s there; any other value of that key also ends this warning", r.ourKey, r.ourValue))
		}
	}
	return warnings, nil
}

// mayRestrictEnv searches a file that cannot be decoded. A line that names the key outside a
// comment counts, unless it clearly sets the key to true.
func mayRestrictEnv(text []byte) bool {
	lines := regexp.MustCompile(`(?im)(?:^|\r)[^#\r\n]*`+toolkitAcceptEnvKey+`(\s*=\s*true\b)?`).FindAllSubmatch(text, -1)
	return slices.ContainsFunc(lines, func(groups [][]byte) bool { return groups[1] == nil })
}

// restriction is a key by which NVIDIA's file can allow less than our defaults do.
type restriction struct {
	toolkitKey string
	isSet      bool
	// ourKey and ourValue say the same in our file.
	ourKey, ourValue string
}

// restrictions lists the restrictions that only cause a warning once our file exists. The list
// includes those that NVIDIA's file does not set.
func (t toolkitFile) restrictions(runtimes []string) []restriction {
	f := t.translate()
	var allowed gpu.Settings
	limitsCapabilities := f.AllowedCapabilities != nil && (allowed.AllowCapabilities(t.Capabilities) != nil || allowed.Grant.DeniedCapabilities != 0)
	otherRuntime := len(runtimes) > 0 && !slices.Contains([]string{"runc", "crun", "docker-runc"}, filepath.Base(runtimes[0]))
	list := func(items []string) string { return `["` + strings.Join(items, `", "`) + `"]` }
	return []restriction{
		{"supported-driver-capabilities", limitsCapabilities, "allowed_capabilities", list(f.AllowedCapabilities)},
		{"nvidia-container-cli.load-kmods", !f.LoadModules, "load_modules", "false"},
		{"nvidia-container-runtime.runtimes", otherRuntime, "runtimes", list(runtimes)},
		{"nvidia-container-runtime.mode", f.StrictCapabilities, "strict_capabilities", "true"},
		{"nvidia-container-runtime.mode", f.Requirements == "enforce", "requirements", `"enforce"`},
		{"nvidia-container-runtime.modes.legacy.cuda-compat-mode", !f.CUDACompat && !t.Features.NoCompat, "cuda_compat", "false"},
		{"features.disable-cuda-compat-lib-hook", t.Features.NoCompat, "cuda_compat", "false"},
		{"features.no-additional-gids-for-device-nodes", t.Features.NoGroups, "device_groups", "false"},
		{"features.disable-imex-channel-creation", t.Features.NoChannelCreation && !t.Features.IgnoreChannels, "imex_channels", `"existing"`},
		{"features.ignore-imex-channel-requests", t.Features.IgnoreChannels, "imex_channels", `"ignore"`},
	}
}
