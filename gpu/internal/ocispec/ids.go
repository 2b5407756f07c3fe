package ocispec

import "github.com/opencontainers/runtime-spec/specs-go"

// OuterUID returns a user id of the container as the OCI runtime's own user namespace sees it.
func (s *Spec) OuterUID(uid uint32) uint32 {
	return outerID(s.Linux.UIDMappings, uid)
}

// OuterGID is OuterUID for a group.
func (s *Spec) OuterGID(gid uint32) uint32 {
	return outerID(s.Linux.GIDMappings, gid)
}

func outerID(mappings []specs.LinuxIDMapping, id uint32) uint32 {
	for _, m := range mappings {
		if id >= m.ContainerID && id-m.ContainerID < m.Size {
			return m.HostID + id - m.ContainerID
		}
	}
	return id
}
