package hook

import (
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"nvshim/gpu/internal/linker/elf"
	"nvshim/gpu/internal/linker/ldcache"
)

// unindexedEntries returns entries for the libraries that were put in the configured
// folders after the cache was written. NVIDIA's toolkit runs ldconfig in every GPU
// container, so some images install libraries and rely on the toolkit to index them.
func (m *image) unindexedEntries(cache *ldcache.Cache, written time.Time) ([]ldcache.Entry, error) {
	folders, err := configuredFolders(m.root)
	if err != nil {
		return nil, err
	}
	var known map[string]string
	var entries []ldcache.Entry
	for _, folder := range folders {
		files, err := m.filesToIndex(folder, cache, written)
		if err != nil {
			return nil, err
		}
		if known == nil && len(files) > 0 {
			known = nativePaths(cache)
		}
		entries = append(entries, m.index(folder.path, files, known)...)
	}
	return entries, nil
}

// filesToIndex returns the files of a folder that the cache may lack. Opening every
// library would slow each start, so modification times narrow the search where they can.
func (m *image) filesToIndex(folder configuredFolder, cache *ldcache.Cache, written time.Time) ([]string, error) {
	info, err := m.root.Stat(folder.path)
	if err != nil || !info.IsDir() || m.isFromEarlierRun(folder.path+"/") {
		return nil, nil //nolint:nilerr // ldconfig also skips a folder that it cannot open.
	}
	if info.ModTime().After(written) || folder.configured.After(written) {
		return m.libraryFiles(folder.path)
	}
	if isReliablyBefore(info.ModTime(), written) && isReliablyBefore(folder.configured, written) {
		return nil, nil
	}

	// The times prove nothing, so the names decide. The system's library folder is exempt:
	// it is large, and the loader searches it even for a name that the cache lacks.
	system := m.libraryFolder()
	if folder.path == system || "/usr"+folder.path == system {
		return nil, nil
	}
	files, err := m.libraryFiles(folder.path)
	return withoutCachedFiles(files, folder.path, cache), err
}

// isReliablyBefore reports whether a file was really modified before the cache was written.
// Reproducible builds give files the cache's own time, or a fixed date from 1970 to 2000.
func isReliablyBefore(modified, written time.Time) bool {
	return modified.Before(written) && modified.UTC().Year() > 2000
}

// withoutCachedFiles drops the files of folder that the cache has an entry for. It judges
// by name alone: the entry of the link liba.so.1 also accounts for liba.so.1.2.3.
func withoutCachedFiles(files []string, folder string, cache *ldcache.Cache) []string {
	if len(files) == 0 {
		return nil
	}
	cached, prefix := map[string]bool{}, folder+"/"
	for _, entry := range cache.Entries {
		file, inFolder := strings.CutPrefix(entry.Path, prefix)
		if inFolder {
			cached[file] = true
		}
	}
	return slices.DeleteFunc(files, func(file string) bool {
		for !cached[file] {
			file = strings.TrimSuffix(file, path.Ext(file))
			if !strings.Contains(file, ".so.") {
				return false
			}
		}
		return true
	})
}

// libraryFiles lists the files of a folder that are named like shared libraries.
func (m *image) libraryFiles(folder string) ([]string, error) {
	files, err := m.root.Names(folder)
	return slices.DeleteFunc(files, func(file string) bool {
		return !strings.HasPrefix(file, "lib") || !strings.Contains(file, ".so")
	}), err
}

// nativePaths maps each library name to the path of its first native entry.
func nativePaths(cache *ldcache.Cache) map[string]string {
	paths := make(map[string]string, len(cache.Entries))
	for _, entry := range slices.Backward(cache.Entries) {
		if entry.IsNative() {
			paths[entry.Name] = entry.Path
		}
	}
	return paths
}

// index returns cache entries for the given files of folder. known maps library names to
// paths: index skips a name whose path exists, and records the names that it adds.
func (m *image) index(folder string, files []string, known map[string]string) []ldcache.Entry {
	resolves := func(name string) bool { return known[name] != "" && m.exists(known[name]) }
	files = slices.DeleteFunc(files, resolves)
	// Of several files with one SONAME, ldconfig takes the highest version.
	highestFirst := func(a, b string) int { return ldcache.CompareNames(b, a) }
	slices.SortFunc(files, highestFirst)

	var entries []ldcache.Entry
	add := func(name, file string) {
		if !resolves(name) {
			known[name] = path.Join(folder, file)
			entries = append(entries, ldcache.Native(name, known[name]))
		}
	}
	for _, file := range files {
		soname, isLibrary := m.soname(path.Join(folder, file))
		if !isLibrary {
			continue
		}
		if soname == "" || (strings.HasSuffix(file, ".so") && strings.HasPrefix(soname, file)) {
			add(file, file)
		}
		// The entry points at the SONAME link if there is one. ldconfig would create a
		// missing link, but pointing at the file itself saves that write.
		i, hasLink := slices.BinarySearchFunc(files, soname, highestFirst)
		if hasLink {
			file = files[i]
		}
		if soname != "" {
			add(soname, file)
		}
	}
	return entries
}

// soname returns a library's SONAME, or false if the file is not a native library.
// ldconfig likewise skips linker scripts, empty files and dangling links.
func (m *image) soname(library string) (string, bool) {
	file, info, err := m.root.OpenRegular(library)
	if err != nil {
		return "", false
	}
	defer file.Close()
	soname, err := elf.Soname(io.NewSectionReader(file, 0, info.Size()))
	return soname, err == nil
}
