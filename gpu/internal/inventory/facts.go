package inventory

import (
	"slices"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
)

// Facts are what a probe's result depends on.
type Facts struct {
	Kernel    KernelFacts      `json:"kernel"`
	Locations driver.Locations `json:"locations"`
	// Folders are those searched for the driver, and those of its view.
	Folders []FolderStamp `json:"folders"`
}

// KernelFacts change when the GPUs, or their numbering, may have.
type KernelFacts struct {
	BootID           string           `json:"bootID"`
	ModuleLoad       uint64           `json:"moduleLoad"`
	UVMLoaded        bool             `json:"uvmLoaded"`
	ModesetLoaded    bool             `json:"modesetLoaded,omitempty"`
	SELinuxEnforcing bool             `json:"selinuxEnforcing"`
	Bindings         []kernel.Binding `json:"bindings"`
	MIGInstances     []string         `json:"migInstances,omitempty"`

	// Reading the next two takes the driver's locks, so only the probe does. They cannot
	// change unless ModuleLoad or Bindings does.
	ModuleVersion string        `json:"moduleVersion"`
	Cards         []kernel.Card `json:"cards"`

	// DeniedMinors are those of the GPUs that the probe's device cgroup kept it from.
	// They are missing from the inventory, which therefore serves only processes that
	// are kept from them too.
	DeniedMinors []int `json:"deniedMinors,omitempty"`
}

// ReadKernelFacts returns the facts as they are now, without DeniedMinors. It is for the probe.
func ReadKernelFacts(root kernel.Root) (KernelFacts, error) {
	facts, err := readLockFreeFacts(root)
	if err != nil {
		return KernelFacts{}, err
	}
	if facts.ModuleVersion, err = root.ModuleVersion(); err != nil {
		return KernelFacts{}, err
	}
	facts.Cards, err = root.Cards()
	return facts, err
}

func readLockFreeFacts(root kernel.Root) (KernelFacts, error) {
	facts := KernelFacts{
		ModuleLoad:       root.ModuleLoad(),
		ModesetLoaded:    root.ModesetLoaded(),
		SELinuxEnforcing: root.SELinuxEnforcing(),
		MIGInstances:     root.MIGInstances(),
	}
	majors, err := root.Majors()
	if err != nil {
		return KernelFacts{}, err
	}
	facts.UVMLoaded = majors.UVM != 0
	if facts.BootID, err = root.BootID(); err != nil {
		return KernelFacts{}, err
	}
	facts.Bindings, err = root.Bindings()
	return facts, err
}

func (f KernelFacts) hold(root kernel.Root) bool {
	now, err := readLockFreeFacts(root)
	// Without sysfs, only its version tells one load of the module from another.
	if err == nil && now.ModuleLoad == 0 {
		if version, _ := root.ModuleVersion(); version != f.ModuleVersion {
			return false
		}
	}
	return err == nil &&
		f.BootID == now.BootID &&
		f.ModuleLoad == now.ModuleLoad &&
		f.UVMLoaded == now.UVMLoaded &&
		f.ModesetLoaded == now.ModesetLoaded &&
		f.SELinuxEnforcing == now.SELinuxEnforcing &&
		slices.Equal(f.Bindings, now.Bindings) &&
		slices.Equal(f.MIGInstances, now.MIGInstances) &&
		!slices.ContainsFunc(f.DeniedMinors, func(minor int) bool { return !root.DeniesNode(device.NodePath(minor)) })
}

// Now reads the clock of Inventory.Begun.
func Now() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every kernel has this clock
	return now.Nano()
}

// FolderStamp changes when a file in the folder is added, removed or renamed,
// which is how installers replace files. A missing folder has a stamp too.
type FolderStamp struct {
	Path     string `json:"path"`
	Inode    uint64 `json:"inode,omitempty"`
	Modified int64  `json:"modified,omitempty"` // in nanoseconds
}

// StampFolders returns the stamps as they are now.
func StampFolders(paths []string) []FolderStamp {
	stamps := make([]FolderStamp, len(paths))
	for i, path := range paths {
		stamps[i] = stamp(path)
	}
	return stamps
}

func stamp(path string) FolderStamp {
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return FolderStamp{Path: path}
	}
	return FolderStamp{Path: path, Inode: stat.Ino, Modified: stat.Mtim.Nano()}
}

// hold reports whether the facts are still true.
func (f Facts) hold(root kernel.Root, locations driver.Locations) bool {
	return f.Kernel.hold(root) &&
		f.Locations.Equal(locations) &&
		!slices.ContainsFunc(f.Folders, func(then FolderStamp) bool { return stamp(then.Path) != then })
}
