// Package elf reads the name that a shared library is loaded by.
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

	"nvshim/gpu/internal/platform"
)

// ErrNotNative means that the file is not a well-formed shared library for
// this machine's architecture.
var ErrNotNative = errors.New("not a shared library for this architecture")

const (
	nativeIdent = "\x7fELF\x02\x01" // 64-bit, little-endian
	typeShared  = 3

	headerSize       = 64
	segmentSize      = 56
	dynamicEntrySize = 16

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

// Soname returns the library's DT_SONAME, or "" if it has none.
func Soname(file io.ReaderAt) (string, error) {
	segments, err := readSegments(file)
	if err != nil {
		return "", err
	}
	for _, s := range segments {
		if s.kind == segmentDynamic {
			return sonameIn(file, s, segments)
		}
	}
	return "", ErrNotNative
}

func readSegments(file io.ReaderAt) ([]segment, error) {
	header := readUpTo(file, 0, headerSize)
	if len(header) < headerSize || !bytes.HasPrefix(header, []byte(nativeIdent)) ||
		le.Uint16(header[16:]) != typeShared || le.Uint16(header[18:]) != platform.ELFMachine ||
		le.Uint16(header[54:]) != segmentSize {
		return nil, ErrNotNative
	}
	count := min(uint64(le.Uint16(header[56:])), maxSegments)
	var segments []segment
	for table := readUpTo(file, le.Uint64(header[32:]), count*segmentSize); len(table) >= segmentSize; table = table[segmentSize:] {
		segments = append(segments, segment{
			kind:    le.Uint32(table),
			offset:  le.Uint64(table[8:]),
			address: le.Uint64(table[16:]),
			size:    le.Uint64(table[32:]),
		})
	}
	return segments, nil
}

func sonameIn(file io.ReaderAt, dynamic segment, segments []segment) (string, error) {
	var stringTable, nameIndex uint64
	named := false
	table := readUpTo(file, dynamic.offset, min(dynamic.size, maxDynamicSize))
	if len(table) == 0 {
		return "", ErrNotNative
	}
	for ; len(table) >= dynamicEntrySize && le.Uint64(table) != tagEnd; table = table[dynamicEntrySize:] {
		switch value := le.Uint64(table[8:]); le.Uint64(table) {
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
