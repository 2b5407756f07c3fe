package gpucheck

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/capture"
)

const pciDevices = "/sys/bus/pci/devices"

// cards returns the GPUs' folders in /proc, which are named for their bus ids.
func cards() []string {
	return glob("/proc/driver/nvidia/gpus/*")
}

func glob(patterns ...string) []string {
	var paths []string
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern)
		paths = append(paths, matches...)
	}
	return paths
}

// keepFiles copies the files that match the patterns into the given folder of the capture.
func (s *step) keepFiles(folder string, patterns ...string) {
	for _, path := range glob(patterns...) {
		content, err := os.ReadFile(path)
		s.logError(err)
		if err == nil {
			s.keep(folder+path, content)
		}
	}
}

func captureMachine(s *step) (simulated bool, err error) {
	var names unix.Utsname
	if err := unix.Uname(&names); err != nil {
		return false, err
	}
	host := capture.Host{
		Kernel: unix.ByteSliceToString(names.Release[:]), Architecture: unix.ByteSliceToString(names.Machine[:]),
		Path: os.Getenv("PATH"), LibraryPath: os.Getenv("LD_LIBRARY_PATH"),
	}
	s.keepFiles("machine", "/proc/version", "/proc/cmdline", "/proc/filesystems", "/proc/cgroups", "/proc/config.gz", "/boot/config-"+host.Kernel,
		"/proc/self/mountinfo", "/proc/self/cgroup", "/proc/self/status", "/sys/fs/cgroup/cgroup.controllers", "/sys/fs/cgroup/cgroup.subtree_control",
		"/etc/os-release", "/etc/ld.so.conf", "/etc/ld.so.conf.d/*", "/etc/ld.so.preload", "/sys/module/firmware_class/parameters/path")
	// The PCI uevent files show a GPU even if its driver is not loaded.
	for _, vendor := range glob(pciDevices + "/*/vendor") {
		const nvidiaVendorID = "0x10de"
		id, _ := os.ReadFile(vendor)
		if strings.TrimSpace(string(id)) == nvidiaVendorID {
			s.keepFiles("machine", filepath.Dir(vendor)+"/uevent")
		}
	}
	for _, card := range cards() {
		var filesystem unix.Statfs_t
		if unix.Statfs(card+"/information", &filesystem) == nil && filesystem.Type != unix.PROC_SUPER_MAGIC {
			host.Simulated = true
		}
	}

	release, _ := os.ReadFile("/etc/os-release")
	_, system, _ := strings.Cut(string(release), "PRETTY_NAME=")
	system, _, _ = strings.Cut(system, "\n")
	s.tell(fmt.Sprintf("Linux %s on %s, %s, %s", host.Kernel, host.Architecture, strings.Trim(system, `"`), describeCgroups()))
	return host.Simulated, keepJSON(s, capture.HostEntry, host)
}

const cgroupRoot = "/sys/fs/cgroup"

func hasCgroups() bool {
	return len(glob(cgroupRoot+"/cgroup.procs", cgroupRoot+"/*/cgroup.procs")) > 0
}

func describeCgroups() string {
	if controllers, err := os.ReadFile(cgroupRoot + "/cgroup.controllers"); err == nil {
		return fmt.Sprintf("cgroup v2 with the controllers %v", strings.Fields(string(controllers)))
	}
	if hasCgroups() {
		return "cgroup v1"
	}
	return "no cgroups mounted"
}

// safeToRead reports whether a driver file in /proc is known to do nothing but print state.
// Some are not safe. For example, exercise_error_forwarding has an effect when it is closed,
// and reading numa_status or unbindLock waits uninterruptibly for a GPU's lock.
func safeToRead(path string) bool {
	name := filepath.Base(path)
	return slices.Contains([]string{"version", "params", "registry", "information", "power", "permissions"}, name) || strings.HasSuffix(name, "-minors") ||
		slices.ContainsFunc([]string{"/capabilities/", "/warnings/", "/patches/"}, func(folder string) bool { return strings.Contains(path, folder) })
}

// snapshot returns a step that copies the driver's files in /proc and /sys, and a list of
// its device nodes, into the capture.
func snapshot(moment capture.Moment) func(*step) ([]capture.Node, error) {
	return func(s *step) ([]capture.Node, error) {
		folder := string(moment)
		nodes := listNodes()
		errs := []error{keepJSON(s, moment.NodesEntry(), nodes)}
		s.keepFiles(folder, "/proc/devices", "/proc/modules", "/sys/module/nvidia*/version")
		for _, card := range cards() {
			device := filepath.Join(pciDevices, filepath.Base(card))
			s.keepFiles(folder, device+"/numa_node")
			for _, drm := range glob(device+"/drm", device+"/drm/*") {
				s.keep(folder+drm+"/", nil)
			}
		}
		for _, root := range glob("/proc/driver/nvidia*") {
			errs = append(errs, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
				switch {
				case err != nil:
					s.logError(err)
				case entry.IsDir():
					s.keep(folder+path+"/", nil)
				case entry.Type().IsRegular() && safeToRead(path):
					s.keepFiles(folder, path)
				default:
					_, _ = fmt.Fprintln(&s.log, "not read:", path)
				}
				return nil
			}))
		}
		version, err := os.ReadFile("/proc/driver/nvidia/version")
		if err == nil && moment == capture.Before {
			// Report the line only up to the version, because the rest names the machine
			// that built the module.
			s.tell(versionLine.FindString(string(version)))
		}
		return nodes, errors.Join(errs...)
	}
}

var versionLine = regexp.MustCompile(`^.*? \d+\.\d+(\.\d+)?`)

func listNodes() []capture.Node {
	nodes := []capture.Node{}
	for _, path := range glob("/dev/nvidia*", "/dev/nvidia*/*", "/dev/dri/*", "/dev/gdrdrv") {
		var stat unix.Stat_t
		if unix.Stat(path, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFCHR {
			nodes = append(nodes, capture.Node{Path: path, Major: unix.Major(stat.Rdev), Minor: unix.Minor(stat.Rdev), Access: accessOf(stat)})
		}
	}
	return nodes
}

func accessOf(stat unix.Stat_t) capture.Access {
	return capture.Access{Mode: stat.Mode &^ unix.S_IFMT, UID: stat.Uid, GID: stat.Gid}
}

// keepKernelLog copies into the capture the kernel's messages about the driver and about
// overlayfs, which provides the containers' root filesystems.
func keepKernelLog(s *sender) {
	log := make([]byte, capture.MaxEntrySize)
	length, err := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, log)
	if err != nil {
		return
	}
	lines := regexp.MustCompile(`(?mi)^.*(NVRM|nvidia|overlayfs).*\n`).FindAllString(string(log[:length]), -1)
	s.keep("machine/kernel.log", []byte(strings.Join(lines, "")))
}
