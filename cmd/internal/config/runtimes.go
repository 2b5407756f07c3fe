package config

import (
	"fmt"
	"slices"
	"strings"
)

// LoadRuntimes returns the OCI runtimes that nvshim-runc tries, in order. Containers
// without GPUs need them too, so a mistake in another key is not an error here. A mistake
// that may hide the operator's choice of runtime is an error, because that runtime may be
// a sandbox.
func LoadRuntimes() ([]string, error) {
	return loadRuntimes(Path, ToolkitPath)
}

func loadRuntimes(path, toolkitPath string) ([]string, error) {
	source, text, err := readFirst(path, toolkitPath)
	if err != nil {
		return nil, err
	}
	parse := parseOwn
	if source == toolkitPath {
		parse = parseToolkit
	}
	f, err := parse(text)
	if err != nil {
		var ok bool
		f, ok = salvageRuntimes(text)
		if !ok {
			return nil, fmt.Errorf("%s, %w", source, err)
		}
	}
	if f.Runtimes == nil {
		return []string{"runc", "crun"}, nil
	}
	return f.Runtimes, nil
}

// salvageRuntimes reads only the runtimes key of a file that has a mistake. The key has
// the same name in NVIDIA's file. ok is false if the mistake may be in that key.
func salvageRuntimes(text []byte) (f file, ok bool) {
	lines := uncommentedLines(text)
	mentionsKey := func(line string) bool {
		line = strings.ToLower(strings.TrimSpace(line))
		return strings.HasPrefix(line, "runtime") || strings.Contains(line, "runtimes")
	}
	first := slices.IndexFunc(lines, mentionsKey)
	if first < 0 {
		return file{}, true
	}
	if slices.ContainsFunc(lines[first+1:], mentionsKey) {
		return file{}, false
	}
	// The list may take several lines.
	for last := first; last < len(lines); last++ {
		f, err := parseOwn([]byte(strings.Join(lines[first:last+1], "\n")))
		if err == nil {
			return f, true
		}
	}
	return file{}, false
}
