package hook

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/linker/elf"
	"nvshim/gpu/internal/linker/ldcache"
	"nvshim/gpu/internal/linker/platform"
)

const cachePath = "/etc/ld.so.cache"

// mergedCache returns the image's linker cache with the driver in it. Whatever
// else the loader found before, it finds at the same path afterwards.
func (m *image) mergedCache() (*ldcache.Cache, error) {
	cache, written, err := m.readCache()
	if err != nil {
		return nil, err
	}
	cache.Entries = slices.DeleteFunc(cache.Entries, func(e ldcache.Entry) bool { return m.isFromEarlierRun(e.Path) })

	// NVIDIA's toolkit runs ldconfig in every GPU container, so there are images
	// that install libraries and rely on it to index them.
	folders, err := configuredFolders(m.root)
	if err != nil {
		return nil, err
	}
	var known map[string]string
	var unindexed []ldcache.Entry
	for _, folder := range folders {
		info, err := m.root.Stat(folder.path)
		if err != nil || !info.IsDir() || m.isFromEarlierRun(folder.path+"/") {
			continue
		}
		if !info.ModTime().After(written) && !folder.since.After(written) {
			continue
		}
		if known == nil {
			known = nativePaths(cache)
		}
		entries, err := m.index(folder.path, known)
		if err != nil {
			return nil, err
		}
		unindexed = append(unindexed, entries...)
	}

	compat, err := m.compatEntries()
	if err != nil {
		return nil, err
	}
	cache.Prefer(slices.Concat(compat, m.driverEntries(), unindexed))
	return cache, nil
}

// isFromEarlierRun reports whether a library is in a folder that only this hook
// puts on the search path.
func (m *image) isFromEarlierRun(library string) bool {
	return strings.HasPrefix(library, driver.Folder+"/") ||
		(strings.HasPrefix(library, compatFolder+"/") && strings.Contains(m.earlierDropIn, compatFolder))
}

// readCache returns the cache and the time it was written. Like the loader, it
// takes a malformed cache for a missing one.
func (m *image) readCache() (*ldcache.Cache, time.Time, error) {
	content, info, err := m.root.ReadFile(cachePath, ldcache.MaxSize)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, time.Time{}, err
	}
	if len(content) > 0 {
		cache, err := ldcache.Parse(content)
		if err == nil {
			return cache, info.ModTime(), nil
		}
		m.warnings = append(m.warnings, fmt.Errorf("ignoring %s: %w", cachePath, err))
	}
	return &ldcache.Cache{}, time.Time{}, nil
}

func (m *image) driverEntries() []ldcache.Entry {
	var entries []ldcache.Entry
	for _, f := range m.plan.Files {
		if f.Kind != driver.Library && f.Kind != driver.Library32 {
			continue
		}
		for _, name := range f.LoadNames() {
			entry := ldcache.Native(name, path.Join(f.Kind.Folder(), name))
			if f.Kind == driver.Library32 {
				entry.Flags = platform.CacheFlags32
			}
			entries = append(entries, entry)
		}
	}
	return entries
}

// nativePaths maps each name to the path of its first entry.
func nativePaths(cache *ldcache.Cache) map[string]string {
	paths := make(map[string]string, len(cache.Entries))
	for _, entry := range slices.Backward(cache.Entries) {
		if entry.IsNative() {
			paths[entry.Name] = entry.Path
		}
	}
	return paths
}

// index returns entries for the libraries in folder whose names do not lead to a
// file yet, and adds them to known.
func (m *image) index(folder string, known map[string]string) ([]ldcache.Entry, error) {
	resolves := func(name string) bool {
		if known[name] == "" {
			return false
		}
		_, err := m.root.Stat(known[name])
		return err == nil
	}
	files, err := m.root.Names(folder)
	if err != nil {
		return nil, err
	}
	files = slices.DeleteFunc(files, func(file string) bool {
		return !strings.HasPrefix(file, "lib") || !strings.Contains(file, ".so") || resolves(file)
	})
	// Of several files with one SONAME, ldconfig takes the newest.
	newestFirst := func(a, b string) int { return ldcache.CompareNames(b, a) }
	slices.SortFunc(files, newestFirst)

	var entries []ldcache.Entry
	add := func(name, file string) {
		if !resolves(name) {
			known[name] = path.Join(folder, file)
			entries = append(entries, ldcache.Native(name, known[name]))
		}
	}
	for _, file := range files {
		soname, ok := m.soname(path.Join(folder, file))
		if !ok {
			continue
		}
		if soname == "" || (strings.HasSuffix(file, ".so") && strings.HasPrefix(soname, file)) {
			add(file, file)
		}
		// ldconfig would create a missing SONAME link. Pointing at the file spares
		// the image that write.
		if i, linked := slices.BinarySearchFunc(files, soname, newestFirst); linked {
			file = files[i]
		}
		if soname != "" {
			add(soname, file)
		}
	}
	return entries, nil
}

// soname reports false for anything but a native library, as ldconfig passes
// over linker scripts, empty files and dangling links.
func (m *image) soname(library string) (string, bool) {
	file, info, err := m.root.OpenRegular(library)
	if err != nil {
		return "", false
	}
	defer file.Close()
	soname, err := elf.Soname(io.NewSectionReader(file, 0, info.Size()))
	return soname, err == nil
}
