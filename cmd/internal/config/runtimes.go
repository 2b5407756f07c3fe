package config

import (
	"slices"

	"github.com/pelletier/go-toml/v2"
)

// Runtimes returns the OCI runtimes that nvshim-runc tries, in order. Every
// container needs them, so a mistake in another key does not count here.
func Runtimes() []string {
	return runtimes(Path, ToolkitPath)
}

func runtimes(path, toolkitPath string) []string {
	var keys struct {
		Ours   []string `toml:"runtimes"`
		Theirs struct {
			Runtimes []string `toml:"runtimes"`
		} `toml:"nvidia-container-runtime"`
	}
	_, content, _ := readInForce(path, toolkitPath)
	text, _ := utf8Text(content)
	// The decoder keeps what it has read before a mistake.
	_ = toml.Unmarshal(text, &keys)
	if configured := slices.Concat(keys.Ours, keys.Theirs.Runtimes); len(configured) > 0 {
		return configured
	}
	return []string{"runc", "crun"}
}
