package nvml

import (
	"encoding/binary"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/inventory"
)

const sampleInterval = 2 * time.Second

// Watch reports the given GPUs' Xids as they come, and their load every few
// seconds. It runs until report fails.
func Watch(libraryPath string, uuids []string, report func(inventory.Observation) error) error {
	lib, err := start(libraryPath)
	if err != nil {
		return err
	}
	defer lib.Shutdown()
	var events gonvml.EventSet
	if lib.has("nvmlEventSetCreate", "nvmlDeviceRegisterEvents", "nvmlEventSetWait_v2") {
		if set, ret := lib.EventSetCreate(); ret == gonvml.SUCCESS {
			events = set
		}
	}

	devices := map[string]gonvml.Device{}
	for _, uuid := range uuids {
		device, ret := lib.DeviceGetHandleByUUID(uuid)
		observation := inventory.Observation{UUID: uuid}
		if ret == gonvml.SUCCESS {
			devices[uuid] = device
			observation.Deaf = events == nil || device.RegisterEvents(gonvml.EventTypeXidCriticalError, events) != gonvml.SUCCESS
		} else {
			observation.Trouble = ret.Error()
		}
		if err := report(observation); err != nil {
			return err
		}
	}
	for {
		for uuid, device := range devices {
			if err := report(lib.sample(uuid, device)); err != nil {
				return err
			}
		}
		if err := awaitXids(events, devices, report); err != nil {
			return err
		}
	}
}

func awaitXids(events gonvml.EventSet, devices map[string]gonvml.Device, report func(inventory.Observation) error) error {
	deadline := time.Now().Add(sampleInterval)
	for events != nil && time.Until(deadline) > time.Millisecond {
		event, ret := events.Wait(uint32(time.Until(deadline).Milliseconds()))
		if ret != gonvml.SUCCESS {
			// The next samples tell which GPU an error is about.
			events = nil
			continue
		}
		// A GPU that has fallen off the bus no longer tells its UUID.
		for uuid, device := range devices {
			if device == event.Device {
				if err := report(inventory.Observation{UUID: uuid, Xid: event.EventData}); err != nil {
					return err
				}
			}
		}
	}
	time.Sleep(time.Until(deadline))
	return nil
}

func (l library) sample(uuid string, device gonvml.Device) inventory.Observation {
	observation := inventory.Observation{UUID: uuid, Trouble: l.trouble(device), Load: &inventory.Load{}}
	if memory, known := optional(l, "nvmlDeviceGetMemoryInfo", device.GetMemoryInfo); known {
		observation.Load.UsedBytes = &memory.Used
	}
	if rates, known := optional(l, "nvmlDeviceGetUtilizationRates", device.GetUtilizationRates); known {
		observation.Load.BusyPercent = &rates.Gpu
	}
	return observation
}

// trouble returns why a GPU should take no new work, or "".
func (l library) trouble(device gonvml.Device) string {
	if l.has("nvmlDeviceGetMemoryInfo") {
		if _, ret := device.GetMemoryInfo(); ret == gonvml.ERROR_GPU_IS_LOST || ret == gonvml.ERROR_RESET_REQUIRED || ret == gonvml.ERROR_UNKNOWN {
			return ret.Error()
		}
	}
	if l.has("nvmlDeviceGetFieldValues") {
		fields := []gonvml.FieldValue{{FieldId: gonvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
		if device.GetFieldValues(fields) == gonvml.SUCCESS && gonvml.Return(fields[0].NvmlReturn) == gonvml.SUCCESS &&
			binary.LittleEndian.Uint32(fields[0].Value[:]) != uint32(gonvml.GPU_RECOVERY_ACTION_NONE) {
			return "the driver asks for a reset or another recovery action"
		}
	}
	if l.has("nvmlDeviceGetRemappedRows") {
		if _, _, _, failed, ret := device.GetRemappedRows(); ret == gonvml.SUCCESS && failed {
			return "the driver failed to remap a damaged memory row"
		}
	}
	return ""
}
