package hook

import (
	"maps"
	"path"
	"slices"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/rootfs"
)

// Link is a link that the hook makes in the image.
type Link struct {
	Path   string `json:"path"`
	Target string `json:"target"`
}

// Preview returns the links that the hook would make in the image at the plan's Rootfs,
// and the libcuda that it would choose. It writes nothing.
func Preview(p hookargs.Plan) ([]Link, Compat, error) {
	root, err := rootfs.Open("/", p.Rootfs)
	if err != nil {
		return nil, Compat{}, err
	}
	defer root.Close()
	var links []Link
	m := &image{root: root, plan: p}
	for _, l := range m.links(m.planManifests()) {
		for _, name := range slices.Sorted(maps.Keys(l.targets)) {
			links = append(links, Link{Path: path.Join(l.folder, name), Target: path.Join(driver.Folder, l.targets[name])})
		}
	}
	return links, chooseCompat(root, p), nil
}
