package ldcache

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
)

// MaxSize bounds a cache file, and the text that its entries may expand to.
// A cache of 10,000 libraries takes about 1 MiB.
const MaxSize = 64 << 20

// spareEntries is room for the driver's libraries, so that Prefer need not copy the entries.
const spareEntries = 256

const (
	oldMagic       = "ld.so-1.7.0"
	oldCountOffset = 12
	oldHeaderSize  = 16
	oldEntrySize   = 12

	newMagic           = "glibc-ld.so.cache1.1"
	newCountOffset     = 20
	newByteOrderOffset = 28
	newExtensionOffset = 32
	newHeaderSize      = 48
	newEntrySize       = 24
	newAlignment       = 8

	byteOrderMask   = 3
	byteOrderUnset  = 0 // written by glibc before 2.33
	byteOrderLittle = 2

	extensionMagic      = 0xeaa42174
	extensionHeaderSize = 8
	sectionSize         = 16
	tagGenerator        = 0
	tagHWCaps           = 1
)

var (
	le = binary.LittleEndian

	errTruncated = errors.New("truncated")
)

// Parse decodes a cache file. It drops extensions other than the generator
// and glibc-hwcaps, because offsets inside them could not be kept valid.
func Parse(file []byte) (*Cache, error) {
	d := decoder{file: file, text: string(file), textBudget: MaxSize}
	cache := d.cache()
	if d.err != nil {
		return nil, fmt.Errorf("malformed linker cache: %w", d.err)
	}
	return cache, nil
}

// decoder reads a cache file. It keeps its first error, and returns zero values for
// fields that it cannot read, so that callers check for an error only at the end.
type decoder struct {
	file []byte
	// text is a copy of file. Names and paths are slices of it, and so need no allocation.
	text string
	// textBudget stops many entries that point at one long string from
	// growing into gigabytes when they are written out.
	textBudget int
	err        error
}

func (d *decoder) cache() *Cache {
	if strings.HasPrefix(d.text, newMagic) {
		return d.newFormat(0)
	}
	if !strings.HasPrefix(d.text, oldMagic) {
		d.fail(errors.New("unknown format"))
		return nil
	}
	count := d.number(oldCountOffset)
	end := oldHeaderSize + count*oldEntrySize
	nested := alignUp(end, newAlignment)
	if nested < len(d.text) && strings.HasPrefix(d.text[nested:], newMagic) {
		return d.newFormat(nested)
	}
	return &Cache{Entries: d.entries(oldHeaderSize, count, oldEntrySize, end)}
}

// newFormat decodes the table whose header is at base. The offsets of strings count
// from base, and those of extensions from the start of the file.
func (d *decoder) newFormat(base int) *Cache {
	order := d.number(base+newByteOrderOffset) & byteOrderMask
	if order != byteOrderUnset && order != byteOrderLittle {
		d.fail(errors.New("written for another byte order"))
	}
	cache := &Cache{Entries: d.entries(base+newHeaderSize, d.number(base+newCountOffset), newEntrySize, base)}

	directory := d.number(base + newExtensionOffset)
	if directory == 0 || directory+extensionHeaderSize > len(d.file) || d.number(directory) != extensionMagic {
		return cache
	}
	sections := d.bytes(directory+extensionHeaderSize, d.number(directory+4)*sectionSize)
	var generator, hwcaps []byte
	for ; len(sections) > 0; sections = sections[sectionSize:] {
		content := d.bytes(int(le.Uint32(sections[8:])), int(le.Uint32(sections[12:])))
		switch le.Uint32(sections) {
		case tagGenerator:
			generator = content
		case tagHWCaps:
			hwcaps = content
		}
	}
	cache.Generator = string(generator)
	for ; len(hwcaps) >= 4 && d.err == nil; hwcaps = hwcaps[4:] {
		cache.HWCaps = append(cache.HWCaps, d.stringAt(base+int(le.Uint32(hwcaps))))
	}
	return cache
}

func (d *decoder) entries(offset, count, size, stringBase int) []Entry {
	table := d.bytes(offset, count*size)
	entries := make([]Entry, 0, len(table)/size+spareEntries)
	for ; len(table) > 0 && d.err == nil; table = table[size:] {
		entry := Entry{
			Flags: le.Uint32(table),
			Name:  d.stringAt(stringBase + int(le.Uint32(table[4:]))),
			Path:  d.stringAt(stringBase + int(le.Uint32(table[8:]))),
		}
		if size == newEntrySize {
			entry.OSVersion, entry.HWCap = le.Uint32(table[12:]), le.Uint64(table[16:])
		}
		entries = append(entries, entry)
	}
	return entries
}

func (d *decoder) bytes(offset, size int) []byte {
	if offset+size > len(d.file) {
		d.fail(errTruncated)
		return nil
	}
	return d.file[offset : offset+size]
}

func (d *decoder) number(offset int) int {
	if field := d.bytes(offset, 4); field != nil {
		return int(le.Uint32(field))
	}
	return 0
}

func (d *decoder) stringAt(offset int) string {
	s, _, terminated := strings.Cut(d.text[min(offset, len(d.text)):], "\x00")
	if !terminated {
		d.fail(errTruncated)
	}
	d.textBudget -= len(s) + 1
	if d.textBudget < 0 {
		d.fail(fmt.Errorf("names and paths exceed %d bytes", MaxSize))
	}
	return s
}

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}

// Marshal encodes the cache in the new format.
func (c *Cache) Marshal() []byte {
	textStart := newHeaderSize + len(c.Entries)*newEntrySize
	// Allocate once, because growing a large buffer takes longer than filling it.
	capacity := textStart + len(c.Generator) + 1024
	for _, e := range c.Entries {
		capacity += len(e.Path) + 1
	}
	file := make([]byte, textStart, capacity)
	addString := func(s string) uint32 {
		offset := len(file)
		file = append(append(file, s...), 0)
		return uint32(offset)
	}

	for i, e := range c.Entries {
		path := addString(e.Path)
		// A path usually ends in the name, which then needs no copy.
		name := path + uint32(len(e.Path)-len(e.Name))
		if !strings.HasSuffix(e.Path, e.Name) {
			name = addString(e.Name)
		}
		record := file[newHeaderSize+i*newEntrySize:]
		le.PutUint32(record, e.Flags)
		le.PutUint32(record[4:], name)
		le.PutUint32(record[8:], path)
		le.PutUint32(record[12:], e.OSVersion)
		le.PutUint64(record[16:], e.HWCap)
	}
	var hwcaps []byte
	for _, name := range c.HWCaps {
		hwcaps = le.AppendUint32(hwcaps, addString(name))
	}

	copy(file, newMagic)
	le.PutUint32(file[newCountOffset:], uint32(len(c.Entries)))
	le.PutUint32(file[newCountOffset+4:], uint32(len(file)-textStart))
	file[newByteOrderOffset] = byteOrderLittle
	return appendExtensions(file, hwcaps, c.Generator)
}

func appendExtensions(file, hwcaps []byte, generator string) []byte {
	type section struct {
		tag     uint32
		content []byte
	}
	// The loader wants the hwcaps array aligned, so it precedes the generator's text.
	var sections []section
	for _, s := range []section{{tagHWCaps, hwcaps}, {tagGenerator, []byte(generator)}} {
		if len(s.content) > 0 {
			sections = append(sections, s)
		}
	}
	if len(sections) == 0 {
		return file
	}

	file = append(file, make([]byte, alignUp(len(file), 4)-len(file))...)
	le.PutUint32(file[newExtensionOffset:], uint32(len(file)))
	file = appendNumbers(file, extensionMagic, uint32(len(sections)))
	offset := len(file) + len(sections)*sectionSize
	for _, s := range sections {
		file = appendNumbers(file, s.tag, 0, uint32(offset), uint32(len(s.content)))
		offset += len(s.content)
	}
	for _, s := range sections {
		file = append(file, s.content...)
	}
	return file
}

func appendNumbers(file []byte, numbers ...uint32) []byte {
	for _, n := range numbers {
		file = le.AppendUint32(file, n)
	}
	return file
}

func alignUp(n, alignment int) int {
	return (n + alignment - 1) / alignment * alignment
}
