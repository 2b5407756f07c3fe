package topology

import (
	"slices"

	"nvshim/gpu/internal/device"
)

// NVLinkGroups divides the GPUs into groups in which every two have an NVLink between them. The
// result maps the UUID of each GPU in a group of two or more to that of the group's first GPU.
//
// In a mesh, where a GPU could belong to several such groups, it joins the first that it fits.
func NVLinkGroups(gpus []device.GPU) map[string]string {
	var groups [][]device.GPU
	for _, gpu := range gpus {
		lacksLink := func(member device.GPU) bool {
			return !slices.ContainsFunc(gpu.Links, func(l device.Link) bool { return l.To == member.Index && l.NVLinks > 0 })
		}
		// MIG mode turns a GPU's links off.
		if gpu.Fault != "" || gpu.MIGEnabled {
			continue
		}
		if i := slices.IndexFunc(groups, func(group []device.GPU) bool { return !slices.ContainsFunc(group, lacksLink) }); i >= 0 {
			groups[i] = append(groups[i], gpu)
		} else {
			groups = append(groups, []device.GPU{gpu})
		}
	}
	firsts := map[string]string{}
	for _, group := range groups {
		for _, gpu := range group {
			if len(group) > 1 {
				firsts[gpu.UUID] = group[0].UUID
			}
		}
	}
	return firsts
}
