package pluginconfig

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"nvshim/internal/problem"
)

// document is a YAML file that is being read.
type document struct {
	path string
	// err is the first mistake that was found. Reading goes on after it, with empty values, so
	// that a caller has to check only once.
	err error
}

// value is a part of a document that knows where it was written, so that every message can give
// the file, the line and the key. The zero value stands for a key that is absent.
type value struct {
	doc  *document
	node *yaml.Node
	line int
	// key is the dotted path of keys that leads to the value.
	key string
}

// parseYAML returns the top of the file's only document.
func parseYAML(path string, content []byte) (value, error) {
	top := value{doc: &document{path: path}}
	for decoder := yaml.NewDecoder(bytes.NewReader(content)); ; {
		var node yaml.Node
		err := decoder.Decode(&node)
		if errors.Is(err, io.EOF) {
			return top, nil
		}
		if err != nil {
			return value{}, fmt.Errorf("%s, %s", path, describeYAMLError(err))
		}
		next := top.child(node.Content[0], "")
		switch {
		case next.isEmpty():
		case top.isEmpty():
			top = next
		default:
			if next.node.Kind == yaml.MappingNode && len(next.node.Content) > 0 {
				next.key = next.node.Content[0].Value
			}
			next.fail(problem.Causef(`a "---" has begun a second YAML document`).Remedyf(`remove that "---", so that the file is one document`))
			return value{}, top.doc.err
		}
	}
}

// describeYAMLError returns the library's message, which usually begins with "line N:", in one line.
func describeYAMLError(err error) string {
	text := strings.Join(strings.Fields(err.Error()), " ")
	return strings.TrimPrefix(strings.TrimPrefix(text, "yaml: "), "unmarshal errors: ") + " (not valid YAML)"
}

func (v value) child(node *yaml.Node, key string) value {
	return value{doc: v.doc, node: cmp.Or(node.Alias, node), line: node.Line, key: strings.Trim(v.key+"."+key, ".")}
}

// source says where the value was written.
func (v value) source() string {
	return strings.TrimSuffix(fmt.Sprintf("%s, line %d, %.80s", v.doc.path, v.line, v.key), ", ")
}

// fail records a mistake in the value, which must not be absent. It ignores a nil error.
func (v value) fail(err error) {
	if err != nil && v.doc.err == nil {
		v.doc.err = fmt.Errorf("%s: %w", v.source(), err)
	}
}

// expected records that the value is not of the kind that its key takes.
func (v value) expected(kind string) {
	found := strconv.Quote(v.node.Value)
	switch v.node.Kind {
	case yaml.MappingNode:
		found = "a set of keys"
	case yaml.SequenceNode:
		found = "a list"
	}
	v.fail(problem.Causef("the value cannot be %.80s", found).Remedyf("write %s", kind))
}

func (v value) isEmpty() bool {
	return v.node == nil || v.node.ShortTag() == "!!null"
}

func (v value) isList() bool {
	return v.node != nil && v.node.Kind == yaml.SequenceNode
}

// fields returns the values of a mapping by their known keys. The file may write a key in any
// case, but only once.
func (v value) fields(known ...string) map[string]value {
	if v.isEmpty() {
		return nil
	}
	if v.node.Kind != yaml.MappingNode {
		v.expected("some of the keys " + strings.Join(known, ", "))
		return nil
	}
	// The library resolves merge keys, and refuses a key that is repeated exactly.
	var nodes map[string]yaml.Node
	if err := v.node.Decode(&nodes); err != nil {
		v.doc.err = cmp.Or(v.doc.err, fmt.Errorf("%s, %s", v.doc.path, describeYAMLError(err)))
		return nil
	}
	fields := map[string]value{}
	inFileOrder := func(a, b string) int { return cmp.Or(nodes[a].Line-nodes[b].Line, nodes[a].Column-nodes[b].Column) }
	for _, key := range slices.SortedFunc(maps.Keys(nodes), inFileOrder) {
		field := v.child(new(nodes[key]), key)
		// A nested block begins on the line after its key.
		for pair := range slices.Chunk(v.node.Content, 2) {
			if pair[0].Value == key {
				field.line = pair[0].Line
			}
		}
		i := slices.IndexFunc(known, func(name string) bool { return strings.EqualFold(name, key) })
		switch {
		case i < 0:
			field.fail(problem.Causef("unknown key").Remedyf("use %s", strings.Join(known, ", ")))
		case fields[known[i]].node != nil:
			field.fail(problem.Causef("line %d has this key too", fields[known[i]].line).Remedyf("keep only one of the two"))
		default:
			fields[known[i]] = field
		}
	}
	return fields
}

// items returns the items of a list. A single value counts as a list of one.
func (v value) items() []value {
	if v.isEmpty() {
		return nil
	}
	if !v.isList() {
		return []value{v}
	}
	var items []value
	for _, node := range v.node.Content {
		items = append(items, v.child(node, ""))
	}
	return items
}

// text returns a scalar as it was written. YAML's own types would turn the id 47:00.0 or 010
// into another number.
func (v value) text() string {
	if v.isEmpty() {
		return ""
	}
	if v.node.Kind != yaml.ScalarNode {
		v.expected("a single value")
	}
	return v.node.Value
}

// boolean accepts YAML's spellings, such as yes and off, and those of a command line.
func (v value) boolean() bool {
	var result bool
	if v.isEmpty() || v.node.Decode(&result) == nil {
		return result
	}
	result, err := strconv.ParseBool(v.node.Value)
	if err != nil {
		v.expected("true or false")
	}
	return result
}

// integer reports false unless the value is a whole number from least to most.
func (v value) integer(least, most int) (int, bool) {
	// Decoding into an int would drop a fraction without an error.
	var number float64
	valid := v.node.Decode(&number) == nil && number == math.Trunc(number) && number >= float64(least) && number <= float64(most)
	return int(number), valid
}
