// Package capability names the parts of the driver, as
// NVIDIA_DRIVER_CAPABILITIES does.
package capability

import (
	"slices"
	"strings"

	"nvshim/internal/problem"
)

// Set is a set of capabilities.
type Set uint8

// The capabilities, in the order of names.
const (
	Compute Set = 1 << iota
	Utility
	Video
	Graphics
	Display
	NGX
	Compat32

	All = Compat32<<1 - 1
	// Default is what a container that names none asks for.
	Default = Compute | Utility
)

func names() []string {
	return []string{"compute", "utility", "video", "graphics", "display", "ngx", "compat32"}
}

// Parse reads a comma-separated list, in which "all" stands for the set all.
func Parse(list string, all Set) (Set, error) {
	var set Set
	for name := range strings.SplitSeq(list, ",") {
		name = strings.ToLower(strings.TrimSpace(name))
		switch i := slices.Index(names(), name); {
		case i >= 0:
			set |= 1 << i
		case name == "all":
			set |= all
		case name != "":
			return 0, problem.Invalidf("unknown driver capability %.80q", name).Remedyf("use all, or some of %s", All)
		}
	}
	return set, nil
}

// Any reports whether the sets share a capability.
func (s Set) Any(other Set) bool {
	return s&other != 0
}

// String returns a list that Parse reads.
func (s Set) String() string {
	var present []string
	for i, name := range names() {
		if s.Any(1 << i) {
			present = append(present, name)
		}
	}
	return strings.Join(present, ",")
}
