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
	common := nodeEdits(e, e.Nodes, nil)
	// "void" keeps any runtime, NVIDIA's too, from adding what the image's variable asks for.
	common.Env = []string{request.DevicesVariable + "=void"}
	for _, m := range slices.Concat(e.Mounts, e.OptionalMounts) {
		common.Mounts = append(common.Mounts, &cdispec.Mount{HostPath: m.Source, ContainerPath: m.Destination, Options: m.Options, Type: m.Type})
	}
	e.Image.Inside = true
	hook := e.Image.Hook(shim)
	common.Hooks = []*cdispec.Hook{{HookName: "createContainer", Path: hook.Path, Args: hook.Args, Env: hook.Env, Timeout: hook.Timeout}}

	spec := cdispec.Spec{Kind: kind, ContainerEdits: common}
	add := func(name string, nodes []host.Node) {
		spec.Devices = append(spec.Devices, cdispec.Device{Name: name, ContainerEdits: nodeEdits(e, nodes, common.AdditionalGIDs)})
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

// nodeEdits returns the nodes, and those of their groups that the container has not joined yet.
func nodeEdits(e edits.Edits, nodes []host.Node, joined []uint32) cdispec.ContainerEdits {
	var result cdispec.ContainerEdits
	for _, n := range nodes {
		result.DeviceNodes = append(result.DeviceNodes, &cdispec.DeviceNode{
			Path: n.Path, Type: "c", Major: int64(n.Major), Minor: int64(n.Minor), FileMode: &n.Mode, UID: &n.UID, GID: &n.GID,
		})
	}
	result.AdditionalGIDs = slices.DeleteFunc(e.Groups(nodes), func(group uint32) bool { return slices.Contains(joined, group) })
	return result
}
