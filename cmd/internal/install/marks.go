package install

import (
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// Every edit is marked by comments in the file itself, so that it can be undone even after
// somebody else has edited the file. Never change these marks, because the files on hosts
// hold those that earlier releases wrote.
const (
	// beginMark and endMark enclose a block of lines that we added.
	beginMark = "# Added by `nvshim install`, up to its end mark."
	endMark   = "# End of what `nvshim install` added."
	// wasMark turns one of the operator's lines into a comment.
	wasMark = "#nvshim-was#"
)

// commentedOut matches a line that starts with wasMark, and captures the original line. A
// formatter may have indented the mark, or removed the space after it on an empty line.
var commentedOut = regexp.MustCompile(`(?s)^[ \t]*` + wasMark + `(?: (.*)|(\r?\n?))$`)

// unmark returns text without our edits.
func unmark(text string) string {
	unedited, _ := newEditor(text).split()
	return strings.Join(unedited, "")
}

// editor changes a file line by line, and keeps the bytes of all other lines.
type editor struct {
	// lines include their line ends.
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

// split returns the lines as they were before our edits, and the lines that we added. A
// block that has lost one of its marks counts as the operator's, because nothing shows
// where our lines end and theirs begin.
func (e *editor) split() (unedited, added []string) {
	// We put no mark inside a value, so what looks like one there is the operator's text.
	insideValue := make([]bool, len(e.lines))
	for _, s := range e.statements() {
		for i := s.first + 1; i < s.end; i++ {
			insideValue[i] = true
		}
	}
	blockStart := -1
	for i, line := range e.lines {
		trimmed := strings.TrimSpace(line)
		switch {
		case insideValue[i]:
			unedited = append(unedited, line)
		case trimmed == beginMark:
			blockStart = len(unedited)
			unedited = append(unedited, line)
		case trimmed == endMark && blockStart >= 0:
			added = append(added, unedited[blockStart+1:]...)
			unedited, blockStart = unedited[:blockStart], -1
		default:
			unedited = append(unedited, commentedOut.ReplaceAllString(line, "$1$2"))
		}
	}
	return unedited, added
}

// insert adds a marked block before the line with the given index.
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

// statement is a table's header, or a key with its value.
type statement struct {
	// path is the full name of the table or key, including the tables around it.
	path     []string
	isHeader bool
	// The statement is on lines[first:end].
	first, end int
}

// statements parses the file, up to its first syntax error.
func (e *editor) statements() []statement {
	var parser unstable.Parser
	var all []statement
	var table []string
	for parser.Reset([]byte(e.String())); parser.NextExpression(); {
		node := parser.Expression()
		s := statement{isHeader: node.Kind != unstable.KeyValue}
		for key := node.Key(); key.Next(); {
			s.path = append(s.path, string(key.Node().Data))
			s.first = parser.Shape(key.Node().Raw).Start.Line - 1
		}
		if s.isHeader {
			table, s.end = s.path, s.first+1
		} else {
			s.path, s.end = slices.Concat(table, s.path), parser.Shape(node.Raw).End.Line
		}
		all = append(all, s)
	}
	return all
}

// commentOut turns the statements at or under path into marked comments.
func (e *editor) commentOut(path ...string) {
	for _, s := range e.statements() {
		if len(s.path) >= len(path) && slices.Equal(s.path[:len(path)], path) {
			for i := s.first; i < s.end; i++ {
				e.lines[i] = wasMark + " " + e.lines[i]
			}
		}
	}
}

// definitionOf finds where a table is defined, by its header or by a dotted key. It returns the index
// of the next line, and the path of the table to which a key on that line would be relative.
func (e *editor) definitionOf(table ...string) (next int, enclosing []string, found bool) {
	for _, s := range e.statements() {
		if s.isHeader {
			enclosing = s.path
		}
		isItsHeader := s.isHeader && slices.Equal(s.path, table)
		isDottedKey := !s.isHeader && len(enclosing) < len(table) && len(s.path) > len(table) && slices.Equal(s.path[:len(table)], table)
		if isItsHeader || isDottedKey {
			return s.end, enclosing, true
		}
	}
	return 0, nil, false
}
