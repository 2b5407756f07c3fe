package memlimit

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/kernel"
)

const (
	// recordPrefix, followed by a GPU's UUID, names an extended attribute of a container's cgroup.
	// Only root on the host can read or change an attribute of the class "trusted". Containers outlive
	// an upgrade, so a record of another format needs another name.
	recordPrefix = "trusted.nvshim.limits.v1."
	// maxRecord is the kernel's limit on the size of an attribute.
	maxRecord = 64 << 10
)

// record holds the terms that the hooks have applied for a container on one GPU.
type record struct {
	// Pid is that of the container's first process. It tells an earlier container's record apart,
	// where an engine uses a cgroup again.
	Pid int `json:"pid"`
	Terms
}

// readRecord returns the zero record if the cgroup has none, or no longer exists.
func readRecord(cgroup, uuid string) (record, error) {
	var r record
	var content [maxRecord]byte
	size, err := unix.Getxattr(cgroup, recordPrefix+uuid, content[:])
	switch {
	case errors.Is(err, unix.ENODATA), errors.Is(err, unix.ENOENT):
		return record{}, nil
	case err == nil:
		err = json.Unmarshal(content[:size], &r)
	}
	if err != nil {
		return record{}, fmt.Errorf("read the record of %s: %w", cgroup, err)
	}
	return r, nil
}

func (r record) write(cgroup, uuid string) error {
	content, err := json.Marshal(r)
	if err == nil {
		err = unix.Setxattr(cgroup, recordPrefix+uuid, content, 0)
	}
	if err != nil {
		return fmt.Errorf("write the record of %s: %w", cgroup, err)
	}
	return nil
}

// holders returns the terms of each of the containers that is running and has a share of the GPU.
// With an error, it returns those that it could read.
func holders(containers []string, uuid string) ([]Terms, error) {
	var all []Terms
	var errs []error
	for _, cgroup := range containers {
		r, err := readRecord(cgroup, uuid)
		errs = append(errs, err)
		if len(r.Shares) > 0 && !isEmpty(cgroup) {
			all = append(all, r.Terms)
		}
	}
	return all, errors.Join(errs...)
}

// lock makes the host's hooks take turns. A pod's containers change the same limit, and NVML adds a
// soft limit to cgroups that all containers have in common. The lock is not on a cgroup's folder,
// because any user could hold that.
func lock() (unlock func(), err error) {
	if err := os.MkdirAll(kernel.StateDir, 0o755); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(filepath.Join(kernel.StateDir, "limits.lock"), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", file.Name(), err), file.Close())
	}
	return func() { _ = file.Close() }, nil
}
