// Package elf reads the name that a shared library is loaded by, and its notes.
//
// This package replaces debug/elf, which would bring DWARF and two decompressors
// into the shim and is not meant for files from an untrusted image.
package elf

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"

	"nvshim/gpu/internal/linker/platform"
)

// ErrNotNative means that the file is not a well-formed shared library for
// this machine's architecture.
var ErrNotNative = errors.New("not a shared library for this architecture")

const (
	typeShared = 3
	headerSize = 64 // A 32-bit header is shorter, but no library ends right after it.

	segmentLoad    = 1
	segmentDynamic = 2

	tagEnd     = 0
	tagStrings = 5
	tagSoname  = 14

	maxSegments    = 256
	maxDynamicSize = 64 << 10
	maxNameLength  = 255
)

var le = binary.LittleEndian

type segment struct {
	kind                  uint32
	offset, address, size uint64
}

// class says where the 32-bit or the 64-bit format keeps the fields that we read.
type class struct {
	ident    string
	machine  uint16
	wordSize int
	// segmentSize is the size of an entry in the segment table.
	segmentSize int
	// These are the offsets of e_phoff and e_phentsize in the file's header. e_phnum follows e_phentsize.
	segmentTableAt, segmentSizeAt int
	// These are the offsets of p_offset and p_filesz in a segment's entry. p_vaddr follows p_offset.
	offsetAt, fileSizeAt int
}

var (
	native = class{
		ident: "\x7fELF\x02\x01", machine: platform.ELFMachine, wordSize: 8,
		segmentSize: 56, segmentTableAt: 32, segmentSizeAt: 54, offsetAt: 8, fileSizeAt: 32,
	}
	i386 = class{
		ident: "\x7fELF\x01\x01", machine: platform.ELFMachine32, wordSize: 4,
		segmentSize: 32, segmentTableAt: 28, segmentSizeAt: 42, offsetAt: 4, fileSizeAt: 16,
	}
)

func (c class) word(field []byte) uint64 {
	if c.wordSize == 4 {
		return uint64(le.Uint32(field))
	}
	return le.Uint64(field)
}

// Soname returns a native library's DT_SONAME, or "" if it has none.
func Soname(file io.ReaderAt) (string, error) {
	return native.soname(file)
}

// Soname32 is Soname for a 32-bit library.
func Soname32(file io.ReaderAt) (string, error) {
	return i386.soname(file)
}

func (c class) soname(file io.ReaderAt) (string, error) {
	segments, err := c.readSegments(file)
	if err != nil {
		return "", err
	}
	for _, s := range segments {
		if s.kind == segmentDynamic {
			return c.sonameIn(file, s, segments)
		}
	}
	return "", ErrNotNative
}

func (c class) readHeader(file io.ReaderAt) ([]byte, error) {
	header := readUpTo(file, 0, headerSize)
	if len(header) < headerSize || !bytes.HasPrefix(header, []byte(c.ident)) ||
		le.Uint16(header[16:]) != typeShared || le.Uint16(header[18:]) != c.machine ||
		int(le.Uint16(header[c.segmentSizeAt:])) != c.segmentSize {
		return nil, ErrNotNative
	}
	return header, nil
}

func (c class) readSegments(file io.ReaderAt) ([]segment, error) {
	header, err := c.readHeader(file)
	if err != nil {
		return nil, err
	}
	count := min(int(le.Uint16(header[c.segmentSizeAt+2:])), maxSegments)
	var segments []segment
	table := readUpTo(file, c.word(header[c.segmentTableAt:]), uint64(count*c.segmentSize))
	for ; len(table) >= c.segmentSize; table = table[c.segmentSize:] {
		segments = append(segments, segment{
			kind:    le.Uint32(table),
			offset:  c.word(table[c.offsetAt:]),
			address: c.word(table[c.offsetAt+c.wordSize:]),
			size:    c.word(table[c.fileSizeAt:]),
		})
	}
	return segments, nil
}

func (c class) sonameIn(file io.ReaderAt, dynamic segment, segments []segment) (string, error) {
	var stringTable, nameIndex uint64
	named := false
	table := readUpTo(file, dynamic.offset, min(dynamic.size, maxDynamicSize))
	if len(table) == 0 {
		return "", ErrNotNative
	}
	for entrySize := 2 * c.wordSize; len(table) >= entrySize && c.word(table) != tagEnd; table = table[entrySize:] {
		tag, value := c.word(table), c.word(table[c.wordSize:])
		switch tag {
		case tagStrings:
			stringTable = value
		case tagSoname:
			nameIndex, named = value, true
		}
	}
	if !named {
		return "", nil
	}
	address := stringTable + nameIndex
	for _, s := range segments {
		if s.kind != segmentLoad || address < s.address || address-s.address >= s.size {
			continue
		}
		name, _, terminated := bytes.Cut(readUpTo(file, s.offset+address-s.address, maxNameLength+1), []byte{0})
		if terminated {
			return string(name), nil
		}
	}
	return "", ErrNotNative
}

// readUpTo returns as many of the bytes as could be read. Callers treat a short result as
// a malformed file, whatever its cause.
func readUpTo(file io.ReaderAt, offset, size uint64) []byte {
	if offset > math.MaxInt64-size {
		return nil
	}
	buffer := make([]byte, size)
	n, _ := file.ReadAt(buffer, int64(offset))
	return buffer[:n]
}
