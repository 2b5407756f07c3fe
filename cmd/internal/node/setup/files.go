package setup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/atomicwriter"

	"nvshim/internal/problem"
)

// marker is the first line of each settings file and unit that the installer owns.
const marker = "# Written by the Helm chart nvshim. Change the chart's values, and not this file.\n"

// writeFile replaces a file atomically, unless it has that content already.
func writeFile(path, content string, mode fs.FileMode) (changed bool, err error) {
	if present, err := os.ReadFile(path); err == nil && string(present) == content {
		return false, nil
	}
	err = os.MkdirAll(filepath.Dir(path), 0o755)
	if err == nil {
		err = atomicwriter.WriteFile(path, []byte(content), mode)
	}
	if err != nil {
		return false, problem.Causef("cannot write %s (%w)", path, err).Remedyf("make it writable on the node")
	}
	return true, nil
}

func isOurs(path string) bool {
	content, _ := os.ReadFile(path)
	return strings.HasPrefix(string(content), marker)
}

// isSomebodyElses reports whether there is something at path that the installer did not write.
func isSomebodyElses(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist) && !isOurs(path)
}

func removeIfOurs(path string) error {
	if !isOurs(path) {
		return nil
	}
	return os.Remove(path)
}
