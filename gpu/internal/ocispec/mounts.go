// Package ocispec is the part of an OCI spec that bears on GPUs.
package ocispec

import (
	"path"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// OwnsMount reports whether the last mount at folder is a new filesystem of the
// given type, and so not the host's.
func OwnsMount(mounts []specs.Mount, folder, filesystem string) bool {
	for _, m := range slices.Backward(mounts) {
		if path.Clean("/"+m.Destination) == folder {
			return m.Type == filesystem && !slices.Contains(m.Options, "bind") && !slices.Contains(m.Options, "rbind")
		}
	}
	return false
}
