package docker

import (
	"testing"

	"github.com/stretchr/testify/require"
)

var nvidia = []string{"runtimes", "nvidia"}

func TestAnEditKeepsTheRestOfTheFile(t *testing.T) {
	for _, c := range []struct{ name, before, after string }{
		{"an empty file becomes an object", " \n", "{\n  \"runtimes\": {\n    \"nvidia\": {}\n  }\n}\n"},
		{"the order and layout of other keys are kept",
			"{\n\t\"z\" : [1,  2],\n\t\"a\": 1e3\n}",
			"{\n\t\"z\" : [1,  2],\n\t\"a\": 1e3,\n\t\"runtimes\": {\n\t\t\"nvidia\": {}\n\t}\n}"},
		{"a runtime joins the others", `{"runtimes": {"a": {}, "b": {}}}`, `{"runtimes": {"a": {}, "b": {}, "nvidia": {}}}`},
		{"a runtime is replaced in place", `{"runtimes": {"nvidia" : {"path": "a"} , "b": {}}}`, `{"runtimes": {"nvidia" : {} , "b": {}}}`},
		{"null makes way for an object", `{"runtimes": null}`, "{\"runtimes\": {\n    \"nvidia\": {}\n  }}"},
		{"a byte order mark and CRLF are kept", "\ufeff{\r\n}\r\n", "\ufeff{\r\n  \"runtimes\": {\r\n    \"nvidia\": {}\r\n  }\r\n}\r\n"},
	} {
		t.Run(c.name, func(t *testing.T) {
			file, err := Parse("daemon.json", c.before)
			require.NoError(t, err)
			file.Set(nvidia, "{}")
			require.Equal(t, c.after, file.String())
			require.Contains(t, file.Settings().Runtimes, "nvidia")
		})
	}
}

func TestRemovingAKeyLeavesValidJSON(t *testing.T) {
	for _, c := range []struct{ name, before, after string }{
		{"the first key", `{"runtimes": {"nvidia": {},"a": {}}}`, `{"runtimes": {"a": {}}}`},
		{"the last key, after a spaced comma", `{"runtimes": {"a": {} , "nvidia": {} }}`, `{"runtimes": {"a": {} }}`},
		{"the only key", `{"runtimes": {"nvidia": {}}}`, `{"runtimes": {}}`},
		{"a missing key", `{"a": 1}`, `{"a": 1}`},
	} {
		t.Run(c.name, func(t *testing.T) {
			file, err := Parse("daemon.json", c.before)
			require.NoError(t, err)
			file.Set(nvidia, "")
			require.Equal(t, c.after, file.String())
		})
	}
}

func TestABadFileGetsAMessageThatNamesTheCause(t *testing.T) {
	for _, c := range []struct{ name, content, complaint string }{
		{"a trailing comma", "{\n\"a\": 1,\n}", "line 3 is not valid JSON"},
		{"a comment", "// Mine.\n{}", "line 1 is not valid JSON"},
		{"a list", "[]", "not a JSON object"},
		{"null", "null", "not a JSON object"},
		{"a key of the wrong type", `{"runtimes": []}`, "runtimes cannot be a JSON array"},
		{"a repeated key", `{"runtimes": {}, "runtimes": {}}`, `"runtimes" appears twice`},
		{"UTF-16", "\xff\xfe{\x00}\x00", "save it as UTF-8"},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := Parse("daemon.json", c.content)
			require.ErrorContains(t, err, c.complaint)
		})
	}
}
