package nvml

import (
	"fmt"
	"strings"

	nvlib "github.com/NVIDIA/go-nvlib/pkg/nvlib/device"
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/device"
)

// describe returns the GPU at an index, and its handle. If NVML cannot identify the GPU, the
// result has a Fault and a nil handle. That is not an error, so the other GPUs stay usable and
// keep their indices.
func (l library) describe(index int) (device.GPU, gonvml.Device) {
	gpu := device.GPU{Index: index}
	handle, ret := l.DeviceGetHandleByIndex(index)
	if ret == gonvml.SUCCESS {
		gpu.UUID, ret = handle.GetUUID()
	}
	if ret == gonvml.SUCCESS {
		gpu.Minor, ret = handle.GetMinorNumber()
	}
	if ret == gonvml.SUCCESS {
		ret = l.addMIG(&gpu, handle)
	}
	if ret != gonvml.SUCCESS {
		return device.GPU{Index: index, Fault: ret.Error()}, nil
	}

	l.addCondition(&gpu, handle)
	gpu.Fabric = l.fabric(handle)
	gpu.Model, _ = optional(l, "nvmlDeviceGetName", handle.GetName)
	memory, _ := optional(l, "nvmlDeviceGetMemoryInfo", handle.GetMemoryInfo)
	gpu.MemoryBytes = memory.Total
	if pci, known := optional(l, "nvmlDeviceGetPciInfo_v3", handle.GetPciInfo); known {
		gpu.BusID = busID(pci)
	}
	if brand, known := optional(l, "nvmlDeviceGetBrand", handle.GetBrand); known {
		gpu.Brand = brandName(brand)
	}
	if mode, known := optional(l, "nvmlDeviceGetPersistenceMode", handle.GetPersistenceMode); known {
		gpu.Persistent = new(mode == gonvml.FEATURE_ENABLED)
	}
	gpu.AddressingMode, _ = optional(l, "nvmlDeviceGetAddressingMode", func() (string, gonvml.Return) {
		mode, ret := handle.GetAddressingMode()
		return addressingModeName(gonvml.DeviceAddressingModeType(mode.Value)), ret
	})
	gpu.Arch, _ = optional(l, "nvmlDeviceGetCudaComputeCapability", func() (string, gonvml.Return) {
		major, minor, ret := handle.GetCudaComputeCapability()
		return fmt.Sprintf("%d.%d", major, minor), ret
	})
	return gpu, handle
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

// addressingModeName spells a mode as nvidia-smi does. It returns "" for an unknown one.
func addressingModeName(mode gonvml.DeviceAddressingModeType) string {
	return map[gonvml.DeviceAddressingModeType]string{
		gonvml.DEVICE_ADDRESSING_MODE_NONE: "None", gonvml.DEVICE_ADDRESSING_MODE_HMM: "HMM", gonvml.DEVICE_ADDRESSING_MODE_ATS: "ATS",
	}[mode]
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

// addMIG fills in the GPU's MIG mode and devices. It fails if MIG mode is on and the devices
// cannot be listed, because treating that GPU as a whole one would hand out all of its instances.
func (l library) addMIG(gpu *device.GPU, handle gonvml.Device) gonvml.Return {
	if !l.has("nvmlDeviceGetMigMode") {
		return gonvml.SUCCESS
	}
	mode, _, ret := handle.GetMigMode()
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
	slots, ret := handle.GetMaxMigDeviceCount()
	for index := 0; index < slots && ret == gonvml.SUCCESS; index++ {
		var mig device.MIGDevice
		mig, ret = l.describeMIG(handle, index)
		switch ret {
		case gonvml.SUCCESS:
			gpu.MIG = append(gpu.MIG, mig)
		case gonvml.ERROR_NOT_FOUND, gonvml.ERROR_INVALID_ARGUMENT: // an empty slot
			ret = gonvml.SUCCESS
		}
	}
	return ret
}

func (l library) describeMIG(parent gonvml.Device, index int) (device.MIGDevice, gonvml.Return) {
	mig := device.MIGDevice{Index: index}
	handle, ret := parent.GetMigDeviceHandleByIndex(index)
	if ret == gonvml.SUCCESS {
		mig.UUID, ret = handle.GetUUID()
	}
	if ret == gonvml.SUCCESS {
		mig.GPUInstance, ret = handle.GetGpuInstanceId()
	}
	if ret == gonvml.SUCCESS {
		mig.ComputeInstance, ret = handle.GetComputeInstanceId()
	}
	if ret != gonvml.SUCCESS {
		return mig, ret
	}
	mig.Profile, mig.Placement = l.migProfile(handle), l.placement(parent, mig.GPUInstance)
	if a, known := optional(l, "nvmlDeviceGetAttributes_v2", handle.GetAttributes); known {
		mig.MemoryBytes, mig.Multiprocessors = a.MemorySizeMB<<20, int(a.MultiprocessorCount)
		mig.GPUSlices, mig.ComputeSlices = int(a.GpuInstanceSliceCount), int(a.ComputeInstanceSliceCount)
		mig.Engines = map[string]int{
			"copy": int(a.SharedCopyEngineCount), "decoder": int(a.SharedDecoderCount), "encoder": int(a.SharedEncoderCount),
			"jpeg": int(a.SharedJpegCount), "ofa": int(a.SharedOfaCount),
		}
	}
	return mig, gonvml.SUCCESS
}

// placement returns nil if this process may not query the GPU instance.
func (l library) placement(parent gonvml.Device, id int) *device.Placement {
	if !l.has("nvmlDeviceGetGpuInstanceById", "nvmlGpuInstanceGetInfo") {
		return nil
	}
	instance, ret := parent.GetGpuInstanceById(id)
	if ret != gonvml.SUCCESS {
		return nil
	}
	info, ret := instance.GetInfo()
	if ret != gonvml.SUCCESS {
		return nil
	}
	return &device.Placement{ProfileID: int(info.ProfileId), Start: int(info.Placement.Start), Size: int(info.Placement.Size)}
}

// migProfile derives the name of a MIG device's profile from its profile ids, as NVIDIA's own
// tools do. If this process may not query instances, it falls back to the device's name. That
// name lacks suffixes such as "+gfx", and on driver 470 it has no profile at all.
func (l library) migProfile(handle gonvml.Device) string {
	if l.has("nvmlDeviceIsMigDeviceHandle", "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", "nvmlDeviceGetMemoryInfo", "nvmlDeviceGetAttributes_v2",
		"nvmlDeviceGetGpuInstanceById", "nvmlGpuInstanceGetComputeInstanceById", "nvmlGpuInstanceGetInfo", "nvmlComputeInstanceGetInfo_v2",
		"nvmlDeviceGetGpuInstanceProfileInfo", "nvmlGpuInstanceGetComputeInstanceProfileInfo") {
		if mig, err := nvlib.New(l.Interface).NewMigDevice(handle); err == nil {
			if profile, err := mig.GetProfile(); err == nil {
				return profile.String()
			}
		}
	}
	name, _ := optional(l, "nvmlDeviceGetName", handle.GetName)
	_, profile, _ := strings.Cut(name, " MIG ")
	return profile
}
