package containerd

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"nvshim/internal/problem"
)

// Version holds containerd's major, minor and patch numbers.
type Version [3]int

// AtLeast takes the major, minor and patch numbers, or the first of them.
func (v Version) AtLeast(numbers ...int) bool {
	return slices.Compare(v[:], numbers) >= 0
}

// Version asks the program for its version.
func (d Daemon) Version(ctx context.Context) (Version, error) {
	output, err := d.run(ctx, "--version")
	words := strings.Fields(string(output))
	if err == nil && len(words) < 3 {
		err = fmt.Errorf("it printed %.80q", output)
	}
	if err != nil {
		return Version{}, problem.Causef("cannot get the version of %s (%w)", d.Program, err).Remedyf("name containerd with --containerd")
	}
	// A build that names a commit in place of a version counts as 2.0.0.
	var v Version
	if _, err := fmt.Sscanf(strings.TrimPrefix(words[2], "v"), "%d.%d.%d", &v[0], &v[1], &v[2]); err != nil {
		return Version{2}, nil //nolint:nilerr // See above.
	}
	return v, nil
}
