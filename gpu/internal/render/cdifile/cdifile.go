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
//
// A file that names groups has version 0.7.0, and older engines reject it whole. Unless nameGroups
// is set, the hook therefore opens the container's own copy of each node that needs a group. The
// file cannot give a wider mode itself, because a runtime may create the node in a host's folder.
func Render(e edits.Edits, kind, shim string, nameGroups bool) (cdispec.Spec, error) {
	editsFor := func(nodes []host.Node) cdispec.ContainerEdits {
		result := nodeEdits(nodes)
		if nameGroups {
			result.AdditionalGIDs = e.Groups(nodes)
		}
		return result
	}
	for _, node := range e.AllNodes() {
		if !nameGroups && len(e.Groups([]host.Node{node})) > 0 {
			e.Image.GroupNodes = append(e.Image.GroupNodes, node.Path)
		}
	}

	common := editsFor(e.Nodes)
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
		spec.Devices = append(spec.Devices, cdispec.Device{Name: name, ContainerEdits: editsFor(nodes)})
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

func nodeEdits(nodes []host.Node) cdispec.ContainerEdits {
	var result cdispec.ContainerEdits
	for _, n := range nodes {
		result.DeviceNodes = append(result.DeviceNodes, &cdispec.DeviceNode{
			Path: n.Path, Type: "c", Major: int64(n.Major), Minor: int64(n.Minor), FileMode: &n.Mode, UID: &n.UID, GID: &n.GID,
		})
	}
	return result
}
