package request

import (
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Spec is the part of an OCI spec that bears on GPUs. Every container pays for
// decoding it, so it leaves out the rest.
type Spec struct {
	Root        specs.Root        `json:"root"`
	Mounts      []specs.Mount     `json:"mounts"`
	Hooks       specs.Hooks       `json:"hooks"`
	Annotations map[string]string `json:"annotations"`
	Process     struct {
		Env          []string            `json:"env"`
		User         specs.User          `json:"user"`
		Rlimits      []specs.POSIXRlimit `json:"rlimits"`
		Capabilities struct {
			Bounding []string `json:"bounding"`
		} `json:"capabilities"`
	} `json:"process"`
	Linux struct {
		Devices     []specs.LinuxDevice    `json:"devices"`
		Namespaces  []specs.LinuxNamespace `json:"namespaces"`
		UIDMappings []specs.LinuxIDMapping `json:"uidMappings"`
		GIDMappings []specs.LinuxIDMapping `json:"gidMappings"`
		CgroupsPath string                 `json:"cgroupsPath"`
		MountLabel  string                 `json:"mountLabel"`
		Resources   struct {
			Devices []specs.LinuxDeviceCgroup `json:"devices"`
		} `json:"resources"`
	} `json:"linux"`
}

// HasUserNamespace reports whether the container makes or joins one.
func (s *Spec) HasUserNamespace() bool {
	return slices.ContainsFunc(s.Linux.Namespaces, func(n specs.LinuxNamespace) bool { return n.Type == specs.UserNamespace })
}

// AllowsAllDevices reports whether the container may open any device, as a
// privileged one may.
func (s *Spec) AllowsAllDevices() bool {
	rules := s.Linux.Resources.Devices
	for _, rule := range slices.Backward(rules) {
		if !rule.Allow {
			return false
		}
		if (rule.Type == "" || rule.Type == "a") && isWildcard(rule.Major) && isWildcard(rule.Minor) && strings.Contains(rule.Access, "rw") {
			return true
		}
	}
	return false
}

func isWildcard(number *int64) bool {
	return number == nil || *number == -1
}

// hasSysAdmin is what NVIDIA's settings mean by "privileged".
func (s *Spec) hasSysAdmin() bool {
	return slices.Contains(s.Process.Capabilities.Bounding, "CAP_SYS_ADMIN")
}

// environment is a list of KEY=value, in which the last of a key counts.
type environment []string

func (e environment) lookup(key string) (string, bool) {
	for _, entry := range slices.Backward(e) {
		if name, value, found := strings.Cut(entry, "="); found && name == key {
			return value, true
		}
	}
	return "", false
}

func (e environment) get(key string) string {
	value, _ := e.lookup(key)
	return value
}

// withPrefix returns the variables whose names begin with prefix.
func (e environment) withPrefix(prefix string) map[string]string {
	variables := map[string]string{}
	for _, entry := range e {
		if name, value, found := strings.Cut(entry, "="); found && strings.HasPrefix(name, prefix) {
			variables[name] = value
		}
	}
	return variables
}

// items splits a comma-separated list.
func items(list string) []string {
	var items []string
	for item := range strings.SplitSeq(list, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}
