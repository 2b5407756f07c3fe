package dra

import (
	"cmp"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/internal/fileid"
)

// pluginUse follows what device plugins offer and have allocated. Kubernetes would give one GPU to a
// plugin's pod and to a claim without noticing.
type pluginUse struct {
	dir kubelet.Dir
	// file identifies the checkpoint that offered, held and err are from.
	file fileid.ID
	// offered holds the name of a resource by the key of a device. held holds units by that key.
	offered map[string]string
	held    map[string][]kubelet.Unit
	err     error
	// ended holds those units of held whose pods have ended. kubelet may keep them in the file for good.
	ended map[kubelet.Unit]bool
}

// anyGPU is the key of a GPU resource's id that does not say which GPU it is.
const anyGPU = "*"

// keyOf returns the UUID with which a unit's id begins, anyGPU, or "" for other hardware.
func keyOf(u kubelet.Unit) string {
	const uuidLength = len("GPU-01234567-0123-0123-0123-0123456789ab")
	switch {
	case len(u.ID) >= uuidLength && device.IsUUID(u.ID[:uuidLength]):
		return u.ID[:uuidLength]
	// NVIDIA's network cards have resources under nvidia.com too.
	case strings.HasPrefix(u.Resource, "nvidia.com/gpu"), strings.HasPrefix(u.Resource, "nvidia.com/mig-"):
		return anyGPU
	default:
		return ""
	}
}

// refresh reads the checkpoint if kubelet has replaced it.
func (p *pluginUse) refresh() error {
	file := fileid.Of(filepath.Join(string(p.dir), kubelet.CheckpointName))
	if file == p.file && p.err == nil {
		return nil
	}
	offered, offeredErr := p.dir.Offered()
	held, heldErr := p.dir.HeldUnits()
	p.file, p.err = file, cmp.Or(offeredErr, heldErr)
	p.offered, p.held = map[string]string{}, map[string][]kubelet.Unit{}
	for _, resource := range slices.Sorted(maps.Keys(offered)) {
		for _, id := range offered[resource] {
			p.offered[keyOf(kubelet.Unit{Resource: resource, ID: id})] = resource
		}
	}
	for unit := range held {
		p.held[keyOf(unit)] = append(p.held[keyOf(unit)], unit)
	}
	return p.err
}

// of says how a device plugin uses the device or one that overlaps it, or returns "". isHeld is set if
// no plugin offers the device any more, and only a pod still holds it.
func (p *pluginUse) of(d device.Device) (use string, isHeld bool) {
	keys := []string{d.UUID(), d.GPU.UUID, anyGPU}
	for _, key := range keys {
		if resource := p.offered[key]; resource != "" {
			return "a device plugin offers it as " + resource + ", or did so in the last five minutes", false
		}
	}
	for _, key := range keys {
		if slices.ContainsFunc(p.held[key], func(u kubelet.Unit) bool { return !p.ended[u] }) {
			return "a pod holds it through a device plugin", true
		}
	}
	return "", false
}
