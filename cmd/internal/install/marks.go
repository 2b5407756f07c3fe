package install

import (
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// Every edit is marked in the file itself, so that it can be undone after others
// have edited the file too.
const (
	beginMark = "# Added by `nvshim install`, up to its end mark."
	endMark   = "# End of what `nvshim install` added."
	// wasMark turns a line of the user's into a comment.
	wasMark = "#nvshim-was# "
)

// unmark returns text without our edits.
func unmark(text string) string {
	var result, block strings.Builder
	inBlock := false
	for line := range strings.Lines(text) {
		switch trimmed := strings.TrimSpace(line); {
		case trimmed == beginMark && !inBlock:
			inBlock = true
			block.Reset()
			block.WriteString(line)
		case trimmed == endMark && inBlock:
			inBlock = false
		case inBlock:
			block.WriteString(line)
		default:
			result.WriteString(strings.TrimPrefix(line, wasMark))
		}
	}
	// Without its end mark, there is no telling where a block gives way to the user's.
	if inBlock {
		result.WriteString(block.String())
	}
	return result.String()
}

// editor changes a file line by line, and keeps the bytes of all other lines.
type editor struct {
	lines   []string
	newline string
}

func newEditor(text string) *editor {
	e := &editor{lines: slices.Collect(strings.Lines(text)), newline: "\n"}
	if strings.Contains(text, "\r\n") {
		e.newline = "\r\n"
	}
	return e
}

func (e *editor) String() string {
	return strings.Join(e.lines, "")
}

// insert adds a marked block before the line of the given index.
func (e *editor) insert(at int, lines ...string) {
	if at > 0 && !strings.HasSuffix(e.lines[at-1], "\n") {
		e.lines[at-1] += e.newline
	}
	block := slices.Concat([]string{beginMark}, lines, []string{endMark})
	for i := range block {
		block[i] += e.newline
	}
	e.lines = slices.Insert(e.lines, at, block...)
}

// statement is a table's header or a key with its value.
type statement struct {
	path     []string
	isHeader bool
	// It has the lines from first up to end.
	first, end int
}

// statements returns those before the first mistake, if there is one.
func (e *editor) statements() []statement {
	parser := unstable.Parser{KeepComments: true}
	var all []statement
	var table []string
	endLast := func(line int) {
		if len(all) > 0 && all[len(all)-1].end == 0 {
			last := &all[len(all)-1]
			for last.end = line; last.end > last.first+1 && strings.TrimSpace(e.lines[last.end-1]) == ""; {
				last.end--
			}
		}
	}
	for parser.Reset([]byte(e.String())); parser.NextExpression(); {
		node := parser.Expression()
		if node.Kind == unstable.Comment {
			endLast(parser.Shape(node.Raw).Start.Line - 1)
			continue
		}
		s := statement{isHeader: node.Kind != unstable.KeyValue}
		for key := node.Key(); key.Next(); {
			s.path, s.first = append(s.path, string(key.Node().Data)), parser.Shape(key.Node().Raw).Start.Line-1
		}
		if s.isHeader {
			table = s.path
		} else {
			s.path = slices.Concat(table, s.path)
		}
		endLast(s.first)
		all = append(all, s)
	}
	endLast(len(e.lines))
	return all
}

// disable turns the statements at or under path into marked comments.
func (e *editor) disable(path ...string) {
	for _, s := range e.statements() {
		if len(s.path) >= len(path) && slices.Equal(s.path[:len(path)], path) {
			for i := s.first; i < s.end; i++ {
				e.lines[i] = wasMark + e.lines[i]
			}
		}
	}
}

// afterHeader returns the index of the line after a table's header, or -1.
func (e *editor) afterHeader(path ...string) int {
	for _, s := range e.statements() {
		if s.isHeader && slices.Equal(s.path, path) {
			return s.end
		}
	}
	return -1
}
