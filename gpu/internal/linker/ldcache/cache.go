// Package ldcache reads, merges and writes glibc's /etc/ld.so.cache.
//
// The file is a table of (name, path) entries that the loader searches by
// bisection, taking the first usable entry of a name. It comes in three
// formats: old, new, and the new one nested in the old. Parse reads all three.
// Marshal writes the new one, which every glibc since 2.2 reads.
package ldcache

import (
	"cmp"
	"slices"
	"sort"

	"nvshim/gpu/internal/linker/platform"
)

// Entry tells the loader where the library of a given name is.
type Entry struct {
	Name      string
	Path      string
	Flags     uint32 // libc flavour and architecture
	OSVersion uint32
	HWCap     uint64 // a bit mask, or an index into Cache.HWCaps
}

// Native returns the entry for a library of this machine's architecture.
func Native(name, path string) Entry {
	return Entry{Name: name, Path: path, Flags: platform.CacheFlags}
}

// IsNative reports whether the entry is for this machine's architecture.
func (e Entry) IsNative() bool {
	return e.Flags == platform.CacheFlags
}

// Cache is the content of a linker cache. The zero value is an empty cache.
type Cache struct {
	// Entries are in the loader's order: descending by CompareNames.
	Entries []Entry
	// HWCaps names the glibc-hwcaps subfolders that entries refer to.
	HWCaps []string
	// Generator is the last line of `ldconfig -p`.
	Generator string
}

// Prefer adds entries ahead of the cache's entries of the same name, so that the loader
// takes the added ones. Added entries of one name keep their order, as do the cache's.
func (c *Cache) Prefer(entries []Entry) {
	added := slices.Clone(entries)
	slices.SortStableFunc(added, func(a, b Entry) int { return CompareNames(b.Name, a.Name) })

	// Merge in place, from the end, because a second copy of a large cache costs page faults.
	unmoved := len(c.Entries)
	c.Entries = append(c.Entries, added...)
	for i, entry := range slices.Backward(added) {
		position := sort.Search(unmoved, func(j int) bool { return CompareNames(entry.Name, c.Entries[j].Name) >= 0 })
		copy(c.Entries[position+i+1:], c.Entries[position:unmoved])
		c.Entries[position+i] = entry
		unmoved = position
	}
}

// CompareNames orders library names as glibc does: runs of digits compare as
// numbers, and a digit sorts after any other character.
func CompareNames(a, b string) int {
	for a != "" && b != "" {
		switch digitA, digitB := isDigit(a[0]), isDigit(b[0]); {
		case digitA && digitB:
			var numberA, numberB int32
			numberA, a = cutNumber(a)
			numberB, b = cutNumber(b)
			if numberA != numberB {
				return cmp.Compare(numberA-numberB, 0)
			}
		case digitA:
			return 1
		case digitB:
			return -1
		case a[0] != b[0]:
			return cmp.Compare(firstChar(a), firstChar(b))
		default:
			a, b = a[1:], b[1:]
		}
	}
	return cmp.Compare(firstChar(a), firstChar(b))
}

func firstChar(s string) platform.Char {
	if s == "" {
		return 0
	}
	return platform.Char(s[0])
}

func isDigit(c byte) bool {
	return '0' <= c && c <= '9'
}

// cutNumber parses the digits at the start of s. It overflows as glibc's int does, so that
// a name with a long run of digits, such as a hash, sorts where the loader looks for it.
func cutNumber(s string) (number int32, rest string) {
	for s != "" && isDigit(s[0]) {
		number, s = number*10+int32(s[0]-'0'), s[1:]
	}
	return number, s
}
