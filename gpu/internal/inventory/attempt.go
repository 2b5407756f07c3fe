package inventory

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"github.com/moby/sys/atomicwriter"
)

const (
	// attemptFile is apart from inventoryFile because a shim of an earlier release, which
	// may still be running, takes whatever is in that file for complete.
	attemptFile = "last-probe.json"

	// PartialLife is how long an incomplete inventory is used. No cheap fact shows that a
	// faulty GPU has recovered, so this bounds the time that it takes to notice.
	PartialLife = 5 * time.Second
)

// attempt records a probe that failed, or whose inventory is incomplete. Without it, every
// start that waited for that probe would run one of its own, each after the last.
type attempt struct {
	Job Job `json:"job"`
	// Begun and Ended are on the clock of Now.
	Begun     int64      `json:"begun"`
	Ended     int64      `json:"ended"`
	Inventory *Inventory `json:"inventory,omitempty"`
	failure
}

// serves reports whether the attempt answers a caller who asked at the given time. Those
// who were waiting when it ended share it, whatever it came to. A failure serves nobody
// else, so that the start after a repair succeeds.
func (a attempt) serves(job Job, asked int64) bool {
	now := Now()
	sameJob := a.Job.Format == job.Format && a.Job.Locations.Equal(job.Locations) && a.Job.LoadModules == job.LoadModules
	waited := asked <= a.Ended
	recent := a.Inventory != nil && time.Duration(now-a.Ended) < PartialLife
	return sameJob && a.Ended <= now && (waited || recent)
}

// RenumberedSince reports whether a later probe than inv's has found that NVML drops a GPU.
func (s Store) RenumberedSince(inv *Inventory) bool {
	last, found := readCache[attempt](s.Dir, attemptFile)
	return found && last.Inventory != nil && last.Inventory.Begun > inv.Begun && last.Inventory.Renumbered()
}

// readCache reports false for a missing or damaged file, which in a cache is no error.
func readCache[T Inventory | attempt](dir, name string) (value T, found bool) {
	content, _ := os.ReadFile(filepath.Join(dir, name))
	return value, json.Unmarshal(content, &value) == nil
}

func writeCache[T Inventory | attempt](dir, name string, value *T) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return atomicwriter.WriteFile(filepath.Join(dir, name), content, 0o644)
}
