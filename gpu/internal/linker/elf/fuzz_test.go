package elf

import (
	"bytes"
	stdelf "debug/elf"
	"encoding/binary"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/linker/platform"
)

const (
	tinySoname  = "liba.so.1"
	tinySection = ".note.test"
	tinyNote    = `{"a":1}`
)

// tinyLibrary builds a native library with a SONAME and a note in about 400 bytes. In
// gcc's 15 KiB, most of a fuzzer's changes would fall on bytes that the reader skips.
func tinyLibrary(t testing.TB) []byte {
	t.Helper()
	type layout struct {
		Header   stdelf.Header64
		Segments [2]stdelf.Prog64
		Sections [2]stdelf.Section64
		Dynamic  [3]stdelf.Dyn64
		Note     [3]uint32
	}
	const segments, sections, dynamic, note, owner = 64, 176, 304, 352, "test\x00\x00\x00\x00"
	const noteSize = noteHeaderSize + len(owner) + len(tinyNote) + 1
	const names, namesAt = "\x00" + tinySoname + "\x00" + tinySection + "\x00", uint64(note + noteSize)
	file, err := binary.Append(nil, le, layout{
		Header: stdelf.Header64{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, Type: typeShared, Machine: platform.ELFMachine,
			Phoff: segments, Phentsize: 56, Phnum: 2, Shoff: sections, Shentsize: sectionSize, Shnum: 2,
		},
		Segments: [2]stdelf.Prog64{{Type: segmentLoad, Filesz: 4096}, {Type: segmentDynamic, Off: dynamic, Filesz: 48}},
		Sections: [2]stdelf.Section64{
			{Off: namesAt, Size: uint64(len(names))},
			{Name: uint32(len(tinySoname) + 2), Off: note, Size: uint64(noteSize)},
		},
		Dynamic: [3]stdelf.Dyn64{{Tag: tagStrings, Val: namesAt}, {Tag: tagSoname, Val: 1}},
		Note:    [3]uint32{5, uint32(len(tinyNote) + 1)},
	})
	require.NoError(t, err)
	return append(file, owner+tinyNote+"\x00"+names...)
}

// tinyLibrary32 builds a 32-bit library with a SONAME.
func tinyLibrary32(t testing.TB) []byte {
	t.Helper()
	type layout struct {
		Header   stdelf.Header32
		Segments [2]stdelf.Prog32
		Dynamic  [3]stdelf.Dyn32
	}
	const segments, dynamic, names = 52, 116, 140
	file, err := binary.Append(nil, le, layout{
		Header: stdelf.Header32{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', 1, 1, 1}, Type: typeShared, Machine: platform.ELFMachine32,
			Phoff: segments, Phentsize: 32, Phnum: 2,
		},
		Segments: [2]stdelf.Prog32{{Type: segmentLoad, Filesz: 4096}, {Type: segmentDynamic, Off: dynamic, Filesz: 24}},
		Dynamic:  [3]stdelf.Dyn32{{Tag: tagStrings, Val: names}, {Tag: tagSoname}},
	})
	require.NoError(t, err)
	return append(file, tinySoname+"\x00"...)
}

func TestTheFuzzSeedsAreReadInFull(t *testing.T) {
	file := bytes.NewReader(tinyLibrary(t))
	soname, err := Soname(file)
	require.NoError(t, err)
	require.Equal(t, tinySoname, soname)
	require.Equal(t, tinyNote, string(Note(file, tinySection)))
	require.Nil(t, Note(file, ".note"), "a section's name must match in full")

	soname, err = Soname32(bytes.NewReader(tinyLibrary32(t)))
	require.NoError(t, err)
	require.Equal(t, tinySoname, soname)
}

// countingReader adds up the bytes that were asked for, and so allocated.
type countingReader struct {
	io.ReaderAt
	requested int
}

func (r *countingReader) ReadAt(buffer []byte, offset int64) (int, error) {
	r.requested += len(buffer)
	return r.ReaderAt.ReadAt(buffer, offset)
}

// FuzzLibrary checks that no file makes the reader panic, allocate much, or return bytes
// that the file does not hold.
func FuzzLibrary(f *testing.F) {
	f.Add(tinyLibrary(f))
	f.Add(tinyLibrary32(f))
	f.Fuzz(func(t *testing.T, content []byte) {
		file := &countingReader{ReaderAt: bytes.NewReader(content)}
		for _, read := range []func(io.ReaderAt) (string, error){Soname, Soname32} {
			soname, err := read(file)
			if err != nil {
				require.ErrorIs(t, err, ErrNotNative)
			}
			if soname != "" {
				require.LessOrEqual(t, len(soname), maxNameLength)
				require.NotContains(t, soname, "\x00")
				require.Contains(t, string(content), soname+"\x00")
			}
		}
		require.Contains(t, string(content), string(Note(file, tinySection)))
		require.Less(t, file.requested, 512<<10)
	})
}
