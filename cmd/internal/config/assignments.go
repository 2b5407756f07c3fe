package config

import (
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"nvshim/internal/problem"
)

// assignment is one `key = value` of a TOML file.
type assignment struct {
	// key is spelled as in the file, after the names of its tables, as in "table.key".
	key   string
	value string
	line  int
}

type assignmentList []assignment

// assignments lists the keys that text sets, up to its first syntax error. The decoder
// does not tell which keys it saw, or where.
func assignments(text []byte) assignmentList {
	var parser unstable.Parser
	var list assignmentList
	var add func(table string, node *unstable.Node)
	add = func(table string, node *unstable.Node) {
		key := table + dottedKey(node)
		if node.Value().Kind == unstable.InlineTable {
			for children := node.Value().Children(); children.Next(); {
				add(key+".", children.Node())
			}
			return
		}
		_, value, _ := strings.Cut(string(parser.Raw(node.Raw)), "=")
		list = append(list, assignment{key: key, value: strings.TrimSpace(value), line: parser.Shape(node.Raw).Start.Line})
	}
	table := ""
	for parser.Reset(text); parser.NextExpression(); {
		node := parser.Expression()
		if node.Kind == unstable.KeyValue {
			add(table, node)
		} else {
			table = dottedKey(node) + "."
		}
	}
	return list
}

func dottedKey(node *unstable.Node) string {
	var parts []string
	for key := node.Key(); key.Next(); {
		parts = append(parts, string(key.Node().Data))
	}
	return strings.Join(parts, ".")
}

// find ignores case, as the decoder does. It returns the zero value for an absent key.
func (list assignmentList) find(key string) assignment {
	i := slices.IndexFunc(list, func(a assignment) bool { return strings.EqualFold(a.key, key) })
	if i < 0 {
		return assignment{}
	}
	return list[i]
}

func (list assignmentList) has(key string) bool {
	return list.find(key).line > 0
}

func (list assignmentList) lineOf(key string) int {
	return max(1, list.find(key).line)
}

// checkConflicts fails if two spellings of one key have different values. TOML allows
// that, and the decoder would silently keep the last value.
func (list assignmentList) checkConflicts() error {
	for _, later := range list {
		first := list.find(later.key)
		if first.key != later.key && first.value != later.value {
			return problem.Causef("line %d: the key %.100q is also set on line %d, in another case", later.line, later.key, first.line).
				Remedyf("remove one of the two")
		}
	}
	return nil
}
