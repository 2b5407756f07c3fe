package cgroup

import (
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// folder is a cgroup's folder, or "" for a controller that the host lacks.
//
// A file that cannot be read counts as empty. Which files exist depends on the kernel and on the
// enabled controllers, and the folder can be removed at any moment.
type folder string

func (f folder) path(file string) string {
	return filepath.Join(string(f), file)
}

func (f folder) exists() bool {
	_, err := os.Stat(string(f))
	return err == nil
}

func (f folder) read(file string) string {
	if f == "" {
		return ""
	}
	content, _ := os.ReadFile(f.path(file))
	return strings.TrimSpace(string(content))
}

func (f folder) write(file, value string) error {
	handle, err := os.OpenFile(f.path(file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer handle.Close()
	_, err = handle.WriteString(value)
	return err
}

// number reads a file that holds one number.
func (f folder) number(file string) uint64 {
	return parseNumber(f.read(file))
}

// table reads a file of "key number" lines.
func (f folder) table(file string) map[string]uint64 {
	return parseTable(f.read(file))
}

// row is a line of the form "name key=value key=value".
type row struct {
	name   string
	values map[string]string
}

func (r row) number(key string) uint64 {
	return parseNumber(r.values[key])
}

func (f folder) rows(file string) []row {
	var rows []row
	for line := range strings.Lines(f.read(file)) {
		name, pairs, _ := strings.Cut(strings.TrimSpace(line), " ")
		r := row{name: name, values: map[string]string{}}
		for pair := range strings.FieldsSeq(pairs) {
			key, value, _ := strings.Cut(pair, "=")
			r.values[key] = value
		}
		rows = append(rows, r)
	}
	return rows
}

// hugePageSizes lists the sizes, such as 2MB, that have a file with this suffix.
func (f folder) hugePageSizes(suffix string) []string {
	entries, _ := os.ReadDir(string(f))
	var sizes []string
	for _, entry := range entries {
		if parts := strings.Split(entry.Name(), "."); len(parts) == 3 && parts[0] == "hugetlb" && parts[2] == suffix {
			sizes = append(sizes, parts[1])
		}
	}
	return sizes
}

func parseNumber(text string) uint64 {
	if text == "max" {
		return math.MaxUint64
	}
	number, _ := strconv.ParseUint(text, 10, 64)
	return number
}

func parseTable(text string) map[string]uint64 {
	table := map[string]uint64{}
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		table[key] = parseNumber(value)
	}
	return table
}

// parseDevice splits "major:minor".
func parseDevice(text string) (major, minor uint64) {
	majorText, minorText, _ := strings.Cut(text, ":")
	return parseNumber(majorText), parseNumber(minorText)
}
