// Package process reads /proc. What cannot be read is empty.
package process

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Process is a pid.
type Process int

// OfHost returns root's processes in our own mount namespace. Any other could be
// posing as containerd or a shim.
func OfHost() []Process {
	own, _ := os.Readlink("/proc/self/ns/mnt")
	entries, _ := os.ReadDir("/proc")
	var all []Process
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if p := Process(pid); err == nil && p.link("ns/mnt") == own && strings.Contains(p.read("status"), "\nUid:\t0\t") {
			all = append(all, p)
		}
	}
	return all
}

func (p Process) path(name string) string {
	return filepath.Join("/proc", strconv.Itoa(int(p)), name)
}

func (p Process) read(name string) string {
	content, _ := os.ReadFile(p.path(name))
	return string(content)
}

func (p Process) link(name string) string {
	target, _ := os.Readlink(p.path(name))
	return strings.TrimSuffix(target, " (deleted)")
}

// Args returns the command line.
func (p Process) Args() []string {
	return strings.FieldsFunc(p.read("cmdline"), func(r rune) bool { return r == 0 })
}

// Executable returns the program's path, where an upgrade may have put another.
func (p Process) Executable() string {
	return p.link("exe")
}

// Dir returns the working directory.
func (p Process) Dir() string {
	return p.link("cwd")
}

// InCgroupOf reports whether the process is in a cgroup named after a container.
func (p Process) InCgroupOf(id string) bool {
	cgroups := p.read("cgroup")
	return strings.Contains(cgroups, "/"+id+"\n") || strings.Contains(cgroups, "-"+id+".scope")
}

// Started is zero if the process has ended.
func (p Process) Started() time.Time {
	stat := p.read("stat")
	// The name comes before the other fields, and can hold anything.
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	const state, threads, startTime, tick = 0, 17, 19, 10 * time.Millisecond
	// A process whose first thread has ended looks like a zombie.
	if len(fields) <= startTime || (fields[state] == "Z" && fields[threads] == "1") {
		return time.Time{}
	}
	ticks, _ := strconv.ParseInt(fields[startTime], 10, 64)
	var sinceBoot unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &sinceBoot)
	return time.Now().Add(time.Duration(ticks)*tick - time.Duration(sinceBoot.Nano()))
}
