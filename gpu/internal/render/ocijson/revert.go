package ocijson

import (
	"encoding/json"
	"errors"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/ocispec"
)

// addedAnnotation holds an Added. It is in the spec itself so that the two cannot be separated.
// Apply writes it whenever it adds our hook, which replaces any that an image has forged.
const addedAnnotation = "io.containerd.nvidia.v2.added"

// Added lists what Apply has appended to a spec. It leaves out our hooks and the mounts in the
// driver's folder, which Revert recognises by themselves.
type Added struct {
	// Nodes and Mounts are paths in the container.
	Nodes       []string         `json:"nodes,omitempty"`
	Mounts      []string         `json:"mounts,omitempty"`
	Rules       []ocispec.Number `json:"rules,omitempty"`
	MaskedPaths []string         `json:"maskedPaths,omitempty"`
	Groups      []uint32         `json:"groups,omitempty"`
}

// AddedTo returns what Apply has noted in a spec, and false if there is no such note.
func AddedTo(spec *ocispec.Spec) (Added, bool) {
	var added Added
	err := json.Unmarshal([]byte(spec.Annotations[addedAnnotation]), &added)
	return added, err == nil
}

// Revert returns config without what Apply added. Where the spec had an equal element before
// the edit, that element stays. What Apply removed or replaced does not come back.
func Revert(config []byte, added Added) ([]byte, error) {
	node, mount, rule := onceEach(added.Nodes), onceEach(added.Mounts), onceEach(added.Rules)
	return rewrite(config, func(o object) error {
		return errors.Join(
			o.within("linux", func(linux object) error {
				return errors.Join(
					editList(linux, "devices", func(d specs.LinuxDevice) bool { return node(d.Path) }),
					editList(linux, "maskedPaths", onceEach(added.MaskedPaths)),
					linux.within("resources", func(resources object) error {
						return editList(resources, "devices", func(r specs.LinuxDeviceCgroup) bool {
							number, single := ocispec.AllowedBy(r)
							return single && rule(number)
						})
					}))
			}),
			editList(o, "mounts", func(m specs.Mount) bool { return inDriverFolder(m) || mount(m.Destination) }),
			o.within("process", func(process object) error {
				return process.within("user", func(user object) error { return editList(user, "additionalGids", onceEach(added.Groups)) })
			}),
			o.within("hooks", func(hooks object) error { return editList(hooks, "prestart", hookargs.IsOurs) }),
			o.within("annotations", func(annotations object) error {
				delete(annotations, addedAnnotation)
				return nil
			}))
	})
}

// onceEach returns a function that is true only the first time that it is given each key.
// editList goes backwards, so this drops the element that Apply appended and no earlier one.
func onceEach[K comparable](keys []K) func(K) bool {
	seen := map[K]bool{}
	return func(key K) bool {
		first := !seen[key]
		seen[key] = true
		return first && slices.Contains(keys, key)
	}
}
