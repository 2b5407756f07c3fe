// Package config reads the settings file that the shim and nvshim share.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"nvshim/gpu"
)

// Path is where the settings live.
const Path = "/etc/containerd-shim-nvidia/config.toml"

const format = 1

// expected says, for each key, what its value should be.
func expected() map[string]string {
	return map[string]string{
		"version":       "1, the format that this release reads",
		"probe_timeout": `a positive duration in quotes, such as "90s"`,
		"search_paths":  `a list of absolute folders, such as ["/opt/nvidia/lib"]`,
	}
}

type file struct {
	Version      *int     `toml:"version"`
	ProbeTimeout *string  `toml:"probe_timeout"`
	SearchPaths  []string `toml:"search_paths"`
}

// Load reads the settings at Path. No file means the defaults.
func Load() (gpu.Settings, error) {
	return load(Path)
}

func load(path string) (gpu.Settings, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return gpu.Settings{}, nil
	}
	if err != nil {
		return gpu.Settings{}, fmt.Errorf("cannot read the settings (%w): make it a readable file, or remove it to use the defaults", err)
	}
	settings, err := parse(bytes.TrimPrefix(text, []byte("\ufeff")))
	if err != nil {
		return gpu.Settings{}, fmt.Errorf("%s, %w", path, err)
	}
	return settings, nil
}

func parse(text []byte) (gpu.Settings, error) {
	if bytes.HasPrefix(text, []byte{0xff, 0xfe}) || bytes.HasPrefix(text, []byte{0xfe, 0xff}) {
		return gpu.Settings{}, errors.New("line 1: the file is UTF-16: save it as UTF-8")
	}
	var f file
	err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&f)
	// A file of another format has unknown keys too, but they are not the cause.
	_, unknownKeys := errors.AsType[*toml.StrictMissingError](err)
	if (err == nil || unknownKeys) && f.Version != nil && *f.Version != format {
		return gpu.Settings{}, badValue(lineOf(text, "version"), "version")
	}
	if err != nil {
		return gpu.Settings{}, explain(text, err)
	}

	var settings gpu.Settings
	if f.ProbeTimeout != nil {
		if settings.ProbeTimeout, err = time.ParseDuration(*f.ProbeTimeout); err != nil || settings.ProbeTimeout <= 0 {
			return gpu.Settings{}, badValue(lineOf(text, "probe_timeout"), "probe_timeout")
		}
	}
	if slices.ContainsFunc(f.SearchPaths, func(path string) bool { return !filepath.IsAbs(path) }) {
		return gpu.Settings{}, badValue(lineOf(text, "search_paths"), "search_paths")
	}
	settings.SearchPaths = f.SearchPaths
	return settings, nil
}

func badValue(line int, key string) error {
	return fmt.Errorf("line %d: bad value for %s: set it to %s", line, key, expected()[key])
}

// explain words the decoder's error, which speaks of Go types, for an operator.
func explain(text []byte, err error) error {
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		keys := slices.Sorted(maps.Keys(expected()))
		return fmt.Errorf("line %d: unknown key %q: use %s", line, strings.Join(unknown.Errors[0].Key(), "."), strings.Join(keys, ", "))
	}
	bad, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return fmt.Errorf("not valid TOML (%w): correct the file", err)
	}
	line, _ := bad.Position()
	reason := strings.TrimPrefix(bad.Error(), "toml: ")
	if key, _, _ := strings.Cut(strings.ToLower(strings.Join(bad.Key(), ".")), "."); expected()[key] != "" && !strings.Contains(reason, "already") {
		return badValue(line, key)
	}
	lines := strings.Split(string(text), "\n")
	return fmt.Errorf("line %d: %.80q is not valid TOML (%s): correct that line", line, strings.TrimSpace(lines[min(line, len(lines))-1]), reason)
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
