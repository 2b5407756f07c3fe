package monitor

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/problem"
)

// An operator's command talks to the monitor through files beside the health file, because a
// monitor in a pod shares that folder with its host. A running monitor holds a shared lock, and
// is then the only one to write the health file. To release a device, the command leaves a
// request that is named after the device's UUID. The monitor probes, saves the result and
// removes the request.
const (
	lockSuffix     = ".lock"
	requestsSuffix = ".requests"
)

// DefaultHealthFile is the usual value of Config.HealthFile.
const DefaultHealthFile = "/var/lib/containerd-shim-nvidia/plugin/health.json"

// Outage is a GPU or MIG device that the monitor keeps out of service.
type Outage struct {
	// Index is the one that the device had when it went out: "0", or "0:1" for a MIG device.
	Index  string    `json:"index"`
	UUID   string    `json:"uuid"`
	BusID  string    `json:"busID,omitempty"`
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
	// NeedsReset is set if the device does not return by itself.
	NeedsReset bool `json:"needsReset"`
}

// IsNamed reports whether id is the device's index, its UUID or the start of that, or its
// GPU's bus id, in any of the spellings of a request.
func (o Outage) IsNamed(id string) bool {
	return device.Matches(id, o.Index, o.UUID, o.BusID)
}

// Outages lists the devices in a health file.
func Outages(healthFile string) ([]Outage, error) {
	faults, err := readFaults(healthFile)
	outages := []Outage{}
	for _, uuid := range slices.Sorted(maps.Keys(faults)) {
		f := faults[uuid]
		d := device.Device{GPU: &f.GPU}
		for _, mig := range f.GPU.MIG {
			if mig.UUID == uuid {
				d.MIG = &mig
			}
		}
		outages = append(outages, Outage{
			Index: d.Index(), UUID: uuid, BusID: f.GPU.BusID, Reason: f.Reason, Since: f.Since, NeedsReset: f.NeedsReset,
		})
	}
	return outages, err
}

// HasUsed reports whether a monitor has run with the health file. The file itself appears
// only with the first fault.
func HasUsed(healthFile string) bool {
	return mayExist(healthFile) || mayExist(healthFile+lockSuffix)
}

func mayExist(path string) bool {
	_, err := os.Stat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// ErrStillFaulty means that a released device has failed its probe, and stays out.
var ErrStillFaulty = errors.New("it has failed a probe")

// Release returns a device to service without a reset and without waiting. If a monitor
// is running, Release waits until the monitor has probed the device, and reports true. Otherwise
// it forgets the fault, and the next monitor's first probe decides.
func Release(ctx context.Context, healthFile string, outage Outage) (probed bool, err error) {
	lock, err := lockHealth(healthFile, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return true, requestRelease(ctx, healthFile, outage)
	}
	if err != nil {
		return false, problem.Causef("cannot change %s (%w)", healthFile, err).Remedyf("run this as root")
	}
	defer lock.Close()
	faults, err := readFaults(healthFile)
	if err != nil {
		return false, err
	}
	delete(faults, outage.UUID)
	return false, writeFaults(healthFile, faults)
}

func lockHealth(healthFile string, how int) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(healthFile), 0o755); err != nil {
		return nil, err
	}
	// Anyone who can open the file can hold the lock, so only its owner may open it.
	lock, err := os.OpenFile(healthFile+lockSuffix, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), how); err != nil {
		lock.Close()
		return nil, err
	}
	return lock, nil
}

// requestText ties a request to one fault, so that a request that was left behind cannot
// release the device from a later one.
func requestText(since time.Time) string {
	return strconv.FormatInt(since.UnixNano(), 10)
}

func requestRelease(ctx context.Context, healthFile string, outage Outage) error {
	request := filepath.Join(healthFile+requestsSuffix, filepath.Base(outage.UUID))
	if err := writeFile(request, []byte(requestText(outage.Since))); err != nil {
		return problem.Causef("cannot leave a request for the plugin (%w)", err).Remedyf("make room in that folder")
	}
	defer os.Remove(request)
	for mayExist(request) {
		select {
		case <-ctx.Done():
			return problem.Causef("the plugin has not probed %s (%w)", outage.UUID, context.Cause(ctx)).Remedyf("read its log")
		case <-time.After(tick / 5):
		}
	}
	faults, err := readFaults(healthFile)
	if _, out := faults[outage.UUID]; out {
		return ErrStillFaulty
	}
	return err
}

// serveRequests takes new requests into h.released, and removes those that have been
// decided. It reports whether a probe is due. The health file must be up to date.
func (h *health) serveRequests() (probeDue bool) {
	folder := h.path + requestsSuffix
	entries, _ := os.ReadDir(folder)
	pending := map[string]bool{}
	for _, entry := range entries {
		uuid := entry.Name()
		// A request that is still being written has a hidden name.
		if strings.HasPrefix(uuid, ".") {
			continue
		}
		text, _ := os.ReadFile(filepath.Join(folder, uuid))
		f, out := h.faults[uuid]
		_, undecided := h.released[uuid]
		switch {
		case undecided:
			pending[uuid] = true
		case out && !h.requested[uuid] && string(text) == requestText(f.Since):
			h.released[uuid], pending[uuid], probeDue = inventory.Now(), true, true
		default:
			_ = os.Remove(filepath.Join(folder, uuid))
		}
	}
	// A command that has given up has taken its request back.
	maps.DeleteFunc(h.released, func(uuid string, _ int64) bool { return !pending[uuid] })
	h.requested = pending
	return probeDue
}
