// Package cdifile renders edits as a spec of the Container Device Interface. It does no I/O.
package cdifile

import (
	"slices"

	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/request"
)

// Render names each device of the edits by index and by UUID, and all of them together as
// "all". shim is the path of the program that serves as the hook.
func Render(e edits.Edits, kind, shim string) (cdispec.Spec, error) {
	common := nodeEdits(e, e.Nodes)
	// "void" keeps any runtime, NVIDIA's too, from adding what the image's variable asks for.
	common.Env = []string{request.DevicesVariable + "=void"}
	for _, m := range slices.Concat(e.Mounts, e.OptionalMounts) {
		common.Mounts = append(common.Mounts, &cdispec.Mount{HostPath: m.Source, ContainerPath: m.Destination, Options: m.Options, Type: m.Type})
	}
	e.Image.FromBundle = true
	hook := e.Image.Hook(shim)
	// A createContainer hook would be too late. Before version 1.26, crun has made the root and
	// the driver's tmpfs read-only by then.
	common.Hooks = []*cdispec.Hook{{HookName: "createRuntime", Path: hook.Path, Args: hook.Args, Env: hook.Env, Timeout: hook.Timeout}}

	spec := cdispec.Spec{Kind: kind, ContainerEdits: common}
	add := func(name string, nodes []host.Node) {
		spec.Devices = append(spec.Devices, cdispec.Device{Name: name, ContainerEdits: nodeEdits(e, nodes)})
	}
	for _, d := range e.Devices {
		add(d.Index(), d.Nodes)
		add(d.UUID(), d.Nodes)
	}
	add("all", e.AllNodes()[len(e.Nodes):])

	var err error
	spec.Version, err = cdispec.MinimumRequiredVersion(&spec)
	return spec, err
}

// nodeEdits lets every user of the container open the nodes, unless the operator has turned the
// devices' groups off.
//
// The shim adds a node's group to the container's user. A CDI file can say that only from version
// 0.7.0 on, and older engines reject such a file whole. So the file extends the group's
// permissions to all users instead. That changes only the node that the OCI runtime makes in
// the container's own /dev.
func nodeEdits(e edits.Edits, nodes []host.Node) cdispec.ContainerEdits {
	var result cdispec.ContainerEdits
	for _, n := range nodes {
		if len(e.Groups([]host.Node{n})) > 0 {
			n.Mode |= (n.Mode & 0o070) >> 3
		}
		result.DeviceNodes = append(result.DeviceNodes, &cdispec.DeviceNode{
			Path: n.Path, Type: "c", Major: int64(n.Major), Minor: int64(n.Minor), FileMode: &n.Mode, UID: &n.UID, GID: &n.GID,
		})
	}
	return result
}
