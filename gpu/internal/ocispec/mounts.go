package ocispec

import (
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// OwnsMount reports whether the last mount at folder is a new filesystem of the given
// type. The image's links can still lead a volume there, so the hook checks again before it writes.
func OwnsMount(mounts []specs.Mount, folder, filesystem string) bool {
	for _, m := range slices.Backward(mounts) {
		if path.Clean("/"+m.Destination) == folder {
			return m.Type == filesystem && !isBind(m)
		}
	}
	return false
}

// IsVolumeOver reports whether m brings a folder of the host to file, or to a folder above it.
func IsVolumeOver(m specs.Mount, file string) bool {
	return isBind(m) && strings.HasPrefix(file+"/", strings.TrimSuffix(path.Clean("/"+m.Destination), "/")+"/")
}

func isBind(m specs.Mount) bool {
	return m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind")
}
