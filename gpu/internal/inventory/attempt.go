package inventory

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"github.com/moby/sys/atomicwriter"
)

const (
	// attemptFile is separate from inventoryFile because a shim of an earlier release may still
	// be running, and assumes that any inventory in inventoryFile is complete.
	attemptFile = "last-probe.json"

	// PartialLife is how long a partial inventory is used. None of the Facts changes when a GPU
	// recovers from a fault, so this limits how long a recovery goes unnoticed.
	PartialLife = 5 * time.Second
)

// attempt records a probe that failed or found only a partial inventory. Without this record, the
// container starts that waited for that probe would each run their own, one after another.
type attempt struct {
	Job Job `json:"job"`
	// Begun and Ended are on the clock of Now.
	Begun     int64      `json:"begun"`
	Ended     int64      `json:"ended"`
	Inventory *Inventory `json:"inventory,omitempty"`
	failure
}

// serves reports whether the attempt is a valid answer for a caller that asked at the given time.
// Callers that were waiting when the probe ended share its result, even a failure. Later callers
// get a partial inventory for PartialLife. They never get a failure, so that the first start
// after a repair succeeds.
func (a attempt) serves(job Job, asked int64) bool {
	now := Now()
	sameJob := a.Job.Format == job.Format && a.Job.Locations.Equal(job.Locations) && a.Job.LoadModules == job.LoadModules
	waited := asked <= a.Ended
	recent := a.Inventory != nil && time.Duration(now-a.Ended) < PartialLife
	return sameJob && a.Ended <= now && (waited || recent)
}

// RenumberedSince reports whether a probe that began after inv's probe has found a GPU missing
// from NVML's list.
func (s Store) RenumberedSince(inv *Inventory) bool {
	last, found := readCache[attempt](s.Dir, attemptFile)
	return found && last.Inventory != nil && last.Inventory.Begun > inv.Begun && last.Inventory.Renumbered()
}

// LastIn returns the newest inventory that is stored in dir, or nil. It may be partial or out of date.
func LastIn(dir string) *Inventory {
	if last, _ := readCache[attempt](dir, attemptFile); last.Inventory != nil && last.Inventory.Format == Format {
		return last.Inventory
	}
	if inv, found := readCache[Inventory](dir, inventoryFile); found && inv.Format == Format {
		return &inv
	}
	return nil
}

// readCache reports a missing or damaged file as not found. That is not an error, because a probe
// can replace the file.
func readCache[T Inventory | attempt](dir, name string) (value T, found bool) {
	if dir == "" {
		return value, false
	}
	content, _ := os.ReadFile(filepath.Join(dir, name))
	err := json.Unmarshal(content, &value)
	return value, err == nil
}

func writeCache[T Inventory | attempt](dir, name string, value *T) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return atomicwriter.WriteFile(filepath.Join(dir, name), content, 0o644)
}
