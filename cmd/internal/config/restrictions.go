package config

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"nvshim/gpu"
	"nvshim/internal/problem"
)

// These keys, in our file and in NVIDIA's, decide who can get a GPU at all.
const (
	acceptEnvKey        = "accept_env_when_unprivileged"
	toolkitAcceptEnvKey = "accept-nvidia-visible-devices-envvar-when-unprivileged"
)

// readRestricting reads a file of NVIDIA's that lies beside ours. If it cannot, it returns a file
// without restrictions and a warning, or an error if the restriction on who can get a GPU may be lost.
func readRestricting(ours assignmentList, path, toolkitPath string) (toolkitFile, []byte, []problem.Problem, error) {
	_, text, err := readFirst(toolkitPath)
	unreadable := err != nil
	toolkit, decodeErr := decodeToolkit(text)
	if decodeErr != nil {
		err = fmt.Errorf("%s, %w", toolkitPath, decodeErr)
	}
	if err == nil {
		return toolkit, text, nil, nil
	}
	missed := problem.Causef("%s, so a restriction in NVIDIA's settings may be missed", problem.Of(err).Cause)
	if !ours.has(acceptEnvKey) && (unreadable || mayRestrictEnv(text)) {
		return toolkitFile{}, nil, nil, missed.Remedyf("correct or remove %s, or set %s in %s", toolkitPath, acceptEnvKey, path)
	}
	toolkit, _ = decodeToolkit(nil)
	return toolkit, nil, []problem.Problem{missed.Remedyf("correct or remove %s", toolkitPath)}, nil
}

// checkRestrictions warns of each restriction in NVIDIA's file whose key our file does not
// set. Our file takes the place of NVIDIA's, so only the restriction on who can get a GPU is
// applied to f.
func (f *file) checkRestrictions(ours assignmentList, path, toolkitPath string, isOperators bool) ([]problem.Problem, error) {
	toolkit, text, warnings, err := readRestricting(ours, path, toolkitPath)
	if err != nil {
		return nil, err
	}
	describe := func(key string) string {
		return fmt.Sprintf("the restriction %s (%s, line %d)", key, toolkitPath, assignments(text).lineOf(key))
	}
	if !toolkit.AcceptEnv && !ours.has(acceptEnvKey) {
		f.AcceptEnvWhenUnprivileged = false
		stays := "stays in force"
		if isOperators {
			stays += " for as long as GPU Operator keeps that file"
		}
		warnings = append(warnings, problem.Causef("%s %s, because %s does not set %s", describe(toolkitAcceptEnvKey), stays, path, acceptEnvKey).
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

// warnOfDeletion warns of the restrictions that only GPU Operator's file holds, while ours is missing.
func warnOfDeletion(text []byte, operatorPath, path string) []problem.Problem {
	toolkit, _ := decodeToolkit(text)
	var lines []string
	for _, r := range toolkit.setRestrictions(text) {
		lines = append(lines, r.ourKey+" = "+r.ourValue)
	}
	if lines == nil {
		return nil
	}
	return []problem.Problem{problem.Causef("the restrictions in %s last only as long as GPU Operator keeps that file", operatorPath).
		Remedyf("to keep them, write %s in %s", strings.Join(lines, " and "), path)}
}

// restrict takes from other each setting that allows less than f's does.
func (f *file) restrict(other file) {
	f.AcceptEnvWhenUnprivileged = f.AcceptEnvWhenUnprivileged && other.AcceptEnvWhenUnprivileged
	f.AcceptVolumeMounts = f.AcceptVolumeMounts && other.AcceptVolumeMounts
	f.SwarmVariables = slices.DeleteFunc(slices.Clone(f.SwarmVariables), func(name string) bool { return !slices.Contains(other.SwarmVariables, name) })
	f.LoadModules = f.LoadModules && other.LoadModules
	f.StrictCapabilities = f.StrictCapabilities || other.StrictCapabilities
	f.CUDACompat, f.DeviceGroups = f.CUDACompat && other.CUDACompat, f.DeviceGroups && other.DeviceGroups
	if other.Requirements == "enforce" {
		f.Requirements = other.Requirements
	}
	if other.IMEXChannels == "ignore" || f.IMEXChannels == "create" {
		f.IMEXChannels = other.IMEXChannels
	}
	allowsAll := func(list []string) bool {
		return list == nil || slices.ContainsFunc(list, func(name string) bool { return strings.EqualFold(name, "all") })
	}
	if allowsAll(f.AllowedCapabilities) {
		f.AllowedCapabilities = other.AllowedCapabilities
	} else if !allowsAll(other.AllowedCapabilities) {
		f.AllowedCapabilities = slices.DeleteFunc(slices.Clone(f.AllowedCapabilities), func(name string) bool {
			return !slices.ContainsFunc(other.AllowedCapabilities, func(allowed string) bool { return strings.EqualFold(name, allowed) })
		})
	}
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

// setRestrictions lists all the restrictions that the file sets. text is the file's.
func (t toolkitFile) setRestrictions(text []byte) []restriction {
	onVariables := restriction{toolkitAcceptEnvKey, !t.AcceptEnv, acceptEnvKey, "false"}
	all := append([]restriction{onVariables}, t.restrictions(withoutEmpty(decodeRuntimes(text)))...)
	return slices.DeleteFunc(all, func(r restriction) bool { return !r.isSet })
}

// restrictions lists the restrictions that only cause a warning once our file exists. The list
// includes those that NVIDIA's file does not set.
func (t toolkitFile) restrictions(runtimes []string) []restriction {
	f := t.translate()
	var allowed gpu.Settings
	limitsCapabilities := f.AllowedCapabilities != nil && (allowed.AllowCapabilities(t.Capabilities) != nil || allowed.Grant.DeniedCapabilities != 0)
	otherRuntime := len(runtimes) > 0 && !slices.Contains([]string{"runc", "crun", "docker-runc"}, filepath.Base(runtimes[0]))
	return []restriction{
		{"supported-driver-capabilities", limitsCapabilities, "allowed_capabilities", tomlList(f.AllowedCapabilities)},
		{"nvidia-container-cli.load-kmods", !f.LoadModules, "load_modules", "false"},
		{"nvidia-container-runtime.runtimes", otherRuntime, "runtimes", tomlList(runtimes)},
		{"nvidia-container-runtime.mode", f.StrictCapabilities, "strict_capabilities", "true"},
		{"nvidia-container-runtime.mode", f.Requirements == "enforce", "requirements", `"enforce"`},
		{"nvidia-container-runtime.modes.legacy.cuda-compat-mode", !f.CUDACompat && !t.Features.NoCompat, "cuda_compat", "false"},
		{"features.disable-cuda-compat-lib-hook", t.Features.NoCompat, "cuda_compat", "false"},
		{"features.no-additional-gids-for-device-nodes", t.Features.NoGroups, "device_groups", "false"},
		{"features.disable-imex-channel-creation", t.Features.NoChannelCreation && !t.Features.IgnoreChannels, "imex_channels", `"existing"`},
		{"features.ignore-imex-channel-requests", t.Features.IgnoreChannels, "imex_channels", `"ignore"`},
	}
}

func tomlList(items []string) string {
	quoted := make([]string, len(items))
	for i, item := range items {
		quoted[i] = strconv.Quote(item)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}
