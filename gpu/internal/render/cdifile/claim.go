package cdifile

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"nvshim/gpu/internal/edits"
)

// ClaimedDevice is one device of a DRA claim's file.
type ClaimedDevice struct {
	Name, UUID string
	// Hook limits the memory of the containers that get this device. It may be nil.
	Hook *specs.Hook
}

// RenderClaim is Render for a file that has only the given devices, under their own names. It names
// no groups, because a DRA driver in a pod cannot tell whether the engine reads them.
func RenderClaim(e edits.Edits, kind, shim string, devices []ClaimedDevice) (cdispec.Spec, error) {
	for _, node := range e.AllNodes()[len(e.Nodes):] {
		e.Image.ClaimedNodes = append(e.Image.ClaimedNodes, node.Path)
	}
	spec, err := Render(e, kind, shim, false)
	if err != nil {
		return cdispec.Spec{}, err
	}
	editsOf := map[string]cdispec.ContainerEdits{}
	for _, d := range spec.Devices {
		editsOf[d.Name] = d.ContainerEdits
	}
	spec.Devices = nil
	for _, d := range devices {
		// A claim has a device twice if one of its requests is for admin access.
		if slices.ContainsFunc(spec.Devices, func(other cdispec.Device) bool { return other.Name == d.Name }) {
			continue
		}
		own := editsOf[d.UUID]
		if h := d.Hook; h != nil {
			own.Hooks = append(slices.Clone(own.Hooks), &cdispec.Hook{HookName: "createRuntime", Path: h.Path, Args: h.Args, Env: h.Env, Timeout: h.Timeout})
		}
		spec.Devices = append(spec.Devices, cdispec.Device{Name: d.Name, ContainerEdits: own})
	}
	spec.Version, err = cdispec.MinimumRequiredVersion(&spec)
	return spec, err
}
