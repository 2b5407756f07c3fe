package hook

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"nvshim/gpu/internal/rootfs"
)

const (
	confPath = "/etc/ld.so.conf"

	maxConfSize = 1 << 20
	// maxConfItems bounds the files and folders that the configuration names.
	maxConfItems = 4096
)

// configuredFolder is a folder that the image's ld.so.conf names.
type configuredFolder struct {
	path string
	// configured is the modification time of the file that names the folder.
	configured time.Time
}

// configuredFolders returns the folders in the order of the configuration.
func configuredFolders(root *rootfs.Root) ([]configuredFolder, error) {
	reader := confReader{root: root, seen: map[string]bool{}}
	err := reader.read(confPath)
	return reader.folders, err
}

type confReader struct {
	root *rootfs.Root
	// seen holds the files, patterns and folders met so far, which also ends include loops.
	seen    map[string]bool
	folders []configuredFolder
}

// isNew marks an item as seen, and reports whether it was new.
func (r *confReader) isNew(item string) bool {
	if r.seen[item] {
		return false
	}
	r.seen[item] = true
	return true
}

func (r *confReader) read(file string) error {
	if !r.isNew(file) {
		return nil
	}
	content, info, err := r.root.ReadFile(file, maxConfSize)
	if errors.Is(err, rootfs.ErrTooLarge) {
		return err
	}
	// Like ldconfig, go on without a file that cannot be read.
	for line := range strings.Lines(string(content)) {
		if len(r.seen) > maxConfItems {
			return fmt.Errorf("%s names over %d files and folders", confPath, maxConfItems)
		}
		if err := r.readLine(line, file, info.ModTime()); err != nil {
			return err
		}
	}
	return nil
}

// readLine handles one line of file, which is a folder, an include or a comment.
func (r *confReader) readLine(line, file string, modified time.Time) error {
	line, _, _ = strings.Cut(line, "#")
	words := strings.Fields(line)
	if len(words) < 2 || words[0] != "include" {
		folder := path.Clean(strings.TrimSpace(line))
		if path.IsAbs(folder) && r.isNew(folder) {
			r.folders = append(r.folders, configuredFolder{path: folder, configured: modified})
		}
		return nil
	}
	for _, pattern := range words[1:] {
		if !path.IsAbs(pattern) {
			pattern = path.Join(path.Dir(file), pattern)
		}
		if err := r.include(pattern); err != nil {
			return err
		}
	}
	return nil
}

// include reads the files that match pattern. Only its last element may have wildcards.
func (r *confReader) include(pattern string) error {
	if !r.isNew("include " + pattern) {
		return nil
	}
	folder, filePattern := path.Split(pattern)
	// Like ldconfig, go on without a folder that cannot be listed.
	names, _ := r.root.Names(folder)
	slices.Sort(names)
	for _, name := range names {
		matched, _ := path.Match(filePattern, name)
		if matched && name[0] != '.' {
			if err := r.read(path.Join(folder, name)); err != nil {
				return err
			}
		}
	}
	return nil
}
