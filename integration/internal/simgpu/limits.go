package simgpu

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

// The cgroup controllers through which the driver accounts for memory.
const (
	DMem = "dmem"
	Misc = "misc"
)

// These faults bear on memory limits, and work only under the simulated NVML.
const (
	// IgnoresLimits is the index of a GPU for which setting a limit succeeds and does nothing.
	IgnoresLimits Fault = "ignores_limits"
	// UnenforcedLimits is the index of a GPU that reports its limits, and lets allocations pass them.
	UnenforcedLimits Fault = "unenforced_limits"
	// UndelegatedDepth is the depth from which cgroups lack the simulated controllers. The
	// children of the root have depth 1.
	UndelegatedDepth Fault = "undelegated_depth"
	// CUDAAllocates, with any value, lets the simulated libcuda find a GPU, on which it can only allocate.
	CUDAAllocates Fault = "cuda_allocates"
)

// SetControllers gives the kernel exactly these of the controllers DMem and Misc, whichever it
// really has. Without a call, the simulated NVML uses the real ones. The host must have cgroup v2.
func SetControllers(controllers ...string) error {
	const table, library = stateDir + "/cgroups", stateDir + "/controllers.so"
	lines := []byte("#subsys_name\thierarchy\tnum_cgroups\tenabled\n")
	for _, name := range []string{DMem, Misc} {
		enabled := 0
		if slices.Contains(controllers, name) {
			enabled = 1
		}
		lines = fmt.Appendf(lines, "%s\t0\t1\t%d\n", name, enabled)
	}
	// The table is bind-mounted, so it is written in place.
	err := errors.Join(os.WriteFile(table, lines, 0o644), replaceState("controllers", strings.Join(controllers, " ")), forgetMemory())
	if _, statErr := os.Stat(library); err != nil || statErr == nil {
		return err
	}
	if err := compile(library, "controllers.c", "-shared", "-fPIC"); err != nil {
		return err
	}
	return errors.Join(sandbox.Mount(table, "/proc/cgroups", "", unix.MS_BIND, ""), shell.WriteFile("/etc/ld.so.preload", library+"\n", 0o644))
}

// forgetMemory drops all limits and allocations. Any user of a container may allocate, so the
// folder is open to all.
func forgetMemory() error {
	const folder = stateDir + "/memory"
	return errors.Join(os.RemoveAll(folder), os.Mkdir(folder, 0o777), os.Chmod(folder, 0o777))
}

// MemoryLimits returns a line "UUID cgroup soft hard" for each valid call that set limits.
func MemoryLimits() string {
	log, _ := os.ReadFile(stateDir + "/limits")
	return string(log)
}

// Limits are a cgroup's limits on a GPU, in MiB. Each is 0 if there is none.
type Limits struct {
	Soft, Hard int
}

// LimitsOf asks the simulated NVML for the limits of a cgroup's folder. Under Misc, those are the
// limits of the nearest cgroup that has any.
func LimitsOf(index int, cgroup string) (Limits, error) {
	output, err := shell.Run("nvidia-smi", "memory-limits", "--get", "-n", cgroup, "-i", strconv.Itoa(index))
	if strings.Contains(output, "Not Supported") {
		return Limits{}, nil
	}
	var limits Limits
	if err == nil {
		_, err = fmt.Sscanf(strings.ReplaceAll(output, "max", "0 MiB"), "soft limit: %d MiB\nhard limit: %d MiB", &limits.Soft, &limits.Hard)
	}
	return limits, err
}
