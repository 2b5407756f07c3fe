package monitor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"

	"github.com/moby/sys/atomicwriter"

	"nvshim/gpu/internal/inventory"
	"nvshim/internal/problem"
)

const healthFormat = 1

type healthFile struct {
	Format int `json:"format"`
	// Faults are those of whole GPUs, and MIGFaults those of single MIG devices. They are
	// apart because earlier releases take each key of Faults for a GPU's UUID.
	Faults    map[string]fault `json:"faults"`
	MIGFaults map[string]fault `json:"migFaults,omitempty"`
}

// readFaults returns the faults by UUID. It fails on a file that it cannot read, since
// going on would return faulty GPUs to service.
func readFaults(path string) (map[string]fault, error) {
	faults := map[string]fault{}
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return faults, nil
	}
	var file healthFile
	if err == nil {
		err = json.Unmarshal(content, &file)
	}
	if err == nil && file.Format != healthFormat {
		err = fmt.Errorf("its format is %d, not %d", file.Format, healthFormat)
	}
	if err != nil {
		return nil, problem.Causef("cannot read %s (%w)", path, err).Remedyf("remove it to forget which GPUs were faulty")
	}
	for uuid, f := range file.Faults {
		// Earlier releases did not record whether a fault needs a reset, so that is worked out
		// from its Xid. A boot resets every GPU, so only a fault from this boot can still need one.
		var xid uint64
		_, err := fmt.Sscanf(f.Reason, "Xid %d", &xid)
		if err == nil && f.LastReset == (resetID{}) {
			f.NeedsReset = needsReset(xid) && time.Since(f.Since) < time.Duration(inventory.Now())
		}
		faults[uuid] = f
	}
	maps.Copy(faults, file.MIGFaults)
	return faults, nil
}

func writeFaults(path string, faults map[string]fault) error {
	file := healthFile{Format: healthFormat, Faults: map[string]fault{}, MIGFaults: map[string]fault{}}
	for uuid, f := range faults {
		if uuid == f.GPU.UUID {
			file.Faults[uuid] = f
		} else {
			file.MIGFaults[uuid] = f
		}
	}
	content, err := json.Marshal(file)
	if err != nil {
		return err
	}
	return writeFile(path, content)
}

func writeFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicwriter.WriteFile(path, content, 0o644)
}
