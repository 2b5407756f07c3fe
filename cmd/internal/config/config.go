// Package config reads the settings file that the shim and nvshim share.
package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/gpu"
	"nvshim/internal/problem"
)

// Path is where the settings live.
const Path = "/etc/containerd-shim-nvidia/config.toml"

const format = 1

// file has a field for each key. A list is nil if its key is absent.
type file struct {
	Version      int      `toml:"version"`
	ProbeTimeout string   `toml:"probe_timeout"`
	DriverRoot   string   `toml:"driver_root"`
	SearchPaths  []string `toml:"search_paths"`
	LoadModules  bool     `toml:"load_modules"`

	AcceptEnvWhenUnprivileged bool     `toml:"accept_env_when_unprivileged"`
	AcceptVolumeMounts        bool     `toml:"accept_volume_mounts"`
	SwarmVariables            []string `toml:"swarm_variables"`

	TrustPodEnv       bool     `toml:"trust_pod_env"`
	TrustedNamespaces []string `toml:"trusted_namespaces"`
	KubeletDir        string   `toml:"kubelet_dir"`

	StrictCapabilities  bool     `toml:"strict_capabilities"`
	AllowedCapabilities []string `toml:"allowed_capabilities"`
	Requirements        string   `toml:"requirements"`

	CUDACompat   bool     `toml:"cuda_compat"`
	DeviceGroups bool     `toml:"device_groups"`
	Sockets      []string `toml:"sockets"`
	IMEXChannels string   `toml:"imex_channels"`

	Runtimes []string `toml:"runtimes"`
}

func defaults() file {
	return file{
		Version: format, ProbeTimeout: "1m", LoadModules: true, AcceptEnvWhenUnprivileged: true,
		Requirements: "warn", CUDACompat: true, DeviceGroups: true, IMEXChannels: "create", KubeletDir: gpu.DefaultKubeletDir,
	}
}

// expected says, for each key, what its value should be.
func expected() map[string]string {
	const boolean = "true or false"
	return map[string]string{
		"version":                      "1, the format that this release reads",
		"probe_timeout":                `a positive duration in quotes, such as "90s"`,
		"driver_root":                  `an absolute folder, such as "/run/nvidia/driver"`,
		"search_paths":                 `a list of absolute folders, such as ["/opt/nvidia/lib"]`,
		"load_modules":                 boolean,
		"accept_env_when_unprivileged": boolean,
		"accept_volume_mounts":         boolean,
		"swarm_variables":              `a list of variables, such as ["DOCKER_RESOURCE_GPU"]`,
		"trust_pod_env":                boolean,
		"trusted_namespaces":           `a list of namespaces, such as ["kube-system"]`,
		"kubelet_dir":                  `an absolute folder, such as "` + gpu.DefaultKubeletDir + `"`,
		"runtimes":                     `a list of programs, such as ["runc", "/usr/bin/crun"]`,
		"strict_capabilities":          boolean,
		"allowed_capabilities":         `a list of some of "compute", "utility", "video", "graphics", "display", "ngx" and "compat32"`,
		"requirements":                 `"warn", "enforce" or "ignore"`,
		"cuda_compat":                  boolean,
		"device_groups":                boolean,
		"sockets":                      `a list of some of "persistenced", "fabricmanager" and "mps"`,
		"imex_channels":                `"create", "existing" or "ignore"`,
	}
}

// Load reads the settings at Path, or else those of NVIDIA's toolkit. Neither
// file means the defaults.
func Load() (gpu.Settings, error) {
	return load(Path, ToolkitPath)
}

func load(path, toolkitPath string) (gpu.Settings, error) {
	source, content, err := readInForce(path, toolkitPath)
	if err != nil {
		return gpu.Settings{}, problem.Causef("cannot read the settings (%w)", err).Remedyf("make it a readable file, or remove it")
	}
	read := parse
	if source != path {
		read = parseToolkit
	}
	var settings gpu.Settings
	text, err := utf8Text(content)
	if err == nil {
		settings, err = read(text)
	}
	if err != nil {
		return gpu.Settings{}, fmt.Errorf("%s, %w", source, err)
	}
	if source == path && content != nil && endsRestriction(content, toolkitPath) {
		settings.Warnings = []string{fmt.Sprintf("%s keeps unprivileged containers from naming GPUs, but %s replaces it: set accept_env_when_unprivileged there", toolkitPath, path)}
	}
	return settings, nil
}

// readInForce reads our file, or NVIDIA's if only that exists. With neither, the
// source is ours and the content nil.
func readInForce(path, toolkitPath string) (source string, content []byte, err error) {
	for _, source := range []string{path, toolkitPath} {
		if content, err := readIfPresent(source); content != nil || err != nil {
			return source, content, err
		}
	}
	return path, nil, nil
}

// readIfPresent returns nil for a missing file. A dangling link is not one: what
// it led to may have held restrictions.
func readIfPresent(path string) ([]byte, error) {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return os.ReadFile(path)
}

func parse(text []byte) (gpu.Settings, error) {
	f, err := decode(text)
	if err != nil {
		return gpu.Settings{}, err
	}
	settings, badKey := f.settings()
	if badKey != "" {
		return gpu.Settings{}, badValue(lineOf(text, badKey), badKey)
	}
	return settings, nil
}

func (f file) settings() (s gpu.Settings, badKey string) {
	check := func(key string, valid bool) {
		if !valid && badKey == "" {
			badKey = key
		}
	}
	var err error
	s.ProbeTimeout, err = time.ParseDuration(f.ProbeTimeout)
	check("probe_timeout", err == nil && s.ProbeTimeout > 0)
	if f.DriverRoot != "" {
		s.DriverRoot = filepath.Clean(f.DriverRoot)
		check("driver_root", filepath.IsAbs(f.DriverRoot))
	}
	s.SearchPaths = f.SearchPaths
	check("search_paths", all(f.SearchPaths, filepath.IsAbs))
	s.NoModuleLoading = !f.LoadModules

	s.Request.IgnoreUnprivilegedEnv = !f.AcceptEnvWhenUnprivileged
	s.Request.AcceptVolumeMounts = f.AcceptVolumeMounts
	s.Request.SwarmVariables = f.SwarmVariables
	check("swarm_variables", all(f.SwarmVariables, func(name string) bool { return name != "" && !strings.ContainsAny(name, "=, ") }))

	s.Request.TrustPodEnv, s.Request.TrustedNamespaces, s.KubeletDir = f.TrustPodEnv, f.TrustedNamespaces, f.KubeletDir
	if f.TrustedNamespaces == nil {
		s.Request.TrustedNamespaces = gpu.DefaultTrustedNamespaces()
	}
	check("kubelet_dir", filepath.IsAbs(f.KubeletDir))
	check("runtimes", f.Runtimes == nil || (len(f.Runtimes) > 0 && !slices.Contains(f.Runtimes, "")))

	s.Grant.StrictCapabilities = f.StrictCapabilities
	if f.AllowedCapabilities != nil {
		check("allowed_capabilities", s.AllowCapabilities(strings.Join(f.AllowedCapabilities, ",")) == nil)
	}
	switch f.Requirements {
	case "warn":
	case "enforce":
		s.Grant.Requirements = gpu.EnforceRequirements
	case "ignore":
		s.Grant.Requirements = gpu.IgnoreRequirements
	default:
		check("requirements", false)
	}

	s.Edits.NoCUDACompat, s.Edits.NoDeviceGroups = !f.CUDACompat, !f.DeviceGroups
	if f.Sockets != nil {
		s.Edits.OmittedSockets = slices.DeleteFunc(gpu.Daemons(), func(daemon string) bool { return slices.Contains(f.Sockets, daemon) })
		check("sockets", all(f.Sockets, func(daemon string) bool { return slices.Contains(gpu.Daemons(), daemon) }))
	}
	switch f.IMEXChannels {
	case "create":
	case "existing":
		s.Edits.IMEX = gpu.ExistingChannels
	case "ignore":
		s.Edits.IMEX = gpu.IgnoreChannels
	default:
		check("imex_channels", false)
	}
	return s, badKey
}

func all(values []string, valid func(string) bool) bool {
	return !slices.ContainsFunc(values, func(value string) bool { return !valid(value) })
}
