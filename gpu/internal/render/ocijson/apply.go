// Package ocijson renders edits into a bundle's config.json, and takes them out again. It does
// no I/O.
package ocijson

import (
	"encoding/json"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request"
)

// Apply returns config with the edits made, and without the hooks of NVIDIA's toolkit and the
// guard of a memory limit. spec must be config, decoded. If config has earlier edits, Revert them first.
func Apply(config []byte, spec *ocispec.Spec, e edits.Container) ([]byte, error) {
	added := Added{MaskedPaths: e.MaskedPaths, Groups: e.Groups}
	var nodes []specs.LinuxDevice
	for _, n := range e.Nodes {
		// A node that the spec has already keeps the owner and mode that the spec chose.
		if !slices.ContainsFunc(spec.Linux.Devices, func(present specs.LinuxDevice) bool { return isAt(present, n.Path) && isOneOf(present, n.Number) }) {
			nodes = append(nodes, specs.LinuxDevice{Path: n.Path, Type: "c", Major: int64(n.Major), Minor: int64(n.Minor), FileMode: &n.Mode, UID: &n.UID, GID: &n.GID})
			added.Nodes = append(added.Nodes, n.Path)
		}
	}
	// A rule is added even if the spec has the same one, because a later rule may deny it again.
	var rules []specs.LinuxDeviceCgroup
	for _, n := range e.AllNodes() {
		rules = append(rules, specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(n.Major)), Minor: new(int64(n.Minor)), Access: "rwm"})
		added.Rules = append(added.Rules, n.Number)
	}
	for _, m := range e.Mounts {
		if !inDriverFolder(m) {
			added.Mounts = append(added.Mounts, m.Destination)
		}
	}

	dropsNode := func(present specs.LinuxDevice) bool {
		return isOneOf(present, e.Removed...) || isAt(present, added.Nodes...)
	}
	dropsRule := func(present specs.LinuxDeviceCgroup) bool {
		number, single := ocispec.AllowedBy(present)
		return single && slices.Contains(e.Removed, number)
	}
	dropsMount := func(present specs.Mount) bool {
		return request.IsGuard(present) || (len(e.Mounts) > 0 && inDriverFolder(present))
	}
	dropsVariable := func(present string) bool {
		key, _, _ := strings.Cut(present, "=")
		_, replaced := ocispec.Env(e.Env).Lookup(key)
		return replaced
	}
	return rewrite(config, func(o object) error {
		return errors.Join(
			o.within("linux", func(linux object) error {
				return errors.Join(
					editList(linux, "devices", ifAny(spec.Linux.Devices, dropsNode), nodes...),
					editList(linux, "maskedPaths", nil, e.MaskedPaths...),
					linux.within("resources", func(resources object) error {
						return editList(resources, "devices", ifAny(spec.Linux.Resources.Devices, dropsRule), rules...)
					}))
			}),
			editList(o, "mounts", ifAny(spec.Mounts, dropsMount), e.Mounts...),
			o.within("process", func(process object) error {
				return errors.Join(
					editList(process, "env", ifAny(spec.Process.Env, dropsVariable), e.Env...),
					process.within("user", func(user object) error { return editList(user, "additionalGids", nil, e.Groups...) }))
			}),
			o.within("hooks", func(hooks object) error {
				return errors.Join(
					editList(hooks, "prestart", ocispec.IsToolkitHook, e.Prestart...),
					editList(hooks, "createRuntime", ocispec.IsToolkitHook))
			}),
			o.within("annotations", func(annotations object) error {
				if len(e.Prestart) == 0 {
					return nil
				}
				value, err := json.Marshal(added)
				if err == nil {
					annotations[addedAnnotation], err = json.Marshal(string(value))
				}
				return err
			}))
	})
}

// ifAny returns drops, or nil if it would drop nothing. editList then need not decode the list.
func ifAny[E element](list []E, drops func(E) bool) func(E) bool {
	if slices.ContainsFunc(list, drops) {
		return drops
	}
	return nil
}

func isAt(node specs.LinuxDevice, paths ...string) bool {
	return slices.Contains(paths, path.Clean(node.Path))
}

func isOneOf(node specs.LinuxDevice, numbers ...ocispec.Number) bool {
	number, isCharacter := ocispec.NumberOf(node)
	return isCharacter && slices.Contains(numbers, number)
}

// inDriverFolder is true for every mount at or under driver.Folder, which belongs to us alone.
func inDriverFolder(m specs.Mount) bool {
	return strings.HasPrefix(path.Clean(m.Destination)+"/", driver.Folder+"/")
}
