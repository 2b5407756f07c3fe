package inventory

import (
	"slices"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/driver"
	"nvshim/gpu/internal/kernel"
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
	BootID           string        `json:"bootID"`
	ModuleVersion    string        `json:"moduleVersion"`
	ModuleLoad       uint64        `json:"moduleLoad"`
	UVMLoaded        bool          `json:"uvmLoaded"`
	SELinuxEnforcing bool          `json:"selinuxEnforcing"`
	Cards            []kernel.Card `json:"cards"`
	MIGInstances     []string      `json:"migInstances,omitempty"`
}

// ReadKernelFacts returns the facts as they are now.
func ReadKernelFacts(root kernel.Root) (KernelFacts, error) {
	facts := KernelFacts{
		ModuleLoad:       root.ModuleLoad(),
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
	if facts.ModuleVersion, err = root.ModuleVersion(); err != nil {
		return KernelFacts{}, err
	}
	if facts.Cards, err = root.Cards(); err != nil {
		return KernelFacts{}, err
	}
	return facts, nil
}

func (f KernelFacts) equal(other KernelFacts) bool {
	return f.BootID == other.BootID &&
		f.ModuleVersion == other.ModuleVersion &&
		f.ModuleLoad == other.ModuleLoad &&
		f.UVMLoaded == other.UVMLoaded &&
		f.SELinuxEnforcing == other.SELinuxEnforcing &&
		slices.Equal(f.Cards, other.Cards) &&
		slices.Equal(f.MIGInstances, other.MIGInstances)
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
	now, err := ReadKernelFacts(root)
	return err == nil && now.equal(f.Kernel) &&
		f.Locations.Equal(locations) &&
		!slices.ContainsFunc(f.Folders, func(then FolderStamp) bool { return stamp(then.Path) != then })
}
