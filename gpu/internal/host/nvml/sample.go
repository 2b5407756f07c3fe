package nvml

import (
	"math"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/inventory"
)

// sample reads a GPU's condition and load. It adds the details if they are wanted, and always for
// a GPU in trouble, which is about to be closed.
func (l library) sample(uuid string, handle gonvml.Device, wantDetails bool) inventory.Observation {
	var condition device.GPU
	l.addCondition(&condition, handle)
	load := &inventory.Load{WorkloadBytes: l.workloadBytes(handle)}
	if memory, known := optional(l, "nvmlDeviceGetMemoryInfo", handle.GetMemoryInfo); known {
		load.UsedBytes = &memory.Used
	}
	if rates, known := optional(l, "nvmlDeviceGetUtilizationRates", handle.GetUtilizationRates); known {
		load.BusyPercent = &rates.Gpu
	}
	observation := inventory.Observation{UUID: uuid, Trouble: condition.Trouble, Load: load}
	if wantDetails || condition.Trouble != "" {
		observation.Details = l.details(uuid, handle)
	}
	return observation
}

// workloadBytes uses the second version of the call, because the first counts the driver's reserve
// as used.
func (l library) workloadBytes(handle gonvml.Device) *uint64 {
	memory, known := optional(l, "nvmlDeviceGetMemoryInfo_v2", handle.GetMemoryInfo_v2)
	if !known {
		return nil
	}
	return &memory.Used
}

// migHandles returns a GPU's MIG devices by UUID. They come and go, so the result cannot be kept.
// Listing them takes dozens of requests to the driver for each device, which is too many for a Load.
func (l library) migHandles(handle gonvml.Device) map[string]gonvml.Device {
	mode, _ := optional(l, "nvmlDeviceGetMigMode", func() (int, gonvml.Return) {
		current, _, ret := handle.GetMigMode()
		return current, ret
	})
	if mode != gonvml.DEVICE_MIG_ENABLE || !l.has("nvmlDeviceGetMigDeviceHandleByIndex") {
		return nil
	}
	handles := map[string]gonvml.Device{}
	slots, _ := optional(l, "nvmlDeviceGetMaxMigDeviceCount", handle.GetMaxMigDeviceCount)
	for index := range slots {
		mig, ret := handle.GetMigDeviceHandleByIndex(index)
		if ret != gonvml.SUCCESS {
			continue
		}
		if uuid, ret := mig.GetUUID(); ret == gonvml.SUCCESS {
			handles[uuid] = mig
		}
	}
	return handles
}

func (l library) details(uuid string, handle gonvml.Device) *inventory.Details {
	details := &inventory.Details{
		Celsius: l.figure("nvmlDeviceGetTemperature", func() (uint32, gonvml.Return) {
			return handle.GetTemperature(gonvml.TEMPERATURE_GPU)
		}),
		SlowdownCelsius: l.figure("nvmlDeviceGetTemperatureThreshold", func() (uint32, gonvml.Return) {
			return handle.GetTemperatureThreshold(gonvml.TEMPERATURE_THRESHOLD_SLOWDOWN)
		}),
		Milliwatts:      l.figure("nvmlDeviceGetPowerUsage", handle.GetPowerUsage),
		LimitMilliwatts: l.figure("nvmlDeviceGetEnforcedPowerLimit", handle.GetEnforcedPowerLimit),
		Throttled:       l.throttled(handle),
		MIGBytes:        map[string]uint64{},
		PodBytes:        map[string]map[string]uint64{},
		Errors: inventory.MemoryErrors{
			ECC:         l.eccErrors(handle, gonvml.VOLATILE_ECC),
			LifetimeECC: l.eccErrors(handle, gonvml.AGGREGATE_ECC),
			Remapping:   l.remapping(handle),
		},
	}
	migs := l.migHandles(handle)
	if len(migs) == 0 {
		details.PodBytes[uuid] = bytesByPod(l.processes(handle), kubelet.PodOfProcess)
	}
	for migUUID, mig := range migs {
		if bytes := l.workloadBytes(mig); bytes != nil {
			details.MIGBytes[migUUID] = *bytes
		}
		details.PodBytes[migUUID] = bytesByPod(l.processes(mig), kubelet.PodOfProcess)
	}
	return details
}

// figure returns nil if the driver lacks the call or the GPU does not support it.
func (l library) figure(symbol string, call func() (uint32, gonvml.Return)) *uint32 {
	value, known := optional(l, symbol, call)
	if !known {
		return nil
	}
	return &value
}

// throttled leaves out the reasons that cost a program nothing or that the operator has chosen,
// such as an idle GPU or locked clocks.
func (l library) throttled(handle gonvml.Device) map[string]bool {
	reasons, known := optional(l, "nvmlDeviceGetCurrentClocksEventReasons", handle.GetCurrentClocksEventReasons)
	if !known {
		// Older drivers have the call only under this name.
		reasons, known = optional(l, "nvmlDeviceGetCurrentClocksThrottleReasons", handle.GetCurrentClocksThrottleReasons)
	}
	if !known {
		return nil
	}
	return map[string]bool{
		"power_cap":      reasons&gonvml.ClocksEventReasonSwPowerCap != 0,
		"sw_thermal":     reasons&gonvml.ClocksEventReasonSwThermalSlowdown != 0,
		"hw_slowdown":    reasons&gonvml.ClocksThrottleReasonHwSlowdown != 0,
		"hw_thermal":     reasons&gonvml.ClocksThrottleReasonHwThermalSlowdown != 0,
		"hw_power_brake": reasons&gonvml.ClocksThrottleReasonHwPowerBrakeSlowdown != 0,
	}
}

func (l library) eccErrors(handle gonvml.Device, counter gonvml.EccCounterType) *inventory.ErrorCounts {
	if !l.has("nvmlDeviceGetTotalEccErrors") {
		return nil
	}
	correctable, ret := handle.GetTotalEccErrors(gonvml.MEMORY_ERROR_TYPE_CORRECTED, counter)
	if ret != gonvml.SUCCESS {
		return nil
	}
	uncorrectable, ret := handle.GetTotalEccErrors(gonvml.MEMORY_ERROR_TYPE_UNCORRECTED, counter)
	if ret != gonvml.SUCCESS {
		return nil
	}
	return &inventory.ErrorCounts{Correctable: correctable, Uncorrectable: uncorrectable}
}

func (l library) remapping(handle gonvml.Device) *inventory.Remapping {
	if !l.has("nvmlDeviceGetRemappedRows") {
		return nil
	}
	correctable, uncorrectable, pending, failed, ret := handle.GetRemappedRows()
	if ret != gonvml.SUCCESS {
		return nil
	}
	rows := inventory.ErrorCounts{Correctable: uint64(correctable), Uncorrectable: uint64(uncorrectable)}
	return &inventory.Remapping{Rows: rows, Pending: pending, Failed: failed}
}

// processes lists the programs that use a device. The kernel module translates their ids into the
// caller's PID namespace, so a pod without the host's namespace can trace none of them.
func (l library) processes(handle gonvml.Device) []gonvml.ProcessInfo {
	compute, _ := optional(l, "nvmlDeviceGetComputeRunningProcesses_v3", handle.GetComputeRunningProcesses)
	graphics, _ := optional(l, "nvmlDeviceGetGraphicsRunningProcesses_v3", handle.GetGraphicsRunningProcesses)
	return slices.Concat(compute, graphics)
}

// bytesByPod sums the processes' memory by the UID of their pod. A process that both computes and
// draws is listed twice, each time with all of its memory. A pod is left out if the driver does not
// know the memory of one of its processes, because the sum would be too low.
func bytesByPod(processes []gonvml.ProcessInfo, podOf func(pid uint32) string) map[string]uint64 {
	const notAvailable = math.MaxUint64
	byProcess := map[uint32]uint64{}
	for _, process := range processes {
		byProcess[process.Pid] = process.UsedGpuMemory
	}
	byPod := map[string]uint64{}
	leftOut := []string{""}
	for pid, bytes := range byProcess {
		pod := podOf(pid)
		byPod[pod] += bytes
		if bytes == notAvailable {
			leftOut = append(leftOut, pod)
		}
	}
	for _, pod := range leftOut {
		delete(byPod, pod)
	}
	return byPod
}
