package nvml

import (
	"math"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/inventory"
)

const (
	sampleInterval = 2 * time.Second
	// samplesPerDetails says how seldom a sample includes the details.
	samplesPerDetails = 5
)

// Watch reports the given GPUs' Xids as they come, and their load and details every few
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
		handle, ret := lib.DeviceGetHandleByUUID(uuid)
		observation := inventory.Observation{UUID: uuid}
		switch ret {
		case gonvml.SUCCESS:
			devices[uuid] = handle
			observation.NoXids = events == nil || handle.RegisterEvents(gonvml.EventTypeXidCriticalError, events) != gonvml.SUCCESS
		case gonvml.ERROR_NOT_FOUND:
			observation.Trouble = "NVML does not list it any more"
		default:
			observation.Trouble = ret.Error()
		}
		if err := report(observation); err != nil {
			return err
		}
	}
	// An Xid may come with new memory errors, and may get the GPU closed before its next details
	// are due. So the sample after an Xid includes them.
	hadXid := map[string]bool{}
	reportXid := func(observation inventory.Observation) error {
		hadXid[observation.UUID] = true
		return report(observation)
	}
	for round := 0; ; round++ {
		for uuid, handle := range devices {
			if err := report(lib.sample(uuid, handle, round%samplesPerDetails == 0 || hadXid[uuid])); err != nil {
				return err
			}
		}
		clear(hadXid)
		if err := awaitXids(events, devices, reportXid); err != nil {
			return err
		}
	}
}

// awaitXids reports each Xid that arrives, and returns when the next samples are due.
func awaitXids(events gonvml.EventSet, devices map[string]gonvml.Device, report func(inventory.Observation) error) error {
	deadline := time.Now().Add(sampleInterval)
	for events != nil && time.Until(deadline) > time.Millisecond {
		event, ret := events.Wait(uint32(time.Until(deadline).Milliseconds()))
		if ret != gonvml.SUCCESS {
			// The wait has timed out or failed. If a GPU has made it fail, the next samples show which.
			events = nil
			continue
		}
		var instance *int
		if event.GpuInstanceId != math.MaxUint32 {
			instance = new(int(event.GpuInstanceId))
		}
		// Compare handles, because a GPU that has fallen off the bus no longer reports its UUID.
		for uuid, handle := range devices {
			if handle == event.Device {
				if err := report(inventory.Observation{UUID: uuid, Xid: event.EventData, GPUInstance: instance}); err != nil {
					return err
				}
			}
		}
	}
	time.Sleep(time.Until(deadline))
	return nil
}
