package config

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"

	"github.com/pelletier/go-toml/v2"
)

// LoadRuntimes returns the OCI runtimes that nvshim-runc tries, in order. Containers
// without GPUs need them too, so a mistake in another key is not an error here.
//
// After an error, the list is a best guess. It serves to stop the containers that exist, but
// not to create one, because the runtime that the operator meant may be a sandbox.
func LoadRuntimes() ([]string, error) {
	return loadRuntimes(Path, ToolkitPath, OperatorPath)
}

func loadRuntimes(path string, toolkitPaths ...string) ([]string, error) {
	source, text, err := readFirst(append([]string{path}, toolkitPaths...)...)
	runtimes := decodeRuntimes(text)
	// This finds the lines that set the key, or that try to.
	keys := regexp.MustCompile(`(?im)(?:^|\r)[\t\pZ]*(?:[\w-]+\.)?(runtime|["']runtimes["'])`).FindAllSubmatchIndex(text, -1)
	if len(keys) > 0 {
		start := keys[len(keys)-1][2]
		if runtimes == nil {
			// The decoder may have stopped at a mistake before the key.
			runtimes = decodeRuntimes(text[start:])
		}
		// NVIDIA's file may have an empty list, or empty items.
		if runtimes == nil || len(keys) > 1 || (source == path && !areRuntimes(runtimes)) {
			err = fmt.Errorf("%s, %w", source, badValue(1+bytes.Count(text[:start], []byte("\n")), "runtimes"))
		}
	}
	runtimes = withoutEmpty(runtimes)
	if len(runtimes) == 0 {
		return []string{"runc", "crun"}, err
	}
	return runtimes, err
}

// decodeRuntimes reads only the runtimes key, in our format or NVIDIA's. It returns nil if the
// key is absent or cannot be decoded.
func decodeRuntimes(text []byte) []string {
	var keys struct {
		Ours    []string `toml:"runtimes"`
		Toolkit struct {
			Runtimes []string `toml:"runtimes"`
		} `toml:"nvidia-container-runtime"`
	}
	// The decoder keeps what it has read before a mistake.
	_ = toml.Unmarshal(text, &keys)
	if keys.Ours != nil {
		return keys.Ours
	}
	return keys.Toolkit.Runtimes
}

func withoutEmpty(items []string) []string {
	return slices.DeleteFunc(items, func(item string) bool { return item == "" })
}
