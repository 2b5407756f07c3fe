// Package bundle reads and writes the files of a task's bundle folder.
package bundle

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Spec is the part of config.json that the shim itself acts on.
type Spec struct {
	Annotations map[string]string `json:"annotations"`
	Linux       struct {
		CgroupsPath string                 `json:"cgroupsPath"`
		Namespaces  []specs.LinuxNamespace `json:"namespaces"`
		UIDMappings []specs.LinuxIDMapping `json:"uidMappings"`
		GIDMappings []specs.LinuxIDMapping `json:"gidMappings"`
	} `json:"linux"`
}

// ReadSpec reads the spec of the bundle in dir.
func ReadSpec(dir string) (Spec, error) {
	var spec Spec
	path := filepath.Join(dir, "config.json")
	content, err := os.ReadFile(path)
	if err != nil {
		return Spec{}, err
	}
	if err := json.Unmarshal(content, &spec); err != nil {
		return Spec{}, fmt.Errorf("parse %s: %w", path, err)
	}
	return spec, nil
}

// Group returns the name of the container's group. The containers of a group share one daemon.
func (s Spec) Group(id string) string {
	for _, annotation := range []string{"io.containerd.runc.v2.group", "io.kubernetes.cri.sandbox-id"} {
		if group, ok := s.Annotations[annotation]; ok {
			return group
		}
	}
	return id
}

// OwnsPIDNamespace reports whether the kernel kills the container's other
// processes when its init exits.
func (s Spec) OwnsPIDNamespace() bool {
	return slices.Contains(s.Linux.Namespaces, specs.LinuxNamespace{Type: specs.PIDNamespace})
}

// HasSystemdCgroup reports whether the cgroup path is slice:prefix:name.
func (s Spec) HasSystemdCgroup() bool {
	parts := strings.Split(s.Linux.CgroupsPath, ":")
	return len(parts) == 3 && !strings.Contains(parts[0], "/") && (parts[0] == "" || strings.HasSuffix(parts[0], ".slice"))
}

// RootOnHost returns the ids that the container's root user has on the host.
func (s Spec) RootOnHost() (uid, gid uint32) {
	return hostIDOfRoot(s.Linux.UIDMappings), hostIDOfRoot(s.Linux.GIDMappings)
}

func hostIDOfRoot(mappings []specs.LinuxIDMapping) uint32 {
	for _, mapping := range mappings {
		if mapping.ContainerID == 0 {
			return mapping.HostID
		}
	}
	return 0
}
