package pluginstatus

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/atomicwriter"

	"nvshim/internal/untrusted"
)

const (
	// maxBytes is far more than the status of a node needs, which is a few kilobytes.
	maxBytes    = 256 << 10
	labelPrefix = "nvidia.com/"
)

// Write replaces the file atomically. It sets the status's Format.
func Write(path string, status Status) error {
	status.Format = Format
	content, err := json.Marshal(status)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicwriter.WriteFile(path, append(content, '\n'), 0o644)
}

// Read is safe for a privileged program to call on a file that an unprivileged one controls, as
// long as the latter cannot replace the file's folder. The strings in the result are untrusted text.
// The error for a missing file matches fs.ErrNotExist.
func Read(path string) (Status, error) {
	status, err := read(path)
	if err != nil {
		return Status{}, fmt.Errorf("cannot read the device plugin's status from %s: %w", path, err)
	}
	return status, nil
}

func read(path string) (Status, error) {
	content, err := untrusted.ReadFile(path, maxBytes)
	if err != nil {
		return Status{}, err
	}
	var status Status
	if err := json.Unmarshal(content, &status); err != nil {
		return Status{}, err
	}
	if status.Format != Format {
		return Status{}, fmt.Errorf("its format is %d, not %d", status.Format, Format)
	}
	for key := range status.Labels {
		if !strings.HasPrefix(key, labelPrefix) {
			return Status{}, fmt.Errorf("the label %.80q does not begin with %s", key, labelPrefix)
		}
	}
	return status, nil
}
