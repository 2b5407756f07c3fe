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
	// MaxSize is the limit on an archive's size in bytes. An archive stays below it even if
	// its content does not compress.
	MaxSize = 16 << 20
	// MaxEntrySize is the largest number of bytes that the archive keeps of one entry.
	MaxEntrySize = 1 << 20

	// budget is the space for the entries, in bytes. The rest of MaxSize is reserved for the
	// list of cuts and for gzip's framing.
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

// Save replaces the file at path atomically, and returns the entries that it had to shorten
// or leave out.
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

// fit returns the entries that fit in the budget, and the cuts that this took. It adds the
// smallest entries first, so that long logs cannot crowd out the host's facts.
func (w *Writer) fit() (map[string][]byte, []Cut) {
	names := slices.SortedFunc(maps.Keys(w.entries), func(a, b string) int {
		return cmp.Or(cmp.Compare(len(w.entries[a]), len(w.entries[b])), strings.Compare(a, b))
	})
	entries, cuts, room := map[string][]byte{}, []Cut{}, budget
	for _, name := range names {
		content := shorten(w.entries[name])
		cost := entryOverhead + len(name) + len(content)
		if cost <= room {
			room -= cost
			entries[name] = content
		}
		kept, found := entries[name]
		size := len(w.entries[name])
		wasCut := !found || len(kept) < size
		if wasCut && len(cuts) < maxCuts {
			cuts = append(cuts, Cut{Name: name, Size: size, Kept: len(kept)})
		}
	}
	return entries, cuts
}

// shorten reduces content to MaxEntrySize by removing its middle, because the start and the
// end of a log are its most useful parts.
func shorten(content []byte) []byte {
	if len(content) <= MaxEntrySize {
		return content
	}
	half := (MaxEntrySize - len(cutMarker)) / 2
	return slices.Concat(content[:half], []byte(cutMarker), content[len(content)-half:])
}
