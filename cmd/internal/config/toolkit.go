package config

import (
	"errors"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"nvshim/internal/problem"
)

const (
	// ToolkitPath is the config file of NVIDIA's container toolkit.
	ToolkitPath = "/etc/nvidia-container-runtime/config.toml"
	// OperatorPath is that of the toolkit which GPU Operator installs. It lasts only as long as that toolkit.
	OperatorPath = "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml"
)

const toolkitRemedy = "correct it, or write " + Path + ", which takes its place, and set " + acceptEnvKey + " there"

// toolkitFile has the keys of NVIDIA's file that have an equivalent in ours, except for
// runtimes. Only nvshim-runc needs that key, so a mistake in it must not stop the shim.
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

// decodeToolkit fails on a file that it cannot read in full, because the unread part may
// hold a restriction.
func decodeToolkit(text []byte) (toolkitFile, error) {
	t := toolkitFile{AcceptEnv: true}
	t.CLI.LoadModules = true
	err := toml.Unmarshal(text, &t)
	if err == nil {
		return t, assignments(text).checkConflicts()
	}
	line := 1
	bad, ok := errors.AsType[*toml.DecodeError](err)
	if ok {
		line, _ = bad.Position()
	}
	return t, badLine(text, line, "is not a valid setting", toolkitRemedy)
}

// parseToolkit is parseOwn for NVIDIA's file.
func parseToolkit(text []byte) (file, error) {
	t, err := decodeToolkit(text)
	if err != nil {
		return file{}, err
	}
	f := t.translate()
	key := map[string]string{
		"driver_root":          "nvidia-container-cli.root",
		"swarm_variables":      "swarm-resource",
		"allowed_capabilities": "supported-driver-capabilities",
	}[f.badKey()]
	if key != "" {
		return file{}, problem.Causef("line %d: bad value for %s", assignments(text).lineOf(key), key).Remedyf(toolkitRemedy)
	}
	return f, nil
}

// translate returns the equivalent settings in our own format.
func (t toolkitFile) translate() file {
	f := defaults()
	f.DriverRoot, f.LoadModules = t.CLI.Root, t.CLI.LoadModules
	f.AcceptEnvWhenUnprivileged, f.AcceptVolumeMounts = t.AcceptEnv, t.AcceptMounts
	f.SwarmVariables, f.AllowedCapabilities = commaList(t.SwarmResource), commaList(t.Capabilities)
	f.CUDACompat, f.DeviceGroups = !t.Features.NoCompat, !t.Features.NoGroups
	// Only NVIDIA's legacy mode enforces capabilities and requirements, and creates IMEX channels.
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

// commaList returns nil for an empty list, which leaves the default in place.
func commaList(list string) []string {
	items := strings.Fields(strings.ReplaceAll(list, ",", " "))
	if len(items) == 0 {
		return nil
	}
	return items
}
