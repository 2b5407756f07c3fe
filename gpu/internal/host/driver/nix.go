package driver

import (
	"bytes"
	"os"
	"slices"
	"strings"
)

const nixStore = "/nix/store/"

// storePaths returns the folders of the host's Nix store that the driver's tools refer to. On
// NixOS, the tools' loader and libraries exist only there.
func storePaths(files []File) []string {
	if _, err := os.Stat(nixStore); err != nil {
		return nil
	}
	var paths []string
	for _, f := range files {
		if f.Kind != Tool {
			continue
		}
		content, _ := os.ReadFile(f.Source)
		for _, rest := range bytes.Split(content, []byte(nixStore))[1:] {
			end := bytes.IndexFunc(rest, func(r rune) bool { return r <= ' ' || strings.ContainsRune(`/:"'`, r) })
			// The name of a store folder begins with a hash. Requiring that length rules out
			// "..".
			const hashLength = 32
			if end <= hashLength {
				continue
			}
			folder := nixStore + string(rest[:end])
			info, err := os.Lstat(folder)
			if err == nil && info.IsDir() {
				paths = append(paths, folder)
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}
