package grant

import (
	"errors"
	"fmt"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
)

// shiftWarning returns "" unless id is an index that leads to another GPU than usual,
// because NVML has dropped one before it.
func shiftWarning(id string, found *device.GPU, gpus []device.GPU) string {
	dropped := slices.IndexFunc(gpus, func(gpu device.GPU) bool { return gpu.Unlisted && gpu.BusID < found.BusID })
	if _, byIndex := device.GPUIndexIn(id); !byIndex || dropped < 0 {
		return ""
	}
	return fmt.Sprintf("the index %d leads to %s only while NVML does not list %s: name GPUs by UUID", found.Index, found.UUID, gpus[dropped].BusID)
}

func resolve(id, source string, gpus []device.GPU) (device.Device, error) {
	found, err := device.Find(id, source, gpus)
	switch {
	case !errors.Is(err, device.ErrUnknown):
	case source == request.AllocationSource:
		err = fmt.Errorf(`%.80q of %s is no longer a usable device: delete the pod, and check "nvshim list"`, id, source)
	case id == request.MountFolder:
		err = problem.Of(err).Remedyf("the device plugin lists devices as mounts, so turn the accept_volume_mounts setting on")
	}
	return found, err
}

// resolveNodes returns the devices whose nodes the container has already.
func resolveNodes(req request.Request, gpus []device.GPU) ([]device.Device, error) {
	var named []device.Device
	for _, minor := range req.Minors {
		i := slices.IndexFunc(gpus, func(gpu device.GPU) bool { return gpu.Fault == "" && gpu.Minor == int(minor) })
		if i < 0 {
			return nil, fmt.Errorf(`/dev/nvidia%d of %s is not a usable GPU: delete the pod, and check "nvshim list" and the kernel log`, minor, req.Source)
		}
		for _, d := range device.All(gpus[i : i+1]) {
			missing := func(minor uint32) bool { return !slices.Contains(req.CapabilityMinors, minor) }
			if d.MIG == nil || (len(d.MIG.CapabilityMinors) == 2 && !slices.ContainsFunc(d.MIG.CapabilityMinors, missing)) {
				named = append(named, d)
			}
		}
	}
	return named, nil
}
