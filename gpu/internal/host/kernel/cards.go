package kernel

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// CardFolder returns the folder in /proc that describes the GPU with the given bus id.
func CardFolder(busID string) string {
	return filepath.Join("/", driverDir, "gpus", busID)
}

// Binding is a GPU's attachment to the module. A GPU keeps its minor for as long as one
// binding lasts. nvidia-smi resets a GPU by unbinding it and binding it again.
type Binding struct {
	BusID string `json:"busID"`
	// Inode is the inode number of the device's driver link in sysfs. Each binding creates a new
	// link. Inode is 0 if there is no sysfs.
	Inode uint64 `json:"inode,omitempty"`
}

// Bindings lists the GPUs that the module has bound, in order of bus id.
func (r Root) Bindings() ([]Binding, error) {
	entries, err := os.ReadDir(r.path(driverDir, "gpus"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var bindings []Binding
	for _, entry := range entries {
		var link unix.Stat_t
		_ = unix.Lstat(r.path(pciDir, entry.Name(), "driver"), &link)
		bindings = append(bindings, Binding{BusID: entry.Name(), Inode: link.Ino})
	}
	return bindings, nil
}

// Card is a GPU as the kernel sees it. Its UUID is left out because the
// kernel only knows it while the GPU is initialised.
type Card struct {
	BusID string `json:"busID"`
	// Minor is -1 if the driver does not report it, as happens for a GPU that it cannot wake.
	Minor int `json:"minor"`
	// Excluded is set for a GPU that the operator has named in NVreg_ExcludedGpus.
	Excluded bool `json:"excluded,omitempty"`
}

// Cards describes the GPUs that the module has bound, in order of bus id. This wakes each
// GPU and takes the driver's global lock, so only the probe may call it.
func (r Root) Cards() ([]Card, error) {
	bindings, err := r.Bindings()
	var cards []Card
	for _, binding := range bindings {
		card := Card{BusID: binding.BusID, Minor: -1}
		// Ignore an error, so that one failing GPU does not make the others unusable.
		text, _ := r.read(driverDir, "gpus", binding.BusID, "information")
		if minor, ok := numberField(text, "Device Minor"); ok {
			card.Minor = int(minor)
		}
		card.Excluded = field(text, "GPU Excluded") == "Yes"
		cards = append(cards, card)
	}
	return cards, err
}

// DeniesNode reports whether this process's device cgroup denies access to the node at path. That
// happens inside a container that was given only some of the host's GPUs. The node is not opened,
// so the driver is not involved.
func (r Root) DeniesNode(path string) bool {
	return errors.Is(unix.Access(r.path(path), unix.R_OK|unix.W_OK), unix.EPERM)
}

// NeedsFabricManager reports whether the host has NVSwitches, which carry no traffic until
// nvidia-fabricmanager has set them up.
func (r Root) NeedsFabricManager() bool {
	switches, _ := os.ReadDir(r.path("proc/driver/nvidia-nvswitch/devices"))
	return len(switches) > 0
}
