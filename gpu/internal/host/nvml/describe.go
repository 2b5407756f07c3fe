package nvml

import (
	"fmt"
	"strings"

	nvlib "github.com/NVIDIA/go-nvlib/pkg/nvlib/device"
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/inventory"
)

// describe reports a GPU that does not answer as faulty, with a nil handle, so
// that the others stay usable and keep their indices.
func (l library) describe(index int) (inventory.GPU, gonvml.Device) {
	gpu := inventory.GPU{Index: index}
	device, ret := l.DeviceGetHandleByIndex(index)
	if ret == gonvml.SUCCESS {
		gpu.UUID, ret = device.GetUUID()
	}
	if ret == gonvml.SUCCESS {
		gpu.Minor, ret = device.GetMinorNumber()
	}
	if ret == gonvml.SUCCESS {
		ret = l.addMIG(&gpu, device)
	}
	if ret != gonvml.SUCCESS {
		return inventory.GPU{Index: index, Fault: ret.Error()}, nil
	}

	l.addCondition(&gpu, device)
	gpu.Fabric = l.fabric(device)
	gpu.Model, _ = optional(l, "nvmlDeviceGetName", device.GetName)
	memory, _ := optional(l, "nvmlDeviceGetMemoryInfo", device.GetMemoryInfo)
	gpu.MemoryBytes = memory.Total
	if pci, known := optional(l, "nvmlDeviceGetPciInfo_v3", device.GetPciInfo); known {
		gpu.BusID = busID(pci)
	}
	if brand, known := optional(l, "nvmlDeviceGetBrand", device.GetBrand); known {
		gpu.Brand = brandName(brand)
	}
	if mode, known := optional(l, "nvmlDeviceGetPersistenceMode", device.GetPersistenceMode); known {
		gpu.Persistent = new(mode == gonvml.FEATURE_ENABLED)
	}
	gpu.Arch, _ = optional(l, "nvmlDeviceGetCudaComputeCapability", func() (string, gonvml.Return) {
		major, minor, ret := device.GetCudaComputeCapability()
		return fmt.Sprintf("%d.%d", major, minor), ret
	})
	return gpu, device
}

// brandName spells a brand as CUDA's images do in their requirements.
func brandName(brand gonvml.BrandType) string {
	names := []string{
		"", "quadro", "tesla", "nvs", "grid", "geforce", "titan", "vapps", "vpc", "vcs", "vws",
		"cloudgaming", "quadrortx", "nvidiartx", "nvidia", "geforcertx", "titanrtx",
	}
	if brand < 0 || int(brand) >= len(names) {
		return ""
	}
	return names[brand]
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

// addMIG fails if MIG is on and its devices cannot be listed: taking the GPU for
// a whole one would hand out all of its instances.
func (l library) addMIG(gpu *inventory.GPU, device gonvml.Device) gonvml.Return {
	if !l.has("nvmlDeviceGetMigMode") {
		return gonvml.SUCCESS
	}
	mode, _, ret := device.GetMigMode()
	if ret == gonvml.ERROR_NOT_SUPPORTED {
		return gonvml.SUCCESS
	}
	gpu.MIGCapable, gpu.MIGEnabled = true, mode == gonvml.DEVICE_MIG_ENABLE
	if ret != gonvml.SUCCESS || !gpu.MIGEnabled {
		return ret
	}
	if !l.has("nvmlDeviceGetMaxMigDeviceCount", "nvmlDeviceGetMigDeviceHandleByIndex", "nvmlDeviceGetGpuInstanceId", "nvmlDeviceGetComputeInstanceId") {
		return gonvml.ERROR_FUNCTION_NOT_FOUND
	}
	slots, ret := device.GetMaxMigDeviceCount()
	for index := 0; index < slots && ret == gonvml.SUCCESS; index++ {
		var mig inventory.MIGDevice
		switch mig, ret = l.describeMIG(device, index); ret {
		case gonvml.SUCCESS:
			gpu.MIG = append(gpu.MIG, mig)
		case gonvml.ERROR_NOT_FOUND, gonvml.ERROR_INVALID_ARGUMENT: // an empty slot
			ret = gonvml.SUCCESS
		}
	}
	return ret
}

func (l library) describeMIG(parent gonvml.Device, index int) (inventory.MIGDevice, gonvml.Return) {
	mig := inventory.MIGDevice{Index: index}
	device, ret := parent.GetMigDeviceHandleByIndex(index)
	if ret == gonvml.SUCCESS {
		mig.UUID, ret = device.GetUUID()
	}
	if ret == gonvml.SUCCESS {
		mig.GPUInstance, ret = device.GetGpuInstanceId()
	}
	if ret == gonvml.SUCCESS {
		mig.ComputeInstance, ret = device.GetComputeInstanceId()
	}
	if ret != gonvml.SUCCESS {
		return mig, ret
	}
	mig.Profile = l.migProfile(device)
	if a, known := optional(l, "nvmlDeviceGetAttributes_v2", device.GetAttributes); known {
		mig.MemoryBytes, mig.Multiprocessors = a.MemorySizeMB<<20, int(a.MultiprocessorCount)
		mig.GPUSlices, mig.ComputeSlices = int(a.GpuInstanceSliceCount), int(a.ComputeInstanceSliceCount)
		mig.Engines = map[string]int{
			"copy": int(a.SharedCopyEngineCount), "decoder": int(a.SharedDecoderCount), "encoder": int(a.SharedEncoderCount),
			"jpeg": int(a.SharedJpegCount), "ofa": int(a.SharedOfaCount),
		}
	}
	return mig, gonvml.SUCCESS
}

// migProfile names a MIG device's profile by its ids, as NVIDIA's own tools do. The device's
// name is the last resort, for a caller that may not look at instances: it lacks suffixes
// such as "+gfx", and on driver 470 the whole profile.
func (l library) migProfile(device gonvml.Device) string {
	if l.has("nvmlDeviceIsMigDeviceHandle", "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", "nvmlDeviceGetMemoryInfo", "nvmlDeviceGetAttributes_v2",
		"nvmlDeviceGetGpuInstanceById", "nvmlGpuInstanceGetComputeInstanceById", "nvmlGpuInstanceGetInfo", "nvmlComputeInstanceGetInfo_v2",
		"nvmlDeviceGetGpuInstanceProfileInfo", "nvmlGpuInstanceGetComputeInstanceProfileInfo") {
		if mig, err := nvlib.New(l.Interface).NewMigDevice(device); err == nil {
			if profile, err := mig.GetProfile(); err == nil {
				return profile.String()
			}
		}
	}
	name, _ := optional(l, "nvmlDeviceGetName", device.GetName)
	_, profile, _ := strings.Cut(name, " MIG ")
	return profile
}
