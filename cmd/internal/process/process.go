// Package process describes the host's processes. A process can end at any time, so a
// value that cannot be read is returned empty and not as an error.
package process

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/cgroups/v3"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Process is a process id.
type Process int

// OfHost returns the processes that belong to root and share our mount namespace. Any
// other process could be posing as containerd or a shim.
func OfHost() []Process {
	own := Process(os.Getpid()).mountNamespace()
	procs, _ := procfs.AllProcs()
	var found []Process
	for _, proc := range procs {
		if Process(proc.PID).mountNamespace() != own {
			continue
		}
		status, err := proc.NewStatus()
		if err == nil && status.UIDs[0] == 0 {
			found = append(found, Process(proc.PID))
		}
	}
	return found
}

// Named returns those of the host's processes that were started under the given name.
func Named(name string) []Process {
	return slices.DeleteFunc(OfHost(), func(p Process) bool {
		args := p.Args()
		return len(args) == 0 || filepath.Base(strings.TrimSpace(args[0])) != name
	})
}

// mountNamespace reads one link. procfs would read the links of all namespaces, and fail
// if any of them is unreadable.
func (p Process) mountNamespace() string {
	namespace, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", p))
	return namespace
}

// read calls one of procfs's readers, and returns the zero value if that fails.
func read[T string | []string | procfs.ProcStat](p Process, reader func(procfs.Proc) (T, error)) (value T) {
	proc, err := procfs.NewProc(int(p))
	if err == nil {
		value, _ = reader(proc)
	}
	return value
}

// deletedSuffix is what the kernel appends to the path of a file that has been removed.
const deletedSuffix = " (deleted)"

// Args returns the command line.
func (p Process) Args() []string {
	return read(p, procfs.Proc.CmdLine)
}

// Flags returns each value of the command-line flag that has one of the given names.
func (p Process) Flags(names ...string) (values []string) {
	args := p.Args()
	for i, arg := range args {
		name, value, hasValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		if !strings.HasPrefix(arg, "-") || !slices.Contains(names, name) {
			continue
		}
		if !hasValue && i+1 < len(args) {
			value = args[i+1]
		}
		values = append(values, value)
	}
	return values
}

// Flag returns the last of those values, or "".
func (p Process) Flag(names ...string) string {
	values := p.Flags(names...)
	if len(values) == 0 {
		return ""
	}
	return values[len(values)-1]
}

// PathFlag is Flag for a path, which it makes absolute.
func (p Process) PathFlag(names ...string) string {
	path := p.Flag(names...)
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(p.Dir(), path)
}

// Executable returns the path that the process was started from. An upgrade may have
// replaced the file since.
func (p Process) Executable() string {
	return strings.TrimSuffix(read(p, procfs.Proc.Executable), deletedSuffix)
}

// Dir returns the working directory.
func (p Process) Dir() string {
	return strings.TrimSuffix(read(p, procfs.Proc.Cwd), deletedSuffix)
}

// Unit returns the name of the systemd service in which the process runs, without its suffix, or "".
func (p Process) Unit() string {
	v1, v2, _ := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", p))
	unit, isService := strings.CutSuffix(filepath.Base(cmp.Or(v1["name=systemd"], v2)), ".service")
	if !isService {
		return ""
	}
	return unit
}

// InCgroupOf reports whether the process is in a cgroup named after the given container,
// by either the cgroupfs or the systemd driver.
func (p Process) InCgroupOf(id string) bool {
	v1, v2, _ := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", p))
	return slices.ContainsFunc(append(slices.Collect(maps.Values(v1)), v2), func(path string) bool {
		return strings.HasSuffix(path, "/"+id) || strings.Contains(path, "-"+id+".scope")
	})
}

// Started returns when the process started, or the zero time if it has ended.
func (p Process) Started() time.Time {
	stat := read(p, procfs.Proc.Stat)
	// A live process also shows as a zombie once its first thread has ended.
	if stat.State == "" || (stat.State == "Z" && stat.NumThreads == 1) {
		return time.Time{}
	}
	// procfs's StartTime can be a second early, because /proc/stat rounds the boot time.
	const tick = 10 * time.Millisecond
	var sinceBoot unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &sinceBoot)
	return time.Now().Add(time.Duration(stat.Starttime)*tick - time.Duration(sinceBoot.Nano()))
}

// ChangedSince reports whether one of the files has changed since a process started. It reports
// false for the zero time, which stands for a process that is not running.
func ChangedSince(started time.Time, files ...string) bool {
	// The kernel gives the start time only in clock ticks.
	const margin = 100 * time.Millisecond
	return !started.IsZero() && slices.ContainsFunc(files, func(file string) bool {
		info, err := os.Stat(file)
		return err == nil && info.ModTime().After(started.Add(margin))
	})
}
