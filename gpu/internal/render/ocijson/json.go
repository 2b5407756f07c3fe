package ocijson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// rewrite edits raw JSON. A round trip through specs.Spec would drop every field that is newer
// than our copy of the runtime spec.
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
	return spec.encode(), nil
}

// object is a JSON object whose members are left undecoded.
type object map[string]json.RawMessage

// encode joins the members as they are. json.Marshal would check and compact them again at each
// level, and the seccomp profile alone has over ten kilobytes.
func (o object) encode() []byte {
	var members [][]byte
	for _, key := range slices.Sorted(maps.Keys(o)) {
		name, _ := json.Marshal(key) // A string always encodes.
		members = append(members, slices.Concat(name, []byte(":"), o[key]))
	}
	return slices.Concat([]byte("{"), bytes.Join(members, []byte(",")), []byte("}"))
}

// within runs edit on the member object named key. It creates that object if edit adds to it,
// and removes it if edit empties it.
func (o object) within(key string, edit func(object) error) error {
	var member object
	if err := decodeMember(o, key, &member); err != nil {
		return err
	}
	wasEmpty := len(member) == 0
	if wasEmpty {
		member = object{}
	}
	if err := edit(member); err != nil {
		return fmt.Errorf("%s.%w", key, err)
	}
	if len(member) > 0 {
		o[key] = member.encode()
	} else if !wasEmpty {
		delete(o, key)
	}
	return nil
}

type element interface {
	specs.LinuxDevice | specs.LinuxDeviceCgroup | specs.Mount | specs.Hook | string | uint32
}

// editList removes the elements for which drops is true from the array named key, and appends
// added. The other elements keep their bytes and their order. drops may be nil, and is called
// from the last element to the first. An array that this empties is removed.
func editList[E element](o object, key string, drops func(E) bool, added ...E) error {
	var elements []json.RawMessage
	if err := decodeMember(o, key, &elements); err != nil || len(elements)+len(added) == 0 {
		return err
	}
	var result [][]byte
	for i, raw := range slices.Backward(elements) {
		var present E
		if drops != nil {
			if err := json.Unmarshal(raw, &present); err != nil {
				return fmt.Errorf("%s[%d]: %w", key, i, err)
			}
		}
		if drops == nil || !drops(present) {
			result = append(result, raw)
		}
	}
	slices.Reverse(result)
	for _, a := range added {
		raw, err := json.Marshal(a)
		if err != nil {
			return err
		}
		result = append(result, raw)
	}
	o[key] = slices.Concat([]byte("["), bytes.Join(result, []byte(",")), []byte("]"))
	if len(result) == 0 {
		delete(o, key)
	}
	return nil
}

func decodeMember[M object | []json.RawMessage](o object, key string, member *M) error {
	if raw, present := o[key]; present {
		if err := json.Unmarshal(raw, member); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	return nil
}
