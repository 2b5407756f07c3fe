package config

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"nvshim/internal/problem"
)

// parseOwn decodes and validates our settings file. Its errors begin with the line.
func parseOwn(text []byte) (file, error) {
	f := defaults()
	err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&f)
	keys := assignments(text)
	// A file of another format has unknown keys too, but its version is the cause.
	_, hasUnknownKeys := errors.AsType[*toml.StrictMissingError](err)
	if (err == nil || hasUnknownKeys) && f.Version != format {
		return file{}, badValue(keys.lineOf("version"), "version")
	}
	if err != nil {
		return file{}, reword(text, err)
	}
	key := f.badKey()
	if key != "" {
		return file{}, badValue(keys.lineOf(key), key)
	}
	return f, keys.checkConflicts()
}

func badValue(line int, key string) error {
	return problem.Causef("line %d: bad value for %s", line, key).Remedyf("set it to %s", expectedValues()[key])
}

// reword turns the decoder's error, which speaks of Go types, into one for an operator.
func reword(text []byte, err error) error {
	unknown, ok := errors.AsType[*toml.StrictMissingError](err)
	if ok {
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
	key, _, _ := strings.Cut(strings.ToLower(strings.Join(bad.Key(), ".")), ".")
	if expectedValues()[key] != "" && !strings.Contains(reason, "already") {
		return badValue(line, key)
	}
	return badLine(text, line, "is not valid TOML ("+reason+")", "correct that line")
}

// badLine quotes a line that cannot be decoded. If the line has a character that editors
// do not show, badLine names that character instead.
func badLine(text []byte, line int, cause, remedy string) error {
	lines := strings.Split(string(text), "\n")
	content := strings.Trim(lines[min(line, len(lines))-1], " \t\r")
	switch {
	case strings.Contains(content, "\r"):
		return problem.Causef("line %d: a carriage return without a line feed is not valid TOML", line).Remedyf("save the file with LF or CRLF line ends")
	case strings.Contains(content, "\u00a0"):
		return problem.Causef("line %d: a no-break space is not valid TOML", line).Remedyf("type an ordinary space")
	}
	return problem.Causef("line %d: %.100q %s", line, content, cause).Remedyf("%s", remedy)
}

// keysLike returns the keys that begin as the given one does, or else all keys.
func keysLike(key string) []string {
	all := slices.Sorted(maps.Keys(expectedValues()))
	start := key[:min(len(key), 5)]
	like := slices.DeleteFunc(slices.Clone(all), func(known string) bool { return !strings.HasPrefix(known, start) })
	if len(like) == 0 {
		return all
	}
	return like
}
