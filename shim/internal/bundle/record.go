package bundle

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/go-runc"
	"github.com/moby/sys/atomicwriter"
	"golang.org/x/sys/unix"
)

const (
	// InitPidFile is where runc writes the pid of the container's init.
	InitPidFile = "init.pid"
	// RuntimeLog is where runc logs, as JSON.
	RuntimeLog = "log.json"

	recordFile = "task.json"
	// recordFormat rises only if an older release would misread the file. Bundles
	// outlive upgrades, so every format ever released must stay readable.
	recordFormat = 1
)

// Record is what the daemon leaves for `delete`, which has to clean up without
// it, and may be of a later release.
type Record struct {
	Format  int     `json:"format"`
	Runtime Runtime `json:"runtime"`
	// Exit is set once init has exited.
	Exit *Exit `json:"exit,omitempty"`
	// Deleted is set once runc has forgotten the container and its root is
	// unmounted.
	Deleted bool `json:"deleted,omitempty"`
}

// Runtime says how to reach the container's OCI runtime.
type Runtime struct {
	Binary        string `json:"binary"`
	Root          string `json:"root"`
	SystemdCgroup bool   `json:"systemdCgroup,omitempty"`
}

// Exit is how a process ended.
type Exit struct {
	Pid    int       `json:"pid"`
	Status int       `json:"status"`
	At     time.Time `json:"at"`
}

// Client returns a runc client for the container whose bundle is dir.
func (r Runtime) Client(dir string) *runc.Runc {
	return &runc.Runc{
		Command:       r.Binary,
		Root:          r.Root,
		SystemdCgroup: r.SystemdCgroup,
		Log:           filepath.Join(dir, RuntimeLog),
		LogFormat:     runc.JSON,
		// A runc that outlived a killed shim could finish creating a container
		// after `delete` has looked for it.
		PdeathSignal: unix.SIGKILL,
	}
}

// Write stores the record in the bundle in dir.
func (r Record) Write(dir string) error {
	r.Format = recordFormat
	content, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return atomicwriter.WriteFile(filepath.Join(dir, recordFile), content, 0o600)
}

// ReadRecord fails with fs.ErrNotExist if runc was never run for the bundle.
func ReadRecord(dir string) (Record, error) {
	path := filepath.Join(dir, recordFile)
	content, err := os.ReadFile(path)
	if err != nil {
		return Record{}, err
	}
	var record Record
	if err := json.Unmarshal(content, &record); err != nil {
		return Record{}, fmt.Errorf("parse %s: %w", path, err)
	}
	if record.Format != recordFormat {
		return Record{}, fmt.Errorf("%s has format %d, but this shim reads format %d: reinstall the release that started the container", path, record.Format, recordFormat)
	}
	return record, nil
}

// Rootfs returns where the root filesystem of the bundle in dir is mounted.
func Rootfs(dir string) string {
	return filepath.Join(dir, "rootfs")
}

// UnmountRootfs does nothing if nothing is mounted.
func UnmountRootfs(dir string) error {
	if err := mount.UnmountRecursive(Rootfs(dir), 0); err != nil {
		return fmt.Errorf("unmount the container's root: %w", err)
	}
	return nil
}
