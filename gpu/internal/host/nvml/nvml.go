// Package nvml asks NVIDIA's management library about the GPUs. It is the only package that needs
// cgo. NVML can hang or crash, so it runs only in child processes, which the parent can kill or
// abandon.
package nvml

import (
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/internal/problem"
)

// Report is the result of Query.
type Report struct {
	CUDAVersion  string
	LimitsMemory bool
	GPUs         []device.GPU
	// Lost holds the bus ids of the GPUs that NVML lists but cannot identify. Their entries in
	// GPUs have a Fault and no bus id.
	Lost []string
}

// Query loads the given driver's NVML and lists the GPUs.
func Query(d driver.Driver, cards []kernel.Card) (Report, error) {
	// NVML loads libcuda.so.1 by name to learn the CUDA version. After a package upgrade, that
	// name leads to the new driver's library. So load the one that matches the module first.
	if path := d.Library(driver.CUDA); path != "" {
		_ = dl.New(path, dl.RTLD_LAZY).Open()
	}
	lib, err := start(d.Library(driver.NVML))
	if err != nil {
		return Report{}, err
	}
	defer lib.Shutdown()

	count, ret := lib.DeviceGetCount()
	if ret != gonvml.SUCCESS {
		return Report{}, failure("count the GPUs", ret)
	}
	report := Report{CUDAVersion: lib.cudaVersion(), LimitsMemory: lib.hasLimits()}
	devices := make([]gonvml.Device, count)
	for index := range count {
		var gpu device.GPU
		gpu, devices[index] = lib.describe(index)
		report.GPUs = append(report.GPUs, gpu)
	}
	lib.addLinks(report.GPUs, devices)
	if slices.Contains(devices, nil) {
		report.Lost = lib.lost(cards, devices)
	}
	return report, nil
}

// lost returns the bus ids of the cards that NVML knows by their address, but that are not among
// the identified GPUs.
func (l library) lost(cards []kernel.Card, identified []gonvml.Device) []string {
	var busIDs []string
	for _, card := range cards {
		handle, ret := l.DeviceGetHandleByPciBusId(card.BusID)
		if ret != gonvml.ERROR_NOT_FOUND && (ret != gonvml.SUCCESS || !slices.Contains(identified, handle)) {
			busIDs = append(busIDs, card.BusID)
		}
	}
	return busIDs
}

type library struct {
	gonvml.Interface
}

func start(path string) (library, error) {
	// go-nvml drops the loader's reason for a failure, so ask the loader first.
	if err := dl.New(path, dl.RTLD_LAZY).Open(); err != nil {
		return library{}, problem.Causef("cannot load NVML (%w)", err).Remedyf("reinstall the NVIDIA driver's libraries")
	}
	lib := library{gonvml.New(gonvml.WithLibraryPath(path))}
	if ret := lib.Init(); ret != gonvml.SUCCESS {
		return library{}, failure("start", ret)
	}
	return lib, nil
}

func failure(action string, ret gonvml.Return) error {
	return problem.Causef("NVML failed to %s (%w)", action, ret).
		Remedyf("check that nvidia-smi works, and look for NVRM messages in the kernel log")
}

// has reports whether the library has all these functions. Check before each optional call,
// because calling a function that the driver lacks kills the process.
func (l library) has(symbols ...string) bool {
	for _, symbol := range symbols {
		if l.Extensions().LookupSymbol(symbol) != nil {
			return false
		}
	}
	return true
}

// answer lists the types that the optional calls return.
type answer interface {
	string | int | uint32 | uint64 | gonvml.Memory | gonvml.Memory_v2 | gonvml.PciInfo | gonvml.BrandType |
		gonvml.EnableState | gonvml.DeviceAttributes | gonvml.Utilization | gonvml.GpuFabricInfo | []gonvml.ProcessInfo
}

// optional makes a call that the driver may lack or a GPU may not support.
func optional[T answer](l library, symbol string, call func() (T, gonvml.Return)) (value T, known bool) {
	if !l.has(symbol) {
		return value, false
	}
	if result, ret := call(); ret == gonvml.SUCCESS {
		return result, true
	}
	return value, false
}

func (l library) cudaVersion() string {
	version, known := optional(l, "nvmlSystemGetCudaDriverVersion_v2", l.SystemGetCudaDriverVersion_v2)
	if !known {
		return ""
	}
	return fmt.Sprintf("%d.%d", version/1000, version%1000/10)
}
