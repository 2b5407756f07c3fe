package ldcache

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/fixture"
)

// awkwardNames exercise each branch of glibc's ordering.
var awkwardNames = []string{
	"libz.so.1", "libz.so.10", "libz.so.9", "libz.so", "libz3.so.4", "libZ.so.1", "lib3d.so.2", "lib-a.so", "lib_a.so",
	"libcuda.so.1", "libcudart.so.12", "libpython3.9.so", "libpython3.11.so", "libé.so.1", "libx-98765432109876.so", "libx-7.so",
}

func ldconfig(t *testing.T, args ...string) string {
	t.Helper()
	program := "/sbin/ldconfig.real" // Ubuntu's ldconfig is a script
	if _, err := os.Stat(program); err != nil {
		program = "/sbin/ldconfig"
	}
	cmd := exec.Command(program, args...)
	cmd.Env = []string{"LC_ALL=C"}
	output, err := cmd.Output()
	require.NoError(t, err)
	return string(output)
}

// realCache has ldconfig index a root that holds the given files, and returns the
// cache. A library without a SONAME is entered under its file's name.
func realCache(t *testing.T, format string, files ...string) []byte {
	t.Helper()
	root := t.TempDir()
	fixture.Library(t, root+"/template", "")
	fixture.File(t, root+"/etc/ld.so.conf", "/first\n/second\n")
	for _, file := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(root+file), 0o755))
		require.NoError(t, os.Link(root+"/template", root+file))
	}
	ldconfig(t, "-r", root, "-c", format)
	content, err := os.ReadFile(root + "/etc/ld.so.cache")
	require.NoError(t, err)
	return content
}

func in(folder string, names []string) []string {
	var files []string
	for _, name := range names {
		files = append(files, folder+"/"+name)
	}
	return files
}

// printed is what the real ldconfig reads in a cache.
func printed(t *testing.T, cache []byte) string {
	t.Helper()
	path := t.TempDir() + "/cache"
	require.NoError(t, os.WriteFile(path, cache, 0o600))
	return strings.ReplaceAll(ldconfig(t, "-p", "-C", path), path, "cache")
}

func parse(t *testing.T, file []byte) *Cache {
	t.Helper()
	cache, err := Parse(file)
	require.NoError(t, err)
	return cache
}

func TestLdconfigReadsARewrittenCacheAsTheOriginal(t *testing.T) {
	files := in("/first", awkwardNames)
	type sample struct {
		name    string
		content []byte
	}
	var caches []sample
	for _, format := range []string{"old", "compat", "new"} {
		caches = append(caches, sample{"the " + format + " format", realCache(t, format, files...)})
	}
	if runtime.GOARCH == "amd64" {
		hwcaps := []string{"/first/glibc-hwcaps/x86-64-v2/libz.so.1", "/first/glibc-hwcaps/x86-64-v3/libz.so.1"}
		caches = append(caches, sample{"a cache with hwcaps", realCache(t, "new", append(hwcaps, files...)...)})
	}
	machines, err := os.ReadFile("/etc/ld.so.cache")
	require.NoError(t, err)
	caches = append(caches, sample{"this machine's cache", machines})

	for _, c := range caches {
		t.Run(c.name+" survives", func(t *testing.T) {
			cache := parse(t, c.content)
			require.GreaterOrEqual(t, len(cache.Entries), len(files))
			require.Equal(t, printed(t, c.content), printed(t, cache.Marshal()))
		})
	}
}

func TestPreferGivesTheCacheThatLdconfigWouldBuild(t *testing.T) {
	for stride := 1; stride <= 3; stride++ {
		var added []Entry
		var addedFiles []string
		for i, name := range slices.Concat(awkwardNames, []string{"libzz.so", "lib+.so", "libnvidia-ml.so.1"}) {
			if i%stride == 0 {
				added, addedFiles = append(added, Native(name, "/first/"+name)), append(addedFiles, "/first/"+name)
			}
		}
		present := in("/second", awkwardNames[stride:])

		cache := parse(t, realCache(t, "new", present...))
		cache.Prefer(added)
		require.Equal(t, printed(t, realCache(t, "new", append(present, addedFiles...)...)), printed(t, cache.Marshal()))
	}
}

func TestAnEmptyCacheCanBeFilled(t *testing.T) {
	var cache Cache
	cache.Prefer([]Entry{Native("liba.so.1", "/x/liba.so.1.2"), Native("liba.so.1", "/y/liba.so.1"), Native("libb.so", "/x/libb.so")})
	require.Regexp(t, `^3 libs.*\n\tlibb.so .* /x/libb.so\n\tliba.so.1 .* /x/liba.so.1.2\n\tliba.so.1 .* /y/liba.so.1\n$`, printed(t, cache.Marshal()))
}

func TestDamageIsAnErrorAndNeverAPanic(t *testing.T) {
	for _, format := range []string{"old", "compat", "new"} {
		content := realCache(t, format, "/first/liba.so", "/first/libb.so")
		for size := range bytes.LastIndex(content, []byte(".so")) {
			_, err := Parse(content[:size])
			require.Error(t, err, "%s cut to %d bytes", format, size)
		}
		for i := range content {
			content[i] ^= 0xff
			require.NotPanics(t, func() { _, _ = Parse(content) })
			content[i] ^= 0xff
		}
	}
}

func TestEntriesSharingAHugeStringAreRefused(t *testing.T) {
	cache := Cache{Entries: make([]Entry, 1000)}
	cache.Entries[0].Path = strings.Repeat("x", 1<<20)
	file := cache.Marshal()
	first := file[newHeaderSize : newHeaderSize+newEntrySize]
	for i := range cache.Entries {
		copy(file[newHeaderSize+i*newEntrySize:], first)
	}
	_, err := Parse(file)
	require.ErrorContains(t, err, fmt.Sprint("exceed ", MaxSize))
}
