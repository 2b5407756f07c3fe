package docker

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tailscale/hujson"

	"nvshim/internal/problem"
)

// File is a daemon.json. An edit keeps the bytes of everything that it does not change. A key is
// given as its path from the top-level object.
type File struct {
	byteOrderMark string
	root          hujson.Value
	// newline and indent are the file's own, for the members that are added.
	newline, indent string
}

// Parse reads the content of the daemon.json at path. As for dockerd, empty content sets nothing.
func Parse(path, content string) (*File, error) {
	f := &File{newline: "\n", indent: "  "}
	content, hasMark := strings.CutPrefix(content, "\ufeff")
	if hasMark {
		f.byteOrderMark = "\ufeff"
	}
	if strings.TrimSpace(content) == "" {
		content = "{}\n"
	}
	if strings.Contains(content, "\r\n") {
		f.newline = "\r\n"
	}
	if match := regexp.MustCompile(`\n([ \t]+)"`).FindStringSubmatch(content); match != nil {
		f.indent = match[1]
	}
	if !utf8.ValidString(content) || strings.ContainsRune(content, 0) {
		return nil, problem.Causef("%s is not UTF-8 text", path).Remedyf("save it as UTF-8")
	}
	if err := f.decode(content); err != nil {
		return nil, problem.Causef("cannot use %s (%w)", path, err).Remedyf("repair that first")
	}
	return f, nil
}

func (f *File) decode(content string) error {
	// encoding/json goes first, because like dockerd it refuses the comments that hujson accepts.
	err := json.Unmarshal([]byte(content), new(Settings))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d is not valid JSON: %w", 1+strings.Count(content[:max(syntax.Offset-1, 0)], "\n"), err)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && mismatch.Field != "" {
		return fmt.Errorf("%s cannot be a JSON %s", mismatch.Field, mismatch.Value)
	}
	f.root, err = hujson.Parse([]byte(content))
	if err != nil {
		return err
	}
	if f.root.Value.Kind() != '{' {
		return errors.New("it is not a JSON object")
	}
	// dockerd would read a repeated key's last value, and an edit would find the first.
	for value := range f.root.All() {
		object, isObject := value.Value.(*hujson.Object)
		for i := 0; isObject && i < len(object.Members); i++ {
			if name := nameOf(object.Members[i]); indexOf(object, name) != i {
				return fmt.Errorf("the key %q appears twice", name)
			}
		}
	}
	return nil
}

func (f *File) String() string {
	return f.byteOrderMark + f.root.String()
}

// Settings returns what the file sets now.
func (f *File) Settings() (settings Settings) {
	// Parse has decoded the same keys.
	_ = json.Unmarshal(f.root.Pack(), &settings)
	return settings
}

// Get returns a key's value as it is written, or "" if the key is missing.
func (f *File) Get(key []string) string {
	value := f.root.Find("/" + strings.Join(key, "/"))
	if value == nil {
		return ""
	}
	return hujson.Value{Value: value.Value}.String()
}

// Compact is Get without white space.
func (f *File) Compact(key []string) string {
	var compact bytes.Buffer
	_ = json.Compact(&compact, []byte(f.Get(key)))
	return compact.String()
}

// Set gives a key a value, which must be valid JSON. An empty value removes the key.
func (f *File) Set(key []string, value string) {
	if value == "" {
		f.remove(key)
		return
	}
	slot := &f.root
	for depth, name := range key {
		object, isObject := slot.Value.(*hujson.Object)
		if !isObject {
			object = &hujson.Object{}
			slot.Value = object
		}
		if indexOf(object, name) < 0 {
			f.appendMember(object, name, depth)
		}
		slot = &object.Members[indexOf(object, name)].Value
	}
	parsed, _ := hujson.Parse([]byte(value))
	slot.Value = parsed.Value
}

// appendMember adds a member whose value is null, and lays it out like the member before it.
func (f *File) appendMember(object *hujson.Object, name string, depth int) {
	before := hujson.Extra(f.newline + strings.Repeat(f.indent, depth+1))
	if len(object.Members) > 0 {
		before = object.Members[len(object.Members)-1].Name.BeforeExtra
	} else {
		object.AfterExtra = hujson.Extra(f.newline + strings.Repeat(f.indent, depth))
	}
	object.Members = append(object.Members, hujson.ObjectMember{
		Name:  hujson.Value{BeforeExtra: before, Value: hujson.String(name)},
		Value: hujson.Value{BeforeExtra: hujson.Extra(" "), Value: hujson.Literal("null")},
	})
}

func (f *File) remove(key []string) {
	if f.Get(key) == "" {
		return
	}
	parent := f.root.Find(strings.Join(append([]string{""}, key[:len(key)-1]...), "/"))
	object, isObject := parent.Value.(*hujson.Object)
	if !isObject {
		return
	}
	i := indexOf(object, key[len(key)-1])
	object.Members = slices.Delete(object.Members, i, i+1)
	// hujson writes a comma after a last member that has white space of its own.
	if len(object.Members) > 0 {
		object.Members[len(object.Members)-1].Value.AfterExtra = nil
	}
}

func nameOf(member hujson.ObjectMember) string {
	name, _ := member.Name.Value.(hujson.Literal)
	return name.String()
}

func indexOf(object *hujson.Object, name string) int {
	return slices.IndexFunc(object.Members, func(member hujson.ObjectMember) bool { return nameOf(member) == name })
}
