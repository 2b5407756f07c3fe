package config

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"nvshim/internal/problem"
)

// utf8Text drops a byte-order mark.
func utf8Text(content []byte) ([]byte, error) {
	if bytes.HasPrefix(content, []byte{0xff, 0xfe}) || bytes.HasPrefix(content, []byte{0xfe, 0xff}) {
		return nil, problem.Causef("line 1: the file is UTF-16").Remedyf("save it as UTF-8")
	}
	return bytes.TrimPrefix(content, []byte("\ufeff")), nil
}

func decode(text []byte) (file, error) {
	f := defaults()
	err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&f)
	// A file of another format has unknown keys too, but they are not the cause.
	_, unknownKeys := errors.AsType[*toml.StrictMissingError](err)
	if (err == nil || unknownKeys) && f.Version != format {
		return file{}, badValue(lineOf(text, "version"), "version")
	}
	if err != nil {
		return file{}, explain(text, err)
	}
	return f, nil
}

func badValue(line int, key string) error {
	return problem.Causef("line %d: bad value for %s", line, key).Remedyf("set it to %s", expected()[key])
}

// explain words the decoder's error, which speaks of Go types, for an operator.
func explain(text []byte, err error) error {
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		key := strings.Join(unknown.Errors[0].Key(), ".")
		return problem.Causef("line %d: unknown key %.80q", line, key).Remedyf("use %s", strings.Join(keysLike(key), ", "))
	}
	bad, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return problem.Causef("not valid TOML (%w)", err).Remedyf("correct the file")
	}
	line, _ := bad.Position()
	reason := strings.TrimPrefix(bad.Error(), "toml: ")
	if key, _, _ := strings.Cut(strings.ToLower(strings.Join(bad.Key(), ".")), "."); expected()[key] != "" && !strings.Contains(reason, "already") {
		return badValue(line, key)
	}
	return problem.Causef("line %d: %.80q is not valid TOML (%s)", line, lineText(text, line), reason).Remedyf("correct that line")
}

func lineText(text []byte, line int) string {
	lines := strings.Split(string(text), "\n")
	return strings.TrimSpace(lines[min(line, len(lines))-1])
}

// keysLike returns the keys that begin as the given one does, or else all keys.
func keysLike(key string) []string {
	all := slices.Sorted(maps.Keys(expected()))
	like := slices.DeleteFunc(slices.Clone(all), func(known string) bool { return !strings.HasPrefix(known, key[:min(len(key), 5)]) })
	if len(like) == 0 {
		return all
	}
	return like
}

// lineOf finds a top-level key in text that is known to be valid.
func lineOf(text []byte, key string) int {
	var parser unstable.Parser
	for parser.Reset(text); parser.NextExpression(); {
		if expression := parser.Expression(); expression.Kind == unstable.KeyValue {
			if name := expression.Key(); name.Next() && strings.EqualFold(string(name.Node().Data), key) {
				return parser.Shape(name.Node().Raw).Start.Line
			}
		}
	}
	return 1
}
