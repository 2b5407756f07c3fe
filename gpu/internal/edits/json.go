package edits

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// rewrite edits raw JSON: a round trip through specs.Spec would drop every field
// that is newer than our copy of the runtime spec.
func rewrite(config []byte, edit func(spec object) error) ([]byte, error) {
	var spec object
	if err := json.Unmarshal(config, &spec); err != nil {
		return nil, err
	}
	if spec == nil {
		return nil, errors.New("the spec is null")
	}
	if err := edit(spec); err != nil {
		return nil, err
	}
	return json.Marshal(spec)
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
	if len(member) == 0 {
		return nil
	}
	var err error
	o[key], err = json.Marshal(member)
	return err
}

type element interface {
	specs.LinuxDevice | specs.LinuxDeviceCgroup | specs.Mount | specs.Hook | string | uint32
}

// replaceIn appends added to the array named key, after dropping the elements
// that one of them replaces.
func replaceIn[E element](o object, key string, added []E, replaces func(present, added E) bool) error {
	if len(added) == 0 {
		return nil
	}
	return filter(o, key, func(present E) bool {
		return slices.ContainsFunc(added, func(a E) bool { return replaces(present, a) })
	}, added)
}

// filter drops some elements of the array named key, and appends added. The others
// keep their bytes and their order.
func filter[E element](o object, key string, drops func(E) bool, added []E) error {
	var elements []json.RawMessage
	if err := decodeMember(o, key, &elements); err != nil || len(elements)+len(added) == 0 {
		return err
	}
	result := make([]json.RawMessage, 0, len(elements)+len(added))
	for i, raw := range elements {
		var present E
		if err := json.Unmarshal(raw, &present); err != nil {
			return fmt.Errorf("%s[%d]: %w", key, i, err)
		}
		if !drops(present) {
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
