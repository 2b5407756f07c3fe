// Package version parses dotted versions, such as a driver's 550.90.07 or CUDA's 12.4.
package version

import (
	"slices"
	"strconv"
	"strings"
)

// Version holds the numbers of a dotted version. It has at least one.
type Version []uint32

// Parse accepts numbers that are separated by dots.
func Parse(text string) (Version, bool) {
	var version Version
	for field := range strings.SplitSeq(text, ".") {
		number, err := strconv.ParseUint(field, 10, 32)
		if err != nil {
			return nil, false
		}
		version = append(version, uint32(number))
	}
	return version, true
}

// IsDrivers reports whether text has the form of a driver's version, which has at least
// two numbers. That tells it from the single number at the end of a SONAME.
func IsDrivers(text string) bool {
	version, _ := Parse(text)
	return len(version) >= 2
}

// Compare orders versions number by number. A missing number counts as zero.
func (v Version) Compare(other Version) int {
	padded := func(v Version, length int) Version {
		return slices.Concat(v, make(Version, max(0, length-len(v))))
	}
	return slices.Compare(padded(v, len(other)), padded(other, len(v)))
}
