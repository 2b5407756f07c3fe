// Package ocispec is the part of an OCI spec that bears on GPUs, and what it says about the
// container: its pod, its privileges, its devices and its hooks. It does no I/O.
package ocispec

import (
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Spec leaves out the fields that have nothing to do with GPUs, because every container's
// start pays for decoding it.
type Spec struct {
	Root        specs.Root        `json:"root"`
	Mounts      []specs.Mount     `json:"mounts"`
	Hooks       specs.Hooks       `json:"hooks"`
	Annotations map[string]string `json:"annotations"`
	Process     struct {
		Env          Env                 `json:"env"`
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

// HasUserNamespace reports whether the container makes or joins a user namespace.
func (s *Spec) HasUserNamespace() bool {
	return slices.ContainsFunc(s.Linux.Namespaces, func(n specs.LinuxNamespace) bool { return n.Type == specs.UserNamespace })
}

// HasSysAdmin reports whether the container has CAP_SYS_ADMIN, which is what NVIDIA's
// settings mean by "privileged".
func (s *Spec) HasSysAdmin() bool {
	return slices.Contains(s.Process.Capabilities.Bounding, "CAP_SYS_ADMIN")
}

// Env is a list of KEY=value entries. If a key appears twice, its last value counts.
type Env []string

// Lookup returns a variable's value, and whether it is set.
func (e Env) Lookup(key string) (string, bool) {
	for _, entry := range slices.Backward(e) {
		if name, value, found := strings.Cut(entry, "="); found && name == key {
			return value, true
		}
	}
	return "", false
}

// Get returns a variable's value, or "" if it is not set.
func (e Env) Get(key string) string {
	value, _ := e.Lookup(key)
	return value
}

// WithPrefix returns the variables whose names begin with prefix.
func (e Env) WithPrefix(prefix string) map[string]string {
	variables := map[string]string{}
	for _, entry := range e {
		if name, value, found := strings.Cut(entry, "="); found && strings.HasPrefix(name, prefix) {
			variables[name] = value
		}
	}
	return variables
}
