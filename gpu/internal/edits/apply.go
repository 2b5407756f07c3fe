package edits

import (
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/nodes"
	"nvshim/gpu/internal/request"
)

// Apply returns config.json with the edits made, and without the hooks of NVIDIA's
// toolkit. Applying them twice equals applying them once.
func (e Edits) Apply(config []byte) ([]byte, error) {
	var devices []specs.LinuxDevice
	for _, n := range e.Nodes {
		devices = append(devices, specs.LinuxDevice{Path: n.Path, Type: "c", Major: int64(n.Major), Minor: int64(n.Minor), FileMode: &n.Mode, UID: &n.UID, GID: &n.GID})
	}
	var rules []specs.LinuxDeviceCgroup
	for _, n := range slices.Concat(e.Nodes, e.MountedNodes) {
		rules = append(rules, specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(n.Major)), Minor: new(int64(n.Minor)), Access: "rwm"})
	}

	return rewrite(config, func(spec object) error {
		return errors.Join(
			spec.within("linux", func(linux object) error {
				return errors.Join(
					replaceIn(linux, "devices", devices, samePath),
					replaceIn(linux, "maskedPaths", e.MaskedPaths, equal),
					linux.within("resources", func(resources object) error {
						return replaceIn(resources, "devices", rules, sameRule)
					}))
			}),
			replaceIn(spec, "mounts", e.Mounts, displacedBy),
			spec.within("process", func(process object) error {
				return errors.Join(
					replaceIn(process, "env", e.Env, sameKey),
					process.within("user", func(user object) error { return replaceIn(user, "additionalGids", e.Groups, equal) }))
			}),
			spec.within("hooks", func(hooks object) error {
				return errors.Join(
					filter(hooks, "prestart", request.IsToolkitHook, nil),
					filter(hooks, "createRuntime", request.IsToolkitHook, nil),
					replaceIn(hooks, "prestart", e.Prestart, func(present, _ specs.Hook) bool { return hookargs.IsOurs(present) }))
			}))
	})
}

// Revert returns config.json without the given earlier edits, but for Env.
func (e Edits) Revert(config []byte) ([]byte, error) {
	ours := func(major, minor int64) bool {
		return slices.ContainsFunc(e.Nodes, func(n nodes.Node) bool { return int64(n.Major) == major && int64(n.Minor) == minor })
	}
	return rewrite(config, func(spec object) error {
		return errors.Join(
			spec.within("linux", func(linux object) error {
				return errors.Join(
					filter(linux, "devices", func(d specs.LinuxDevice) bool { return d.Type == "c" && ours(d.Major, d.Minor) }, nil),
					filter(linux, "maskedPaths", func(path string) bool { return slices.Contains(e.MaskedPaths, path) }, nil),
					linux.within("resources", func(resources object) error {
						return filter(resources, "devices", func(r specs.LinuxDeviceCgroup) bool {
							return r.Allow && r.Type == "c" && r.Major != nil && r.Minor != nil && ours(*r.Major, *r.Minor)
						}, nil)
					}))
			}),
			filter(spec, "mounts", func(present specs.Mount) bool {
				return slices.ContainsFunc(e.Mounts, func(m specs.Mount) bool { return m.Destination == present.Destination && m.Source == present.Source })
			}, nil),
			spec.within("process", func(process object) error {
				return process.within("user", func(user object) error {
					return filter(user, "additionalGids", func(group uint32) bool { return slices.Contains(e.Groups, group) }, nil)
				})
			}),
			spec.within("hooks", func(hooks object) error { return filter(hooks, "prestart", hookargs.IsOurs, nil) }))
	})
}

func sameKey(present, added string) bool {
	key, _, _ := strings.Cut(added, "=")
	return strings.HasPrefix(present, key+"=")
}

func equal[E string | uint32](present, added E) bool {
	return present == added
}

func samePath(present, added specs.LinuxDevice) bool {
	return path.Clean(present.Path) == added.Path
}

func sameRule(present, added specs.LinuxDeviceCgroup) bool {
	return present.Allow && present.Type == added.Type && present.Access == added.Access &&
		present.Major != nil && *present.Major == *added.Major &&
		present.Minor != nil && *present.Minor == *added.Minor
}

// displacedBy claims the whole driver folder, since an earlier edit may have
// mounted other files in it.
func displacedBy(present, added specs.Mount) bool {
	destination := path.Clean(present.Destination)
	return destination == added.Destination || strings.HasPrefix(destination, driver.Folder+"/")
}
