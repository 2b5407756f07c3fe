package config

import (
	"fmt"
	"strings"

	"nvshim/gpu"
	"nvshim/internal/problem"
)

// acceptEnvKey is the one restriction that decides who can get a GPU at all.
const acceptEnvKey = "accept_env_when_unprivileged"

// restriction is a key by which NVIDIA's file can allow less than our defaults do.
type restriction struct {
	toolkitKey string
	isSet      bool
	// ourKey is the equivalent in our file, and liftedBy the value that allows everything.
	ourKey, liftedBy string
	apply            func(*file)
}

// restrictions lists every restriction, set or not. If two restrictions map to the same key
// in our file, the stricter one comes last.
func (t toolkitFile) restrictions() []restriction {
	capabilities := commaList(t.Capabilities)
	var allowed gpu.Settings
	_ = allowed.AllowCapabilities(strings.Join(capabilities, ","))
	return []restriction{
		{"accept-nvidia-visible-devices-envvar-when-unprivileged", !t.AcceptEnv,
			acceptEnvKey, "true", func(f *file) { f.AcceptEnvWhenUnprivileged = false }},
		{"supported-driver-capabilities", capabilities != nil && allowed.Grant.DeniedCapabilities != 0,
			"allowed_capabilities", `["all"]`, func(f *file) { f.AllowedCapabilities = capabilities }},
		{"nvidia-container-cli.load-kmods", !t.CLI.LoadModules,
			"load_modules", "true", func(f *file) { f.LoadModules = false }},
		{"features.disable-cuda-compat-lib-hook", t.Features.NoCompat,
			"cuda_compat", "true", func(f *file) { f.CUDACompat = false }},
		{"features.no-additional-gids-for-device-nodes", t.Features.NoGroups,
			"device_groups", "true", func(f *file) { f.DeviceGroups = false }},
		{"features.disable-imex-channel-creation", t.Features.NoChannelCreation,
			"imex_channels", `"create"`, func(f *file) { f.IMEXChannels = "existing" }},
		{"features.ignore-imex-channel-requests", t.Features.IgnoreChannels,
			"imex_channels", `"create"`, func(f *file) { f.IMEXChannels = "ignore" }},
	}
}

// keepRestrictions applies each restriction of NVIDIA's file whose key our file does not
// set, and warns about it. Otherwise, writing our file for any reason would lift them all.
func (f *file) keepRestrictions(ours assignmentList, path, toolkitPath string) ([]problem.Problem, error) {
	mayHide := func(key string, err error) problem.Problem {
		return problem.Causef("%s, so a restriction in NVIDIA's settings may be missed", problem.Of(err).Cause).
			Remedyf("correct or remove %s, or set %s in %s", toolkitPath, key, path)
	}
	_, text, err := readFirst(toolkitPath)
	if err != nil && ours.has(acceptEnvKey) {
		return []problem.Problem{mayHide(acceptEnvKey, err).Remedyf("correct or remove %s", toolkitPath)}, nil
	}
	if err != nil {
		return nil, mayHide(acceptEnvKey, err)
	}

	var warnings []problem.Problem
	toolkit, err := decodeToolkit(text)
	for i, r := range toolkit.restrictions() {
		switch {
		case ours.has(r.ourKey):
		case err != nil && mayBeSet(text, i):
			return nil, mayHide(r.ourKey, fmt.Errorf("%s, %w", toolkitPath, err))
		case err == nil && r.isSet:
			r.apply(f)
			where := fmt.Sprintf("%s, line %d", toolkitPath, assignments(text).lineOf(r.toolkitKey))
			if f.badKey() != "" {
				return nil, mayHide(r.ourKey, fmt.Errorf("%s: bad value for %s", where, r.toolkitKey))
			}
			warnings = append(warnings, problem.Causef("the restriction %s (%s) stays in force, because %s does not set %s", r.toolkitKey, where, path, r.ourKey).
				Remedyf("to lift it, write %s = %s there; to keep it without this warning, set that key to the restricted value", r.ourKey, r.liftedBy))
		}
	}
	return warnings, nil
}

// mayBeSet searches a file that cannot be decoded for the restriction with the given
// index. A line that names the key counts, unless it clearly restricts nothing.
func mayBeSet(text []byte, index int) bool {
	key := toolkitFile{}.restrictions()[index].toolkitKey
	name := key[strings.LastIndex(key, ".")+1:]
	for _, line := range uncommentedLines(text) {
		_, rest, found := strings.Cut(strings.ToLower(line), name)
		alone, err := decodeToolkit([]byte(key + rest))
		if found && (err != nil || alone.restrictions()[index].isSet) {
			return true
		}
	}
	return false
}
