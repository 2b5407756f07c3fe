package nvml

import (
	"encoding/binary"
	"fmt"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/device"
)

// addCondition fills in the GPU's health: Trouble, AsksForReset, NeedsNoRecovery and Advice.
func (l library) addCondition(gpu *device.GPU, handle gonvml.Device) {
	_, ret := l.memoryInfo(handle)
	action, known := l.recoveryAction(handle)
	gpu.NeedsNoRecovery = known && action == gonvml.GPU_RECOVERY_ACTION_NONE
	switch {
	case ret == gonvml.ERROR_GPU_IS_LOST || ret == gonvml.ERROR_UNKNOWN:
		gpu.Trouble = ret.Error()
	case ret == gonvml.ERROR_RESET_REQUIRED:
		gpu.Trouble, gpu.AsksForReset = ret.Error(), true
	case action == gonvml.GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN:
		// Every GPU of the domain reports this at the same time, and they all still compute. So
		// it does not make a GPU unhealthy.
		gpu.Advice = "the driver asks for its IMEX domain to be recovered"
	case action != gonvml.GPU_RECOVERY_ACTION_NONE:
		gpu.Trouble = "the driver asks for a reset or another recovery action"
		gpu.AsksForReset = action != gonvml.GPU_RECOVERY_ACTION_DRAIN_P2P
	}
	if gpu.Trouble == "" {
		if remapping := l.remapping(handle); remapping != nil && remapping.Failed {
			gpu.Trouble = "the driver failed to remap a damaged memory row"
		}
	}
}

func (l library) memoryInfo(handle gonvml.Device) (gonvml.Memory, gonvml.Return) {
	if !l.has("nvmlDeviceGetMemoryInfo") {
		return gonvml.Memory{}, gonvml.ERROR_FUNCTION_NOT_FOUND
	}
	return handle.GetMemoryInfo()
}

// recoveryAction returns what the driver wants done to recover the GPU. If the query fails, as it
// does on drivers before 565, the action is none and known is false.
func (l library) recoveryAction(handle gonvml.Device) (action gonvml.DeviceGpuRecoveryAction, known bool) {
	fields := []gonvml.FieldValue{{FieldId: gonvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
	answered := l.has("nvmlDeviceGetFieldValues") && handle.GetFieldValues(fields) == gonvml.SUCCESS
	if !answered || gonvml.Return(fields[0].NvmlReturn) != gonvml.SUCCESS {
		return gonvml.GPU_RECOVERY_ACTION_NONE, false
	}
	return gonvml.DeviceGpuRecoveryAction(binary.LittleEndian.Uint32(fields[0].Value[:])), true
}

// fabric returns the value for GPU.Fabric.
func (l library) fabric(handle gonvml.Device) string {
	info, known := optional(l, "nvmlDeviceGetGpuFabricInfo", handle.GetGpuFabricInfo)
	status := gonvml.Return(info.Status)
	switch {
	case !known || info.State == gonvml.GPU_FABRIC_STATE_NOT_SUPPORTED:
		return ""
	case info.State != gonvml.GPU_FABRIC_STATE_COMPLETED:
		return "waiting for the fabric manager"
	case status != gonvml.SUCCESS:
		return fmt.Sprintf("refused by the fabric manager (%v)", status)
	}
	return device.FabricReady
}
