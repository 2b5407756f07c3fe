package kernel

import (
	"slices"
	"strconv"
	"strings"

	"nvshim/internal/problem"
)

// Controller is a cgroup controller through which the driver accounts for GPU memory.
type Controller string

const (
	// DMem keeps the limits in the kernel. The limits of all of a process's cgroups apply.
	DMem Controller = "dmem"
	// Misc only tells the driver a process's cgroup. The driver keeps the limits, and charges
	// only the nearest cgroup that has one.
	Misc Controller = "misc"
)

// The values of the module's RmMemacctMode. Any other leaves the choice to the driver.
const (
	accountingOff = iota
	accountingByMisc
	accountingByDMem
)

// MemoryController returns the controller that a driver with memory limits uses on this host, or a
// problem if there is none.
func (r Root) MemoryController() (Controller, error) {
	if !r.HasCgroupV2() {
		return "", problem.Causef("this host does not use cgroup v2, which GPU memory limits need").Remedyf("boot with systemd.unified_cgroup_hierarchy=1")
	}
	params, err := r.Params()
	if err != nil {
		return "", problem.Causef("the nvidia module's parameters cannot be read (%w)", err).Remedyf("load the module")
	}
	const dropMode = "take RmMemacctMode out of NVreg_RegistryDwords, and reload the nvidia module"
	candidates := []Controller{DMem, Misc}
	mode, isSet := registryDword(params, "RmMemacctMode")
	switch {
	case !isSet:
	case mode == accountingOff:
		return "", problem.Causef("RmMemacctMode=0 turns the driver's memory limits off").Remedyf(dropMode)
	case mode == accountingByMisc:
		candidates = []Controller{Misc}
	case mode == accountingByDMem:
		candidates = []Controller{DMem}
	}
	if i := slices.IndexFunc(candidates, r.hasController); i >= 0 {
		return candidates[i], nil
	}
	if len(candidates) == 1 {
		return "", problem.Causef("RmMemacctMode=%d selects the %s cgroup controller for memory limits, which the kernel lacks", mode, candidates[0]).Remedyf(dropMode)
	}
	return "", problem.Causef("the kernel has neither the dmem nor the misc cgroup controller, one of which GPU memory limits need").
		Remedyf("boot a kernel with CONFIG_CGROUP_DMEM or CONFIG_CGROUP_MISC, and do not name them in cgroup_disable")
}

// hasController asks /proc/cgroups first. That file describes the whole kernel, whereas in a pod
// cgroup.controllers lists only what was delegated to it. Recent kernels leave some controllers out
// of /proc/cgroups.
func (r Root) hasController(controller Controller) bool {
	table, _ := r.read("proc/cgroups")
	for line := range strings.Lines(table) {
		// The columns are the name, the v1 hierarchy or 0, the number of cgroups, and "enabled".
		if fields := strings.Fields(line); len(fields) == 4 && fields[0] == string(controller) {
			return fields[1] == "0" && fields[3] == "1"
		}
	}
	available, _ := r.read("sys/fs/cgroup/cgroup.controllers")
	return slices.Contains(strings.Fields(available), string(controller))
}

// registryDword finds a key in the module's NVreg_RegistryDwords, which has the form "a=1;b=0x2".
func registryDword(params, key string) (value uint64, isSet bool) {
	for entry := range strings.SplitSeq(strings.Trim(field(params, "RegistryDwords"), `"`), ";") {
		name, text, _ := strings.Cut(entry, "=")
		number, err := strconv.ParseUint(strings.TrimSpace(text), 0, 32)
		if err == nil && strings.EqualFold(strings.TrimSpace(name), key) {
			value, isSet = number, true
		}
	}
	return value, isSet
}
