// Package edits turns a grant into changes to an OCI spec, and applies them.
package edits

import (
	"path"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/driver"
	"nvshim/gpu/internal/nodes"
)

// Edits is all that a GPU container's spec gains.
type Edits struct {
	// Nodes each become a device and its cgroup rule. A rule that is in the spec
	// survives resource updates and systemd reloads.
	Nodes    []nodes.Node
	Mounts   []specs.Mount
	Prestart specs.Hook
}

// DriverMounts returns the mounts that make up the driver folder.
func DriverMounts(d driver.Driver) []specs.Mount {
	if d.View != "" {
		return []specs.Mount{readOnlyBind(d.View, driver.Folder)}
	}
	// The tmpfs keeps the empty mount points out of the container's snapshot.
	// runc makes it read-only after the hook has added the libraries' aliases.
	mounts := []specs.Mount{{
		Destination: driver.Folder,
		Type:        "tmpfs",
		Source:      "tmpfs",
		Options:     []string{"ro", "nosuid", "nodev", "mode=755", "size=1m"},
	}}
	for _, f := range d.Files {
		mounts = append(mounts, readOnlyBind(f.Source, path.Join(driver.Folder, f.Path())))
	}
	return mounts
}

func readOnlyBind(source, destination string, options ...string) specs.Mount {
	return specs.Mount{
		Destination: destination,
		Type:        "bind",
		Source:      source,
		Options:     append([]string{"bind", "ro", "nosuid", "nodev", "private"}, options...),
	}
}
