package claim

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/atomicwriter"

	"nvshim/internal/problem"
	"nvshim/internal/untrusted"
)

const (
	// Format is the version of a Record.
	Format = 1

	recordSuffix = ".claim.json"
	// maxRecordBytes is far more than the 32 devices of the largest claim need.
	maxRecordBytes = 1 << 20
)

// Record is a claim that has been prepared, and whose devices are not yet free again.
type Record struct {
	Format int `json:"format"`
	Ref
	// BootID is that of the last Prepare. No container of an earlier boot can hold a device.
	BootID string `json:"bootID"`
	// Released is set if kubelet has unprepared the claim while a container still had its devices.
	Released bool `json:"released,omitempty"`
	// Holdings has an entry for each Result of the claim.
	Holdings []Holding `json:"holdings"`
	// Superseded are the Holdings of an earlier allocation of the same claim, which a container may still have open.
	Superseded []Holding `json:"superseded,omitempty"`
}

// Holding is a Result together with the device that it has led to.
type Holding struct {
	Result
	// UUID is the device's. GPU is the UUID of the GPU that it is on, and so the same for a whole GPU.
	UUID string `json:"uuid"`
	GPU  string `json:"gpu"`
	// Limited is set if ShareBytes is the driver's hard limit.
	Limited bool `json:"limited,omitempty"`
}

// Occupied returns the holdings that keep others from a device during the given boot.
func (r Record) Occupied(bootID string) []Holding {
	var occupied []Holding
	for _, holdings := range [][]Holding{r.Holdings, r.Superseded} {
		for _, h := range holdings {
			if r.BootID == bootID && !h.Admin {
				occupied = append(occupied, h)
			}
		}
	}
	return occupied
}

// Dir is the folder of the records. Only the DRA driver writes there.
type Dir string

// Folder returns the Dir beside a health file. The device plugin's pod has that place mounted too, and
// so can leave the claims' GPUs alone.
func Folder(healthFile string) Dir {
	return Dir(filepath.Join(filepath.Dir(healthFile), "claims"))
}

// Path returns the file of a claim's record.
func (d Dir) Path(uid string) string {
	return filepath.Join(string(d), uid+recordSuffix)
}

// Records returns the records that can be read, and an error if there is one that cannot.
func (d Dir) Records() ([]Record, error) {
	entries, err := os.ReadDir(string(d))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, problem.Causef("cannot list the prepared claims (%w)", err).Remedyf("make that folder readable")
	}
	var records []Record
	var errs []error
	for _, entry := range entries {
		uid, isRecord := strings.CutSuffix(entry.Name(), recordSuffix)
		if !isRecord {
			continue
		}
		switch record, err := d.read(uid); {
		case err == nil:
			records = append(records, record)
		case !errors.Is(err, fs.ErrNotExist):
			errs = append(errs, problem.Causef("cannot tell which GPUs a claim holds, because %s is unreadable (%w)", d.Path(uid), err).
				Remedyf("delete the pods of the claim with that UID, or remove the file if they are gone"))
		}
	}
	return records, errors.Join(errs...)
}

func (d Dir) read(uid string) (Record, error) {
	content, err := untrusted.ReadFile(d.Path(uid), maxRecordBytes)
	if err != nil {
		return Record{}, err
	}
	var record Record
	switch err := json.Unmarshal(content, &record); {
	case record.Format > Format:
		return Record{}, fmt.Errorf("it has the format %d of a newer release", record.Format)
	case err != nil:
		return Record{}, err
	case record.Format != Format || record.UID != uid:
		return Record{}, errors.New("it is not the record of that claim")
	}
	return record, nil
}

// Save stores a record atomically.
func (d Dir) Save(record Record) error {
	record.Format = Format
	content, err := json.Marshal(record)
	if err == nil {
		err = atomicwriter.WriteFile(d.Path(record.UID), content, 0o600)
	}
	if err != nil {
		return problem.Causef("cannot record the claim (%w)", err).Remedyf("make room in %s", d)
	}
	return nil
}
