// Package kernel reads what the NVIDIA kernel modules publish in /proc and /sys. Nothing here
// initialises a GPU. Cards, ModuleVersion and CopyConstantFiles take the driver's locks. Once a
// probe has run, the other functions do not, so every container start may call them.
package kernel

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/version"
)

// Root is the folder that holds proc and sys.
type Root string

// Host is the machine's own root.
const Host Root = "/"

// ErrNotLoaded means that the nvidia module is not in the kernel.
var ErrNotLoaded = errors.New("the nvidia kernel module is not loaded")

const driverDir = "proc/driver/nvidia"

func (r Root) path(elements ...string) string {
	return filepath.Join(string(r), filepath.Join(elements...))
}

func (r Root) read(elements ...string) (string, error) {
	// A container start reads dozens of these files, and os.ReadFile makes ten system calls for
	// each.
	path := r.path(elements...)
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	var text strings.Builder
	var buffer [4096]byte
	for {
		n, err := unix.Read(fd, buffer[:])
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return "", &fs.PathError{Op: "read", Path: path, Err: err}
		case n == 0:
			return text.String(), nil
		default:
			text.Write(buffer[:n])
		}
	}
}

func (r Root) exists(elements ...string) bool {
	_, err := os.Stat(r.path(elements...))
	return err == nil
}

// BootID changes at every boot.
func (r Root) BootID() (string, error) {
	id, err := r.read("proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(id), err
}

// ModuleVersion returns the version of the loaded nvidia module.
func (r Root) ModuleVersion() (string, error) {
	text, err := r.read(driverDir, "version")
	if errors.Is(err, fs.ErrNotExist) {
		return "", ErrNotLoaded
	}
	if err != nil {
		return "", err
	}
	// The words before the version differ between the open and closed modules.
	line, _, _ := strings.Cut(text, "\n")
	for word := range strings.FieldsSeq(line) {
		if version.IsDrivers(word) {
			return word, nil
		}
	}
	return "", fmt.Errorf("%s names no driver version: %q", r.path(driverDir, "version"), line)
}

// ModuleLoad returns a number that changes each time the nvidia module is loaded. It is the inode
// number of the module's folder in sysfs, or 0 if there is no sysfs.
func (r Root) ModuleLoad() uint64 {
	var stat unix.Stat_t
	if err := unix.Stat(r.path("sys/module/nvidia"), &stat); err != nil {
		return 0
	}
	return stat.Ino
}

// ModesetLoaded reports whether the nvidia-modeset module is in the kernel.
func (r Root) ModesetLoaded() bool {
	return r.exists("sys/module/nvidia_modeset")
}

// Majors are the major numbers of the driver's character devices.
type Majors struct {
	// GPU is the major of the GPUs' nodes and of the control node.
	GPU uint32
	// UVM can change each time nvidia-uvm is loaded. It is 0 while that module is not loaded.
	UVM uint32
	// Caps is 0 if the driver has no MIG support, and IMEX is 0 if it has no IMEX channels.
	Caps, IMEX uint32
}

// Majors reads /proc/devices.
func (r Root) Majors() (Majors, error) {
	text, err := r.read("proc/devices")
	if err != nil {
		return Majors{}, err
	}
	characterDevices, _, _ := strings.Cut(text, "Block devices:")
	var majors Majors
	for line := range strings.Lines(characterDevices) {
		number, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		major, err := strconv.ParseUint(number, 10, 32)
		if err != nil {
			continue
		}
		switch name {
		case "nvidia", "nvidia-frontend": // drivers before 550.40 use the second name
			majors.GPU = uint32(major)
		case "nvidia-uvm":
			majors.UVM = uint32(major)
		case "nvidia-caps":
			majors.Caps = uint32(major)
		case "nvidia-caps-imex-channels":
			majors.IMEX = uint32(major)
		}
	}
	if majors.GPU == 0 {
		return Majors{}, ErrNotLoaded
	}
	return majors, nil
}

// NodeAccess is the owner and mode of a device node.
type NodeAccess struct {
	UID, GID uint32
	Mode     fs.FileMode
}

// Params returns the text of the module's parameters.
func (r Root) Params() (string, error) {
	return r.readConstant(paramsFile)
}

// NodeAccess returns the owner and mode that the module's parameters set for new nodes.
func (r Root) NodeAccess() (NodeAccess, error) {
	text, err := r.Params()
	if err != nil {
		return NodeAccess{}, err
	}
	uid, hasUID := numberField(text, "DeviceFileUID")
	gid, hasGID := numberField(text, "DeviceFileGID")
	mode, hasMode := numberField(text, "DeviceFileMode")
	if !hasUID || !hasGID || !hasMode {
		return NodeAccess{}, fmt.Errorf("%s lacks DeviceFileUID, DeviceFileGID or DeviceFileMode", r.path(driverDir, "params"))
	}
	return NodeAccess{UID: uid, GID: gid, Mode: fs.FileMode(mode).Perm()}, nil
}

// IMEXChannelCount returns the number of IMEX channels, if the module's parameters include it.
func (r Root) IMEXChannelCount() (count uint32, known bool) {
	text, _ := r.Params()
	return numberField(text, "ImexChannelCount")
}

// field finds the value of key among "Key: value" lines, or returns "".
func field(text, key string) string {
	for line := range strings.Lines(text) {
		if value, found := strings.CutPrefix(line, key+":"); found {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// numberField is field for a decimal value.
func numberField(text, key string) (uint32, bool) {
	number, err := strconv.ParseUint(field(text, key), 10, 32)
	return uint32(number), err == nil
}
