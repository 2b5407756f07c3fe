// Package nvml asks NVIDIA's management library about the GPUs. It is the only
// package that needs cgo, and runs only in the probe's child process.
package nvml

import (
	"fmt"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/driver"
	"nvshim/gpu/internal/inventory"
)

// Report is what NVML knows.
type Report struct {
	CUDAVersion string
	GPUs        []inventory.GPU
}

// Query loads the given driver's NVML and lists the GPUs.
func Query(d driver.Driver) (Report, error) {
	// NVML loads libcuda.so.1 by name to learn the CUDA version. After a package
	// upgrade that would be the new one, unless the right one is loaded already.
	if path := d.Library(driver.CUDA); path != "" {
		_ = dl.New(path, dl.RTLD_LAZY).Open()
	}
	// go-nvml drops the loader's reason for a failure, so ask the loader first.
	path := d.Library(driver.NVML)
	if err := dl.New(path, dl.RTLD_LAZY).Open(); err != nil {
		return Report{}, fmt.Errorf("cannot load NVML (%w): reinstall the libraries of NVIDIA driver %s", err, d.Version)
	}

	lib := library{gonvml.New(gonvml.WithLibraryPath(path))}
	if ret := lib.Init(); ret != gonvml.SUCCESS {
		return Report{}, failure("start", ret)
	}
	defer func() { _ = lib.Shutdown() }()

	count, ret := lib.DeviceGetCount()
	if ret != gonvml.SUCCESS {
		return Report{}, failure("count the GPUs", ret)
	}
	report := Report{CUDAVersion: lib.cudaVersion()}
	for index := range count {
		report.GPUs = append(report.GPUs, lib.describe(index))
	}
	return report, nil
}

func failure(action string, ret gonvml.Return) error {
	return fmt.Errorf("NVML failed to %s (%w): check that nvidia-smi works, and look for NVRM messages in the kernel log", action, ret)
}

type library struct {
	gonvml.Interface
}

// has guards optional calls: calling a function that the driver lacks kills
// the process.
func (l library) has(symbol string) bool {
	return l.Extensions().LookupSymbol(symbol) == nil
}

func (l library) cudaVersion() string {
	if !l.has("nvmlSystemGetCudaDriverVersion_v2") {
		return ""
	}
	version, ret := l.SystemGetCudaDriverVersion_v2()
	if ret != gonvml.SUCCESS {
		return ""
	}
	return fmt.Sprintf("%d.%d", version/1000, version%1000/10)
}

// describe reports a GPU that does not answer as faulty, so that the others
// stay usable and keep their indices.
func (l library) describe(index int) inventory.GPU {
	gpu := inventory.GPU{Index: index}
	device, ret := l.DeviceGetHandleByIndex(index)
	if ret == gonvml.SUCCESS {
		gpu.UUID, ret = device.GetUUID()
	}
	if ret == gonvml.SUCCESS {
		gpu.Minor, ret = device.GetMinorNumber()
	}
	if ret != gonvml.SUCCESS {
		return inventory.GPU{Index: index, Fault: ret.Error()}
	}

	if l.has("nvmlDeviceGetName") {
		if model, ret := device.GetName(); ret == gonvml.SUCCESS {
			gpu.Model = model
		}
	}
	if l.has("nvmlDeviceGetMemoryInfo") {
		if memory, ret := device.GetMemoryInfo(); ret == gonvml.SUCCESS {
			gpu.MemoryBytes = memory.Total
		}
	}
	if l.has("nvmlDeviceGetPciInfo_v3") {
		if pci, ret := device.GetPciInfo(); ret == gonvml.SUCCESS {
			gpu.BusID = busID(pci)
		}
	}
	return gpu
}

// busID spells the address as the kernel does. NVML pads the domain to eight
// digits and writes capitals.
func busID(pci gonvml.PciInfo) string {
	var text []byte
	for _, c := range pci.BusId {
		if c == 0 {
			break
		}
		text = append(text, byte(c))
	}
	_, address, _ := strings.Cut(strings.ToLower(string(text)), ":")
	return fmt.Sprintf("%04x:%s", pci.Domain, address)
}
