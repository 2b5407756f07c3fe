package config

import (
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"nvshim/gpu"
)

// format is the value of the version key that this release reads.
const format = 1

// file has a field for each key of our settings file. A list is nil if its key is absent.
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
	TrustedPods       []string `toml:"trusted_pods"`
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

// expectedValues describes the valid values of each key, for error messages.
func expectedValues() map[string]string {
	const boolean, quoted = "true or false", ", each in its own quotes, such as "
	return map[string]string{
		"version":                      "1, the format that this release reads",
		"probe_timeout":                `a positive duration in quotes, such as "90s"`,
		"driver_root":                  `an absolute folder, such as "/run/nvidia/driver"`,
		"search_paths":                 "a list of absolute folders" + quoted + `["/opt/nvidia/lib", "/opt/nvidia/bin"]`,
		"load_modules":                 boolean,
		"accept_env_when_unprivileged": boolean,
		"accept_volume_mounts":         boolean,
		"swarm_variables":              "a list of variables" + quoted + `["DOCKER_RESOURCE_GPU"]`,
		"trust_pod_env":                boolean,
		"trusted_namespaces":           "a list of namespaces" + quoted + `["kube-system", "gpu-operator"] (patterns belong in trusted_pods)`,
		"trusted_pods":                 "a list of namespace/name patterns" + quoted + `["monitoring/dcgm-exporter-*"] (they are not regular expressions)`,
		"kubelet_dir":                  `an absolute folder, such as "` + gpu.DefaultKubeletDir + `"`,
		"runtimes":                     "a list of programs" + quoted + `["runc", "/usr/bin/crun"]`,
		"strict_capabilities":          boolean,
		"allowed_capabilities":         `a list of some of "compute", "utility", "video", "graphics", "display", "ngx" and "compat32"`,
		"requirements":                 `"warn", "enforce" or "ignore"`,
		"cuda_compat":                  boolean,
		"device_groups":                boolean,
		"sockets":                      `a list of some of "persistenced", "fabricmanager" and "mps"`,
		"imex_channels":                `"create", "existing" or "ignore"`,
	}
}

// badKey returns the first key whose value is invalid, or "" if all are valid.
func (f file) badKey() string {
	timeout, timeoutErr := time.ParseDuration(f.ProbeTimeout)
	capabilitiesErr := new(gpu.Settings).AllowCapabilities(strings.Join(f.AllowedCapabilities, ","))
	for _, check := range []struct {
		key   string
		valid bool
	}{
		{"probe_timeout", timeoutErr == nil && timeout > 0},
		{"driver_root", f.DriverRoot == "" || isFolder(f.DriverRoot)},
		{"search_paths", all(f.SearchPaths, isFolder)},
		{"swarm_variables", all(f.SwarmVariables, isName)},
		{"trusted_namespaces", all(f.TrustedNamespaces, isNamespace)},
		{"trusted_pods", all(f.TrustedPods, isPodPattern)},
		{"kubelet_dir", isFolder(f.KubeletDir)},
		{"runtimes", f.Runtimes == nil || areRuntimes(f.Runtimes)},
		{"allowed_capabilities", capabilitiesErr == nil},
		{"requirements", slices.Contains([]string{"warn", "enforce", "ignore"}, f.Requirements)},
		{"sockets", all(f.Sockets, func(daemon string) bool { return slices.Contains(gpu.Daemons(), daemon) })},
		{"imex_channels", slices.Contains([]string{"create", "existing", "ignore"}, f.IMEXChannels)},
	} {
		if !check.valid {
			return check.key
		}
	}
	return ""
}

func all(values []string, valid func(string) bool) bool {
	return !slices.ContainsFunc(values, func(value string) bool { return !valid(value) })
}

// separators are what people put between two items that they write in one string.
const separators = ",;: \t\n"

func isName(name string) bool {
	return name != "" && !strings.ContainsAny(name, separators+"=")
}

func areRuntimes(names []string) bool {
	return len(names) > 0 && all(names, func(name string) bool { return isName(name) || isFolder(name) })
}

// isFolder accepts an absolute path, which need not exist yet. A path that looks like
// several, as "/a:/b" does, or that ends in a separator is accepted only if it exists.
func isFolder(folder string) bool {
	endsInSeparator := func(part string) bool { return strings.TrimRight(part, separators) != part }
	if slices.ContainsFunc(strings.Split(folder, "/"), endsInSeparator) {
		_, err := os.Stat(folder)
		return err == nil && filepath.IsAbs(folder)
	}
	return filepath.IsAbs(folder)
}

// isNamespace accepts the empty string, which matches no pod.
func isNamespace(name string) bool {
	return strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-") == ""
}

// isPodPattern refuses a pattern that could match no pod.
func isPodPattern(pattern string) bool {
	const namespace, name = `([a-z0-9*?-]|\[\^?[a-z0-9-]+\])+`, `([a-z0-9.*?-]|\[\^?[a-z0-9.-]+\])+`
	wellFormed, _ := regexp.MatchString("^"+namespace+"/"+name+"$", pattern)
	_, err := path.Match(pattern, "")
	// A pattern with ".*" was probably meant as a regular expression, and would not match as intended.
	return wellFormed && err == nil && !strings.Contains(pattern, ".*")
}

// settings converts a file that has no bad key.
func (f file) settings() gpu.Settings {
	s := gpu.Settings{SearchPaths: f.SearchPaths, NoModuleLoading: !f.LoadModules, KubeletDir: f.KubeletDir}
	s.ProbeTimeout, _ = time.ParseDuration(f.ProbeTimeout)
	if f.DriverRoot != "" {
		s.DriverRoot = filepath.Clean(f.DriverRoot)
	}

	s.Request.IgnoreUnprivilegedEnv = !f.AcceptEnvWhenUnprivileged
	s.Request.AcceptVolumeMounts = f.AcceptVolumeMounts
	s.Request.SwarmVariables = f.SwarmVariables
	s.Request.TrustPodEnv = f.TrustPodEnv
	s.Request.TrustedPods = f.TrustedPods
	s.Request.TrustedNamespaces = f.TrustedNamespaces
	if f.TrustedNamespaces == nil {
		s.Request.TrustedNamespaces = gpu.DefaultTrustedNamespaces()
	}

	s.Grant.StrictCapabilities = f.StrictCapabilities
	if f.AllowedCapabilities != nil {
		_ = s.AllowCapabilities(strings.Join(f.AllowedCapabilities, ","))
	}
	switch f.Requirements {
	case "enforce":
		s.Grant.Requirements = gpu.EnforceRequirements
	case "ignore":
		s.Grant.Requirements = gpu.IgnoreRequirements
	}

	s.Edits.NoCUDACompat, s.Edits.NoDeviceGroups = !f.CUDACompat, !f.DeviceGroups
	if f.Sockets != nil {
		s.Edits.OmittedSockets = slices.DeleteFunc(gpu.Daemons(), func(daemon string) bool { return slices.Contains(f.Sockets, daemon) })
	}
	switch f.IMEXChannels {
	case "existing":
		s.Edits.IMEX = gpu.ExistingChannels
	case "ignore":
		s.Edits.IMEX = gpu.IgnoreChannels
	}
	return s
}
