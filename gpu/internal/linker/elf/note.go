package elf

import (
	"bytes"
	"io"
)

const (
	sectionSize    = 64
	noteHeaderSize = 12

	// These are the offsets of e_shoff, e_shentsize, e_shnum and e_shstrndx in the file's header.
	sectionTableAt, sectionSizeAt, sectionCountAt, namesIndexAt = 40, 58, 60, 62
	// These are the offsets of sh_offset and sh_size in a section's entry.
	contentOffsetAt, contentSizeAt = 24, 32

	maxSections  = 1024
	maxTableSize = 64 << 10
)

// Note returns the content of the first note in a native library's section of
// the given name, or nil if there is none.
func Note(file io.ReaderAt, section string) []byte {
	header, err := native.readHeader(file)
	if err != nil || le.Uint16(header[sectionSizeAt:]) != sectionSize {
		return nil
	}
	count := min(uint64(le.Uint16(header[sectionCountAt:])), maxSections)
	table := readUpTo(file, le.Uint64(header[sectionTableAt:]), count*sectionSize)
	content := func(entry []byte) []byte {
		return readUpTo(file, le.Uint64(entry[contentOffsetAt:]), min(le.Uint64(entry[contentSizeAt:]), maxTableSize))
	}
	namesEntry := int(le.Uint16(header[namesIndexAt:])) * sectionSize
	if namesEntry+sectionSize > len(table) {
		return nil
	}
	names := content(table[namesEntry:])
	for ; len(table) >= sectionSize; table = table[sectionSize:] {
		name := int(le.Uint32(table))
		if name < len(names) && bytes.HasPrefix(names[name:], []byte(section+"\x00")) {
			return noteContent(content(table))
		}
	}
	return nil
}

func noteContent(note []byte) []byte {
	if len(note) < noteHeaderSize {
		return nil
	}
	// The owner's name comes first, padded to four bytes.
	start := noteHeaderSize + (int(le.Uint32(note))+3)&^3
	end := start + int(le.Uint32(note[4:]))
	if end > len(note) {
		return nil
	}
	return bytes.TrimRight(note[start:end], "\x00")
}
