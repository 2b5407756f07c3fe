package install

import (
	"fmt"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
	"github.com/stretchr/testify/require"

	"nvshim/cmd/internal/containerd"
)

// expand writes out the marks and the CRI plugin's table. It spells the marks again on
// purpose, because the files on hosts hold those that earlier releases wrote.
var expand = strings.NewReplacer(
	"BEGIN", "# Added by `nvshim install`, up to its end mark.",
	"END", "# End of what `nvshim install` added.",
	"WAS", "#nvshim-was#",
	"CRI", `plugins."io.containerd.grpc.v1.cri".containerd`,
).Replace

const (
	testPlugin   = "io.containerd.grpc.v1.cri"
	handlerBlock = "BEGIN\n[CRI.runtimes.nvidia]\n  runtime_type = \"ours\"\nEND\n"
	defaultBlock = "BEGIN\n  default_runtime_name = \"nvidia\"\nEND\n"
)

func testAddition(makeDefault bool) addition {
	a := addition{plugin: testPlugin, handlers: handlers{handlerName: {"runtime_type": `"ours"`}}}
	if makeDefault {
		a.newDefault = handlerName
	}
	return a
}

var editCases = []struct {
	name, before, after string
	makeDefault         bool
}{
	{name: "an empty file gets only the block", after: handlerBlock},
	{name: "comments and spacing are kept",
		before: "# Mine.\nversion   = 2 # Why.\n\n\n",
		after:  "# Mine.\nversion   = 2 # Why.\n\n\n" + handlerBlock},
	{name: "a last line gets its missing line end",
		before: "version = 2",
		after:  "version = 2\n" + handlerBlock},
	{name: "a file with CRLF gets CRLF",
		before: "[CRI.runtimes.nvidia]\r\n",
		after:  "WAS [CRI.runtimes.nvidia]\r\n" + strings.ReplaceAll(handlerBlock, "\n", "\r\n")},
	{name: "another nvidia handler is commented out with its tables",
		before: "[CRI.runtimes.nvidia]\n  a = 1 # Why.\n\n# Mine.\n  [CRI.runtimes.nvidia.options]\n  b = 2\n\n[debug]\n",
		after:  "WAS [CRI.runtimes.nvidia]\nWAS   a = 1 # Why.\n\n# Mine.\nWAS   [CRI.runtimes.nvidia.options]\nWAS   b = 2\n\n[debug]\n" + handlerBlock},
	{name: "a value of several lines is commented out whole",
		before: "[CRI.runtimes.nvidia]\na = [\n  1, # One.\n\n]\nb = '''\n[debug]\n'''\n",
		after:  "WAS [CRI.runtimes.nvidia]\nWAS a = [\nWAS   1, # One.\nWAS \nWAS ]\nWAS b = '''\nWAS [debug]\nWAS '''\n" + handlerBlock},
	{name: "a handler is found under dotted keys",
		before: "[CRI.runtimes]\nnvidia.a = 1\nrunc.a = 1\n",
		after:  "[CRI.runtimes]\nWAS nvidia.a = 1\nrunc.a = 1\n" + handlerBlock},
	{name: "a handler is found under other quotes and another name of the plugin",
		before: "[ plugins . 'cri' . containerd.runtimes.\"nvidia\" ]\n",
		after:  "WAS [ plugins . 'cri' . containerd.runtimes.\"nvidia\" ]\n" + handlerBlock},
	{name: "a handler with a longer name is kept",
		before: "[CRI.runtimes.nvidia-cdi]\na = 1\n",
		after:  "[CRI.runtimes.nvidia-cdi]\na = 1\n" + handlerBlock},
	{name: "a header inside a string is kept",
		before: "a = '''\n[CRI.runtimes.nvidia]\n'''\n",
		after:  "a = '''\n[CRI.runtimes.nvidia]\n'''\n" + handlerBlock},
	{name: "the default goes under the existing header", makeDefault: true,
		before: "[CRI] # Why.\n\nsnapshotter = 'a'\ndefault_runtime_name = 'runc'\n",
		after:  "[CRI] # Why.\n" + defaultBlock + "\nsnapshotter = 'a'\nWAS default_runtime_name = 'runc'\n" + handlerBlock},
	{name: "the default gets a header if there is none", makeDefault: true,
		before: "[CRI.runtimes.runc]\n",
		after:  "[CRI.runtimes.runc]\nBEGIN\n[CRI]\n  default_runtime_name = \"nvidia\"\n" + strings.TrimPrefix(handlerBlock, "BEGIN\n")},
	{name: "the default joins a table that dotted keys define", makeDefault: true,
		before: "CRI.default_runtime_name = 'runc'\nCRI.snapshotter = 'a'\n",
		after:  "WAS CRI.default_runtime_name = 'runc'\nBEGIN\n  CRI.default_runtime_name = \"nvidia\"\nEND\nCRI.snapshotter = 'a'\n" + handlerBlock},
	{name: "a dotted default is relative to the header above it", makeDefault: true,
		before: "[plugins.'io.containerd.grpc.v1.cri']\ncontainerd.runtimes.runc.a = 1\n",
		after:  "[plugins.'io.containerd.grpc.v1.cri']\ncontainerd.runtimes.runc.a = 1\nBEGIN\n  containerd.default_runtime_name = \"nvidia\"\nEND\n" + handlerBlock},
	{name: "the default is kept unless it is asked for",
		before: "[CRI]\ndefault_runtime_name = 'runc'\n",
		after:  "[CRI]\ndefault_runtime_name = 'runc'\n" + handlerBlock},
}

// withLineEnd returns what unmark can restore. The marks do not record that the last line
// had no line end.
func withLineEnd(text string) string {
	if text == "" || strings.HasSuffix(text, "\n") {
		return text
	}
	return text + newEditor(text).newline
}

func TestAnEditChangesOnlyItsOwnLinesAndCanBeUndone(t *testing.T) {
	for _, c := range editCases {
		t.Run(c.name, func(t *testing.T) {
			edited := testAddition(c.makeDefault).into(expand(c.before))
			require.Equal(t, expand(c.after), edited)
			require.NoError(t, toml.Unmarshal([]byte(edited), new(document)))
			require.Equal(t, withLineEnd(expand(c.before)), unmark(edited))
		})
	}
}

var unmarkCases = []struct{ name, marked, restored string }{
	{"later edits around a block are kept", "a = 1\nBEGIN\nb = 2\nEND\nc = 3\n", "a = 1\nc = 3\n"},
	{"every block is removed", "BEGIN\na = 1\nEND\nb = 2\nBEGIN\nc = 3\nEND", "b = 2\n"},
	{"a block without its end mark is kept", "BEGIN\na = 1\n", "BEGIN\na = 1\n"},
	{"a block without its begin mark is kept", "a = 1\nEND\n", "a = 1\nEND\n"},
	{"a lost end mark does not extend a block to the next one's end", "BEGIN\na = 1\nBEGIN\nb = 2\nEND\n", "BEGIN\na = 1\n"},
	{"a line after a lost end mark is restored", "BEGIN\nWAS a = 1\n", "BEGIN\na = 1\n"},
	{"marks survive a formatter's indentation", "  BEGIN\n  a = 1\n  END\n  WAS   b = 2\n", "  b = 2\n"},
	{"marks survive an editor that strips trailing spaces", "WAS a = '''\nWAS\nWAS '''\n", "a = '''\n\n'''\n"},
	{"text in a string is not a mark", "a = '''\nBEGIN\nEND\nWAS b\n'''\n", "a = '''\nBEGIN\nEND\nWAS b\n'''\n"},
	{"a file that is not TOML is restored too", "a = 1\n{{ a }}\nWAS b\nBEGIN\nc\nEND\n", "a = 1\n{{ a }}\nb\n"},
	{"a mark after other text is not a mark", "a = 1 WAS b\n# BEGIN\nEND\n", "a = 1 WAS b\n# BEGIN\nEND\n"},
}

func TestUnmarkRemovesOnlyWhatTheMarksProveToBeOurs(t *testing.T) {
	for _, c := range unmarkCases {
		t.Run(c.name, func(t *testing.T) { require.Equal(t, expand(c.restored), unmark(expand(c.marked))) })
	}
}

func TestAMistakeLaterInTheFileIsNotCommentedOutWithTheHandler(t *testing.T) {
	require.Equal(t, expand("WAS [CRI.runtimes.nvidia]\nnot TOML\n[debug]\n"), testAddition(false).withoutReplaced(expand("[CRI.runtimes.nvidia]\nnot TOML\n[debug]\n")))
}

// document is decoded TOML of any shape.
type document = map[string]any

// settingsOf decodes text into a flat list of its settings. It returns nil if text is not TOML.
func settingsOf(text string) containerd.Effective {
	var decoded document
	if toml.Unmarshal([]byte(text), &decoded) != nil {
		return nil
	}
	settings := containerd.Effective{}
	var add func(prefix string, table document)
	add = func(prefix string, table document) {
		for key, value := range table {
			inner, isTable := value.(document)
			if isTable {
				add(prefix+key+" ", inner)
			} else {
				settings[prefix+key+" "] = fmt.Sprintf("%#v", value)
			}
		}
	}
	add("", decoded)
	return settings
}

// FuzzMarks installs into a file that holds no edit of ours, and undoes that by the marks alone.
func FuzzMarks(f *testing.F) {
	for _, c := range editCases {
		f.Add(c.before, c.makeDefault)
	}
	for _, c := range unmarkCases {
		f.Add(c.marked, true)
	}
	f.Fuzz(func(t *testing.T, short string, makeDefault bool) {
		text, a := expand(short), testAddition(makeDefault)
		before := settingsOf(text)
		restored := unmark(text)
		if restored != text {
			// TOML allows any text in a string, but our marks are always comments.
			require.False(t, before != nil && !hasComment(text), "unmark changed a file that has no comment")
			return
		}

		edited := a.into(text)
		require.Equal(t, withLineEnd(text), unmark(edited))
		template := a.intoTemplate(text)
		require.Equal(t, withLineEnd(text), unmark(template))
		require.Equal(t, strings.Fields(strings.Join(a.lines(), " ")), strings.Fields(addedTOML(template)))

		// An edit may give invalid TOML, as for an inline table. Install then refuses it.
		after := settingsOf(edited)
		if before == nil || after == nil {
			return
		}
		for _, key := range before.Differences(after) {
			// An array of tables is one value here, so a change inside it cannot be told apart.
			isArray := strings.HasPrefix(before[key], "[]")
			require.True(t, isArray || strings.Contains(key, " containerd runtimes nvidia ") || strings.Contains(key, " containerd "+defaultKey+" "), "%s changed", key)
		}
	})
}

func hasComment(text string) bool {
	parser := unstable.Parser{KeepComments: true}
	for parser.Reset([]byte(text)); parser.NextExpression(); {
		if parser.Expression().Kind == unstable.Comment {
			return true
		}
	}
	return false
}
