package deviceplugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/containerd/log"
	"github.com/moby/sys/atomicwriter"

	"nvshim/gpu/internal/inventory"
)

const (
	healthFormat = 1

	relapseWindow = time.Hour
	maxRelapses   = 7
)

// health knows which GPUs are out, across restarts. Only the plugin's loop uses it.
type health struct {
	path string
	// quiet is how long after a first fault a probe can clear it.
	quiet  time.Duration
	faults map[string]fault // by UUID
	// cleared holds each GPU's last fault, with the time that it ended.
	cleared map[string]fault
	// seen are the GPUs of the last inventory that answered.
	seen []inventory.GPU
	// unsaved is set while the file is behind.
	unsaved bool
}

type fault struct {
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
	// Relapses counts the faults in a row that came soon after a return. A probe runs
	// no work, so some faults escape it, and each relapse doubles the time out.
	Relapses int `json:"relapses,omitempty"`
	// GPU keeps it listed while it does not answer.
	GPU inventory.GPU `json:"gpu"`
}

type healthFile struct {
	Format int              `json:"format"`
	Faults map[string]fault `json:"faults"`
}

// loadHealth fails on a file that it cannot read, since going on would clear faults
// unchecked.
func loadHealth(path string, quiet time.Duration) (*health, error) {
	h := &health{path: path, quiet: quiet, faults: map[string]fault{}, cleared: map[string]fault{}}
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return h, nil
	}
	var file healthFile
	if err == nil {
		err = json.Unmarshal(content, &file)
	}
	if err == nil && file.Format != healthFormat {
		err = fmt.Errorf("its format is %d, not %d", file.Format, healthFormat)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read %s (%w): remove it to forget which GPUs were faulty", path, err)
	}
	maps.Copy(h.faults, file.Faults)
	for uuid, f := range h.faults {
		log.L.Warnf("%s is still out until it passes a probe: %s", uuid, f.Reason)
	}
	return h, nil
}

// takeOut reports whether the GPU was in until now.
func (h *health) takeOut(uuid, reason string) bool {
	i := slices.IndexFunc(h.seen, func(gpu inventory.GPU) bool { return gpu.UUID == uuid })
	if _, out := h.faults[uuid]; out || i < 0 {
		return false
	}
	log.L.Warnf("GPU %d (%s) is unhealthy: %s", h.seen[i].Index, uuid, reason)
	f := fault{Reason: reason, Since: time.Now(), GPU: h.seen[i]}
	if last, found := h.cleared[uuid]; found && time.Since(last.Since) < relapseWindow {
		f.Relapses = min(last.Relapses+1, maxRelapses)
	}
	h.faults[uuid] = f
	h.unsaved = true
	return true
}

// takeAllOut is for a driver that no longer works at all.
func (h *health) takeAllOut(reason string) {
	for _, gpu := range h.seen {
		h.takeOut(gpu.UUID, reason)
	}
}

// review takes a probe's result into account.
func (h *health) review(inv *inventory.Inventory) {
	answering := slices.DeleteFunc(slices.Clone(inv.GPUs), func(gpu inventory.GPU) bool { return gpu.Fault != "" })
	find := func(uuid string) int {
		return slices.IndexFunc(answering, func(gpu inventory.GPU) bool { return gpu.UUID == uuid })
	}
	for _, gpu := range h.seen {
		if find(gpu.UUID) < 0 {
			reason := "it is gone"
			if gpu.Index < len(inv.GPUs) && inv.GPUs[gpu.Index].Fault != "" {
				reason = inv.GPUs[gpu.Index].Fault
			}
			h.takeOut(gpu.UUID, reason)
		}
	}
	h.seen = answering
	for _, gpu := range answering {
		if gpu.Trouble != "" {
			h.takeOut(gpu.UUID, gpu.Trouble)
		}
	}

	begun := time.Now().Add(-time.Duration(inventory.Now() - inv.Begun))
	for uuid, f := range h.faults {
		// A fault in the future means that the clock was set back.
		if begun.Sub(f.Since) < h.quiet<<min(max(f.Relapses, 0), maxRelapses) && f.Since.Before(time.Now()) {
			continue
		}
		switch i := find(uuid); {
		case i >= 0 && answering[i].Trouble == "":
			log.L.Infof("GPU %d (%s) has passed a probe and is healthy again", answering[i].Index, uuid)
		case i < 0 && len(answering) == len(inv.GPUs) && len(answering) >= len(inv.Facts.Kernel.Cards):
			log.L.Infof("%s has left the node", uuid)
		default:
			continue
		}
		delete(h.faults, uuid)
		h.cleared[uuid] = fault{Since: time.Now(), Relapses: f.Relapses}
		h.unsaved = true
	}
}

// gpus returns all that are listed, in index order, and why those that are out are.
func (h *health) gpus() ([]inventory.GPU, map[string]string) {
	gpus, reasons := slices.Clone(h.seen), map[string]string{}
	for _, uuid := range slices.Sorted(maps.Keys(h.faults)) {
		reasons[uuid] = h.faults[uuid].Reason
		if !slices.ContainsFunc(gpus, func(gpu inventory.GPU) bool { return gpu.UUID == uuid }) {
			gpus = append(gpus, h.faults[uuid].GPU)
		}
	}
	slices.SortStableFunc(gpus, func(a, b inventory.GPU) int { return a.Index - b.Index })
	return gpus, reasons
}

func (h *health) save() error {
	if !h.unsaved {
		return nil
	}
	content, err := json.Marshal(healthFile{Format: healthFormat, Faults: h.faults})
	if err == nil {
		err = writeFile(h.path, content)
	}
	if h.unsaved = err != nil; err != nil {
		return fmt.Errorf("a restart would forget which GPUs are faulty: %w", err)
	}
	return nil
}

func writeFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicwriter.WriteFile(path, content, 0o644)
}
