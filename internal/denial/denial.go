// Package denial carries the pod policy's denials, and other warnings about a container, from the
// shim and the hooks, which have no access to the API server, to the installer, which turns them
// into events.
package denial

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/atomicwriter"
)

// Spool is a folder that holds a file for each container whose denials have not been collected.
type Spool string

// Host is the spool of this host. It exists only where the installer has created it.
const Host Spool = "/run/containerd-shim-nvidia/denials"

// Denial says what one container asked for and did not get.
type Denial struct {
	Namespace string   `json:"namespace"`
	Pod       string   `json:"pod"`
	PodUID    string   `json:"podUID"`
	Container string   `json:"container"`
	Messages  []string `json:"messages"`
	// Reason is the reason of the event. It is empty for a denial by the pod policy.
	Reason Reason `json:"reason,omitempty"`
}

// Reason tells the kinds of warnings apart.
type Reason string

// LooseShare means that the limits in force do not hold a claim to exactly its share of a GPU.
const LooseShare Reason = "GPUShareLoose"

// Add stores a denial in place of any earlier one of the same container and reason. It does
// nothing if the spool does not exist, because nobody would collect the file.
func (s Spool) Add(d Denial) error {
	if _, err := os.Stat(string(s)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	content, err := json.Marshal(d)
	if err != nil {
		return err
	}
	// The name is encoded, because its parts come from the spec.
	name := hex.EncodeToString([]byte(d.PodUID+d.Container)) + string(d.Reason)
	return atomicwriter.WriteFile(filepath.Join(string(s), name+".json"), content, 0o600)
}

// Take removes up to limit denials from the spool, and returns them. It creates the spool if need be.
func (s Spool) Take(limit int) ([]Denial, error) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(string(s)), 0o755), os.MkdirAll(string(s), 0o700)); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(s))
	var denials []Denial
	for _, entry := range entries {
		// A name that starts with a dot is that of a file that is still being written.
		if len(denials) == limit || strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		path := filepath.Join(string(s), entry.Name())
		content, _ := os.ReadFile(path)
		var d Denial
		if json.Unmarshal(content, &d) == nil {
			denials = append(denials, d)
		}
		err = errors.Join(err, os.Remove(path))
	}
	return denials, err
}
