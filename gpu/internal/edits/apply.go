package edits

import (
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/driver"
	"nvshim/gpu/internal/hook"
)

// Apply returns config.json with the edits made. Applying them twice equals
// applying them once.
//
// It works on raw JSON: a round trip through specs.Spec would drop every field
// that is newer than our copy of the runtime spec.
func (e Edits) Apply(config []byte) ([]byte, error) {
	var devices []specs.LinuxDevice
	for _, n := range e.Nodes {
		devices = append(devices, specs.LinuxDevice{Path: n.Path, Type: "c", Major: int64(n.Major), Minor: int64(n.Minor), FileMode: &n.Mode, UID: &n.UID, GID: &n.GID})
	}
	var rules []specs.LinuxDeviceCgroup
	for _, n := range slices.Concat(e.Nodes, e.MountedNodes) {
		rules = append(rules, specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(n.Major)), Minor: new(int64(n.Minor)), Access: "rwm"})
	}

	var spec object
	if err := json.Unmarshal(config, &spec); err != nil {
		return nil, err
	}
	if spec == nil {
		return nil, errors.New("the spec is null")
	}
	err := errors.Join(
		spec.within("linux", func(linux object) error {
			return errors.Join(
				replaceIn(linux, "devices", devices, samePath),
				replaceIn(linux, "maskedPaths", e.MaskedPaths, equal),
				linux.within("resources", func(resources object) error {
					return replaceIn(resources, "devices", rules, sameRule)
				}))
		}),
		replaceIn(spec, "mounts", e.Mounts, displacedBy),
		spec.within("hooks", func(hooks object) error {
			return replaceIn(hooks, "prestart", e.Prestart, func(present, _ specs.Hook) bool { return hook.IsOurs(present) })
		}))
	if err == nil && len(e.Groups) > 0 {
		err = spec.within("process", func(process object) error {
			return process.within("user", func(user object) error { return replaceIn(user, "additionalGids", e.Groups, equal) })
		})
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(spec)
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

// object is a JSON object whose members are left undecoded.
type object map[string]json.RawMessage

// within runs edit on the member object named key, creating it if need be.
func (o object) within(key string, edit func(object) error) error {
	var member object
	if err := decodeMember(o, key, &member); err != nil {
		return err
	}
	if member == nil {
		member = object{}
	}
	if err := edit(member); err != nil {
		return fmt.Errorf("%s.%w", key, err)
	}
	var err error
	o[key], err = json.Marshal(member)
	return err
}

type element interface {
	specs.LinuxDevice | specs.LinuxDeviceCgroup | specs.Mount | specs.Hook | string | uint32
}

// replaceIn appends added to the array named key, after dropping the elements
// that one of them replaces. The others keep their bytes and their order.
func replaceIn[E element](o object, key string, added []E, replaces func(present, added E) bool) error {
	if len(added) == 0 {
		return nil
	}
	var elements []json.RawMessage
	if err := decodeMember(o, key, &elements); err != nil {
		return err
	}
	result := make([]json.RawMessage, 0, len(elements)+len(added))
	for i, raw := range elements {
		var present E
		if err := json.Unmarshal(raw, &present); err != nil {
			return fmt.Errorf("%s[%d]: %w", key, i, err)
		}
		if !slices.ContainsFunc(added, func(a E) bool { return replaces(present, a) }) {
			result = append(result, raw)
		}
	}
	for _, a := range added {
		raw, err := json.Marshal(a)
		if err != nil {
			return err
		}
		result = append(result, raw)
	}
	var err error
	o[key], err = json.Marshal(result)
	return err
}

func decodeMember[M object | []json.RawMessage](o object, key string, member *M) error {
	if raw, present := o[key]; present {
		if err := json.Unmarshal(raw, member); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	return nil
}
