package shell

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/sys/atomicwriter"
)

// CacheDir is a folder in which the sandboxes of one run share what they have compiled, or "" if
// there is none. Compiling the same programs again would take a third of the tests' time.
var CacheDir string

// BuildOnce calls build to make the executable at path, unless CacheDir has one for the same inputs.
func BuildOnce(path string, inputs []string, build func() error) error {
	if CacheDir == "" {
		return build()
	}
	cached := filepath.Join(CacheDir, fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", inputs))))
	if Copy(path, cached) == nil {
		return nil
	}
	if err := build(); err != nil {
		return err
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return atomicwriter.WriteFile(cached, content, 0o600)
}
