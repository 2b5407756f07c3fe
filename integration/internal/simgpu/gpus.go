package simgpu

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"nvshim/integration/internal/shell"
)

// maxGPUs is the largest number of GPUs that a simulated host can have.
const maxGPUs = 16

// GPU is a simulated GPU.
type GPU struct {
	UUID, Model string
	// Arch is the compute capability, as "8.0".
	Arch             string
	Minor, MemoryMiB int
	address          string
}

// Node returns the path of the GPU's device node.
func (g GPU) Node() string {
	return "/dev/nvidia" + strconv.Itoa(g.Minor)
}

// BusID returns the GPU's PCI address.
func (g GPU) BusID() string {
	return g.address
}

// Holders returns the ids of the processes that have the GPU open through a driver.
func (g GPU) Holders() []int {
	var pids []int
	links, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, link := range links {
		target, _ := os.Readlink(link)
		if strings.HasSuffix(target, "/simgpu/nodes/"+filepath.Base(g.Node())) {
			pid, _ := strconv.Atoi(strings.Split(link, "/")[2])
			pids = append(pids, pid)
		}
	}
	return slices.Compact(pids)
}

// GPUs returns the host's GPUs in index order. There are four unless Plug was called. Each
// GPU's minor number differs from its index.
func GPUs() []GPU {
	table, _ := os.ReadFile(stateDir + "/gpus")
	var gpus []GPU
	for line := range strings.Lines(string(table)) {
		fields := strings.SplitN(strings.TrimSpace(line), " ", 6)
		gpu := GPU{UUID: fields[0], address: fields[2], Arch: fields[4], Model: fields[5]}
		gpu.Minor, _ = strconv.Atoi(fields[1])
		gpu.MemoryMiB, _ = strconv.Atoi(fields[3])
		gpus = append(gpus, gpu)
	}
	return gpus
}

func usualGPUs(count int) []GPU {
	gpus := make([]GPU, count)
	for i := range gpus {
		gpus[i] = GPU{
			UUID:  fmt.Sprintf("GPU-%s-5151-4000-8000-0000000000%x%x", strings.Repeat(fmt.Sprintf("%x", i), 8), (0xa+i)%16, i),
			Model: "Simulated GPU", Arch: "8.0", MemoryMiB: 16384, Minor: i ^ 2,
			address: fmt.Sprintf("0000:%02x:00.0", []int{0x1a, 0x3b, 0x86, 0xaf}[min(i, 3)]+max(0, i-3)),
		}
	}
	return gpus
}

// writeGPUs writes the state file that lists the GPUs. It also creates the files that a
// process holds open in place of the device nodes. See open_node in csrc/machine.h.
func writeGPUs(gpus []GPU) error {
	var table strings.Builder
	errs := []error{shell.WriteFile(stateDir+"/nodes/nvidiactl", "", 0o444), shell.WriteFile(stateDir+"/nodes/nvidia-cap", "", 0o444)}
	for _, gpu := range gpus {
		fmt.Fprintln(&table, gpu.UUID, gpu.Minor, gpu.address, gpu.MemoryMiB, gpu.Arch, gpu.Model)
		errs = append(errs, shell.WriteFile(stateDir+"/nodes/"+filepath.Base(gpu.Node()), "", 0o444))
	}
	return errors.Join(append(errs, replaceState("gpus", table.String()))...)
}

// Plug gives the host this many GPUs, and reloads the module.
func Plug(count int) error {
	return Replace(usualGPUs(count))
}

// Replace gives the host these GPUs in place of its own, and reloads the module.
func Replace(gpus []GPU) error {
	return errors.Join(writeGPUs(gpus), os.RemoveAll(procDir), LoadModule(cmp.Or(ModuleVersion(), Version)))
}
