package bundle

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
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
	// recordFormat is raised only if an older release would misread the file. Bundles outlive
	// upgrades, so every format that was ever released must stay readable.
	recordFormat = 1
)

// Record is what the daemon stores in the bundle for the `delete` command. That command must be
// able to clean up after the daemon has died, and may come from a later release.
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

// NewRuntime fills in the defaults for an empty binary or root. The defaults are the stock shim's,
// because other tools look for containers under that root.
func NewRuntime(binary, root, namespace string) Runtime {
	return Runtime{Binary: cmp.Or(binary, runc.DefaultCommand), Root: filepath.Join(cmp.Or(root, "/run/containerd/runc"), namespace)}
}

// Client returns a runc client that logs to the bundle in dir. If the bundle is gone, the client
// has no log, because runc refuses to run when it cannot open its log.
func (r Runtime) Client(dir string) *runc.Runc {
	logFile := filepath.Join(dir, RuntimeLog)
	if IsGone(dir) {
		logFile = ""
	}
	return &runc.Runc{
		Command:       r.Binary,
		Root:          r.Root,
		SystemdCgroup: r.SystemdCgroup,
		Log:           logFile,
		LogFormat:     runc.JSON,
		// Kill runc if the shim dies. Otherwise runc could finish creating a container after
		// `delete` has looked for it.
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

// ReadStockRecord builds a record from the files that containerd's runc shim keeps in a bundle.
// That is needed when our binary has replaced the stock one while containers were running. The
// error is fs.ErrNotExist if the stock shim did not create the container.
func ReadStockRecord(dir, namespace string) (Record, error) {
	binary, err := os.ReadFile(filepath.Join(dir, "runtime"))
	if err != nil {
		return Record{}, err
	}
	var options struct {
		Root string `json:"root"`
	}
	if content, err := os.ReadFile(filepath.Join(dir, "options.json")); err == nil {
		if err := json.Unmarshal(content, &options); err != nil {
			return Record{}, fmt.Errorf("parse options.json in %s: %w", dir, err)
		}
	}
	return Record{Runtime: NewRuntime(string(binary), options.Root, namespace)}, nil
}

// ReadRecord reads the record in the bundle in dir. The error is fs.ErrNotExist if this shim never
// ran runc for the bundle.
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
		return Record{}, fmt.Errorf("%s has format %d, but this shim reads format %d", path, record.Format, recordFormat)
	}
	if record.Runtime.Binary == "" || record.Runtime.Root == "" {
		return Record{}, fmt.Errorf("%s names no OCI runtime", path)
	}
	return record, nil
}

// IsGone reports whether containerd has removed the bundle in dir. containerd does that when it
// has finished with a task, whether the task was deleted normally or dropped.
func IsGone(dir string) bool {
	_, err := os.Stat(dir)
	return errors.Is(err, fs.ErrNotExist)
}

// Rootfs returns where the root filesystem of the bundle in dir is mounted.
func Rootfs(dir string) string {
	return filepath.Join(dir, "rootfs")
}

// UnmountRootfs unmounts the root of the bundle in dir. It succeeds if nothing is mounted.
func UnmountRootfs(dir string) error {
	if err := mount.UnmountRecursive(Rootfs(dir), 0); err != nil {
		return fmt.Errorf("unmount the container's root: %w", err)
	}
	return nil
}
