package capture

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/atomicwriter"
)

const (
	// MaxSize is a size in bytes that no archive reaches, however badly it compresses.
	MaxSize = 16 << 20
	// MaxEntrySize is the most that is kept of one entry.
	MaxEntrySize = 1 << 20

	// The rest of MaxSize is for the list of cuts and for gzip's framing.
	budget = MaxSize - 1<<20
	// entryOverhead covers an entry's tar headers and padding, apart from its name.
	entryOverhead = 2560
	maxCuts       = 1000

	cutMarker = "\n[... cut ...]\n"
)

// Writer collects the entries of an archive. The zero value is empty.
type Writer struct {
	entries map[string][]byte
}

// Add sets the content of an entry. A name that ends in a slash is a folder.
func (w *Writer) Add(name string, content []byte) {
	if w.entries == nil {
		w.entries = map[string][]byte{}
	}
	w.entries[name] = content
}

// Save replaces the file at path atomically, and returns what did not fit.
func (w *Writer) Save(path string) ([]Cut, error) {
	entries, cuts := w.fit()
	list, err := json.MarshalIndent(cuts, "", "  ")
	if err != nil {
		return nil, err
	}
	entries[CutsEntry] = list

	var buffer bytes.Buffer
	compressor := gzip.NewWriter(&buffer)
	archive := tar.NewWriter(compressor)
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		header := tar.Header{Name: name, Mode: 0o644, Size: int64(len(entries[name])), ModTime: time.Now()}
		if strings.HasSuffix(name, "/") {
			header.Typeflag, header.Mode = tar.TypeDir, 0o755
		}
		if err := archive.WriteHeader(&header); err != nil {
			return nil, err
		}
		if _, err := archive.Write(entries[name]); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(archive.Close(), compressor.Close()); err != nil {
		return nil, err
	}
	return cuts, atomicwriter.WriteFile(path, buffer.Bytes(), 0o644)
}

// fit takes the smallest entries first, so that long logs cannot crowd out facts.
func (w *Writer) fit() (map[string][]byte, []Cut) {
	names := slices.SortedFunc(maps.Keys(w.entries), func(a, b string) int {
		return cmp.Or(cmp.Compare(len(w.entries[a]), len(w.entries[b])), strings.Compare(a, b))
	})
	entries, cuts, room := map[string][]byte{}, []Cut{}, budget
	for _, name := range names {
		content := shorten(w.entries[name])
		if cost := entryOverhead + len(name) + len(content); cost <= room {
			room -= cost
			entries[name] = content
		}
		kept, found := entries[name]
		if size := len(w.entries[name]); (!found || len(kept) < size) && len(cuts) < maxCuts {
			cuts = append(cuts, Cut{Name: name, Size: size, Kept: len(kept)})
		}
	}
	return entries, cuts
}

// shorten keeps both ends, because a log tells most at its start and at its end.
func shorten(content []byte) []byte {
	if len(content) <= MaxEntrySize {
		return content
	}
	half := (MaxEntrySize - len(cutMarker)) / 2
	return slices.Concat(content[:half], []byte(cutMarker), content[len(content)-half:])
}
