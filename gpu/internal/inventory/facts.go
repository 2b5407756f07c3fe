package inventory

import (
	"slices"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
)

// Facts are the properties of the host that a probe's result depends on.
type Facts struct {
	Kernel    KernelFacts      `json:"kernel"`
	Locations driver.Locations `json:"locations"`
	// Folders has a stamp for each folder that was searched for the driver, and for each folder
	// of the driver's view.
	Folders []FolderStamp `json:"folders"`
}

// KernelFacts change whenever the set of GPUs or their numbering may have changed.
type KernelFacts struct {
	BootID           string           `json:"bootID"`
	ModuleLoad       uint64           `json:"moduleLoad"`
	UVMLoaded        bool             `json:"uvmLoaded"`
	ModesetLoaded    bool             `json:"modesetLoaded,omitempty"`
	SELinuxEnforcing bool             `json:"selinuxEnforcing"`
	Bindings         []kernel.Binding `json:"bindings"`
	MIGInstances     []string         `json:"migInstances,omitempty"`

	// Reading ModuleVersion and Cards takes the driver's locks, so only the probe reads them.
	// They cannot change unless ModuleLoad or Bindings changes too.
	ModuleVersion string        `json:"moduleVersion"`
	Cards         []kernel.Card `json:"cards"`

	// DeniedMinors are the minors of the GPUs that the probe's device cgroup did not let it open.
	// Those GPUs are missing from the inventory, so the inventory is valid only for processes
	// that cannot open them either.
	DeniedMinors []int `json:"deniedMinors,omitempty"`

	// WithheldNodes are the nodes of GPUs and MIG devices that the host lacked, and that nothing
	// may create. Those devices are missing from the inventory.
	WithheldNodes []string `json:"withheldNodes,omitempty"`
	// Nodes tells, for the path of each GPU's node and of each withheld one, whether it existed.
	Nodes map[string]bool `json:"nodes,omitempty"`
}

// ReadKernelFacts returns the current facts, without those about device nodes. It takes the
// driver's locks, so only the probe may call it.
func ReadKernelFacts(root kernel.Root) (KernelFacts, error) {
	facts, err := readLockFreeFacts(root)
	if err != nil {
		return KernelFacts{}, err
	}
	facts.ModuleVersion, err = root.ModuleVersion()
	if err != nil {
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
	facts.BootID, err = root.BootID()
	if err != nil {
		return KernelFacts{}, err
	}
	facts.Bindings, err = root.Bindings()
	return facts, err
}

// hold reports whether the facts are still true.
func (f KernelFacts) hold(root kernel.Root) bool {
	now, err := readLockFreeFacts(root)
	if err != nil {
		return false
	}
	// Without sysfs, a reload of the module can be detected only if its version differs.
	if now.ModuleLoad == 0 {
		version, _ := root.ModuleVersion()
		if version != f.ModuleVersion {
			return false
		}
	}
	for path, existed := range f.Nodes {
		if root.HasNode(path) != existed {
			return false
		}
	}
	allowedHere := func(minor int) bool { return !root.DeniesNode(device.NodePath(minor)) }
	return f.BootID == now.BootID &&
		f.ModuleLoad == now.ModuleLoad &&
		f.UVMLoaded == now.UVMLoaded &&
		f.ModesetLoaded == now.ModesetLoaded &&
		f.SELinuxEnforcing == now.SELinuxEnforcing &&
		slices.Equal(f.Bindings, now.Bindings) &&
		slices.Equal(f.MIGInstances, now.MIGInstances) &&
		!slices.ContainsFunc(f.DeniedMinors, allowedHere)
}

// Now returns the nanoseconds since boot, the clock that Inventory.Begun uses.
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

// StampFolders returns the current stamp of each folder.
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
		!slices.ContainsFunc(f.Folders, func(stored FolderStamp) bool { return stamp(stored.Path) != stored })
}
