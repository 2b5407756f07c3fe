// Package elf reads the name that a shared library is loaded by, and its notes.
//
// It stands in for debug/elf, which would bring DWARF and two decompressors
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
	headerSize = 64 // a 32-bit header is shorter, but more follows it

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

// class describes the files of one word size, by the offsets of their fields.
type class struct {
	ident    string
	machine  uint16
	wordSize int
	// In the file's header. The size and count of entries are neighbours.
	segmentTable, segmentShape int
	// In a segment's header, where the address follows the offset.
	segmentSize, segmentOffset, segmentFileSize int
}

var (
	native = class{ident: "\x7fELF\x02\x01", machine: platform.ELFMachine, wordSize: 8, segmentTable: 32, segmentShape: 54, segmentSize: 56, segmentOffset: 8, segmentFileSize: 32}
	i386   = class{ident: "\x7fELF\x01\x01", machine: platform.ELFMachine32, wordSize: 4, segmentTable: 28, segmentShape: 42, segmentSize: 32, segmentOffset: 4, segmentFileSize: 16}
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
		int(le.Uint16(header[c.segmentShape:])) != c.segmentSize {
		return nil, ErrNotNative
	}
	return header, nil
}

func (c class) readSegments(file io.ReaderAt) ([]segment, error) {
	header, err := c.readHeader(file)
	if err != nil {
		return nil, err
	}
	count := min(int(le.Uint16(header[c.segmentShape+2:])), maxSegments)
	var segments []segment
	for table := readUpTo(file, c.word(header[c.segmentTable:]), uint64(count*c.segmentSize)); len(table) >= c.segmentSize; table = table[c.segmentSize:] {
		segments = append(segments, segment{
			kind:    le.Uint32(table),
			offset:  c.word(table[c.segmentOffset:]),
			address: c.word(table[c.segmentOffset+c.wordSize:]),
			size:    c.word(table[c.segmentFileSize:]),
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
		switch value := c.word(table[c.wordSize:]); c.word(table) {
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

// readUpTo returns what could be read. Callers take a short result for a
// malformed file, whatever its cause.
func readUpTo(file io.ReaderAt, offset, size uint64) []byte {
	if offset > math.MaxInt64-size {
		return nil
	}
	buffer := make([]byte, size)
	n, _ := file.ReadAt(buffer, int64(offset))
	return buffer[:n]
}
