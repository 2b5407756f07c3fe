package elf

import (
	"bytes"
	"io"
)

const (
	sectionSize    = 64
	noteHeaderSize = 12

	maxSections  = 1024
	maxTableSize = 64 << 10
)

// Note returns the content of the first note in a native library's section of
// the given name, or nil if there is none.
func Note(file io.ReaderAt, section string) []byte {
	header, err := native.readHeader(file)
	if err != nil || le.Uint16(header[58:]) != sectionSize {
		return nil
	}
	table := readUpTo(file, le.Uint64(header[40:]), min(uint64(le.Uint16(header[60:])), maxSections)*sectionSize)
	content := func(entry []byte) []byte {
		return readUpTo(file, le.Uint64(entry[24:]), min(le.Uint64(entry[32:]), maxTableSize))
	}
	namesEntry := int(le.Uint16(header[62:])) * sectionSize
	if namesEntry+sectionSize > len(table) {
		return nil
	}
	names := content(table[namesEntry:])
	for ; len(table) >= sectionSize; table = table[sectionSize:] {
		if name := int(le.Uint32(table)); name < len(names) && bytes.HasPrefix(names[name:], []byte(section+"\x00")) {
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
