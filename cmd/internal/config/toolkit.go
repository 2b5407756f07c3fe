package config

import (
	"bytes"
	"errors"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"nvshim/gpu"
	"nvshim/internal/problem"
)

// ToolkitPath is the config file of NVIDIA's container toolkit.
const ToolkitPath = "/etc/nvidia-container-runtime/config.toml"

const ownFileRemedy = "correct it, or write " + Path + ", which takes its place"

// toolkitFile has the keys of NVIDIA's file that mean something here.
type toolkitFile struct {
	AcceptEnv      bool   `toml:"accept-nvidia-visible-devices-envvar-when-unprivileged"`
	AcceptMounts   bool   `toml:"accept-nvidia-visible-devices-as-volume-mounts"`
	DisableRequire bool   `toml:"disable-require"`
	SwarmResource  string `toml:"swarm-resource"`
	Capabilities   string `toml:"supported-driver-capabilities"`
	CLI            struct {
		Root        string `toml:"root"`
		LoadModules bool   `toml:"load-kmods"`
	} `toml:"nvidia-container-cli"`
	Runtime struct {
		Mode  string `toml:"mode"`
		Modes struct {
			Legacy struct {
				CompatMode string `toml:"cuda-compat-mode"`
			} `toml:"legacy"`
		} `toml:"modes"`
	} `toml:"nvidia-container-runtime"`
	Features struct {
		NoCompat          bool `toml:"disable-cuda-compat-lib-hook"`
		NoChannelCreation bool `toml:"disable-imex-channel-creation"`
		IgnoreChannels    bool `toml:"ignore-imex-channel-requests"`
		NoGroups          bool `toml:"no-additional-gids-for-device-nodes"`
	} `toml:"features"`
}

// parseToolkit fails on a file that it cannot read in full, since the unread part
// may hold a restriction.
func parseToolkit(text []byte) (gpu.Settings, error) {
	theirs := toolkitFile{AcceptEnv: true}
	theirs.CLI.LoadModules = true
	if err := toml.Unmarshal(text, &theirs); err != nil {
		line := 1
		if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ = bad.Position()
		}
		return gpu.Settings{}, problem.Causef("line %d: %.100q is not a valid setting", line, lineText(text, line)).Remedyf(ownFileRemedy)
	}
	settings, badKey := theirs.translate().settings()
	if badKey != "" {
		theirKey := map[string]string{"driver_root": "root", "swarm_variables": "swarm-resource", "allowed_capabilities": "supported-driver-capabilities"}[badKey]
		return gpu.Settings{}, problem.Causef("bad value for %s", theirKey).Remedyf(ownFileRemedy)
	}
	return settings, nil
}

func (t toolkitFile) translate() file {
	f := defaults()
	f.DriverRoot, f.LoadModules = t.CLI.Root, t.CLI.LoadModules
	f.AcceptEnvWhenUnprivileged, f.AcceptVolumeMounts = t.AcceptEnv, t.AcceptMounts
	f.SwarmVariables, f.AllowedCapabilities = commaList(t.SwarmResource), commaList(t.Capabilities)
	f.CUDACompat, f.DeviceGroups = !t.Features.NoCompat, !t.Features.NoGroups
	// Only that mode heeds capabilities and requirements.
	if t.Runtime.Mode == "legacy" {
		f.StrictCapabilities, f.Requirements = true, "enforce"
		f.CUDACompat = f.CUDACompat && t.Runtime.Modes.Legacy.CompatMode != "disabled"
	}
	if t.DisableRequire {
		f.Requirements = "ignore"
	}
	switch {
	case t.Features.IgnoreChannels:
		f.IMEXChannels = "ignore"
	case t.Features.NoChannelCreation || t.Runtime.Mode != "legacy":
		f.IMEXChannels = "existing"
	}
	return f
}

// endsRestriction reports whether our file, by being silent on it, lifts a
// restriction that NVIDIA's has.
func endsRestriction(ours []byte, toolkitPath string) bool {
	if bytes.Contains(ours, []byte("accept_env_when_unprivileged")) {
		return false
	}
	theirs, _ := readIfPresent(toolkitPath)
	if theirs == nil {
		return false
	}
	text, _ := utf8Text(theirs)
	settings, _ := parseToolkit(text)
	return settings.Request.IgnoreUnprivilegedEnv
}

// commaList returns nil for an empty list, which leaves the default in place.
func commaList(list string) []string {
	if items := strings.Fields(strings.ReplaceAll(list, ",", " ")); len(items) > 0 {
		return items
	}
	return nil
}
