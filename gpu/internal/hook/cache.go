package hook

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/linker/ldcache"
	"nvshim/gpu/internal/linker/platform"
)

const cachePath = "/etc/ld.so.cache"

// mergedCache returns the image's linker cache with the driver's libraries added. Every
// other library that the loader found before keeps its path.
func (m *image) mergedCache() (*ldcache.Cache, error) {
	cache, written, err := m.readCache()
	if err != nil {
		return nil, err
	}
	cache.Entries = slices.DeleteFunc(cache.Entries, func(e ldcache.Entry) bool { return m.isFromEarlierRun(e.Path) })

	unindexed, err := m.unindexedEntries(cache, written)
	if err != nil {
		return nil, err
	}
	compat, err := m.compatEntries()
	if err != nil {
		return nil, err
	}
	cache.Prefer(slices.Concat(compat, m.driverEntries(), unindexed))
	return cache, nil
}

// isFromEarlierRun reports whether a library is in a folder that only this hook
// puts on the search path. An image that was saved from a GPU container lists such folders.
func (m *image) isFromEarlierRun(library string) bool {
	return strings.HasPrefix(library, driver.Folder+"/") ||
		(strings.HasPrefix(library, compatFolder+"/") && strings.Contains(m.earlierDropIn, compatFolder))
}

// readCache returns the cache and the time it was written. Like the loader, it
// treats a malformed cache as a missing one. A missing cache is empty, and has the zero time.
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
