package grant

import (
	"errors"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
)

// choose fills in g.GPUs. withheld are the nodes of the devices that the operator has taken away.
func (g *Grant) choose(req request.Request, gpus []device.GPU, withheld []string) error {
	named, err := g.resolve(req, gpus, withheld)
	if err != nil {
		return err
	}
	managesMIG := req.MIGConfig || req.MIGMonitor
	for i, gpu := range gpus {
		switch {
		case req.Management && gpu.Fault != "":
		case req.All && gpu.Fault != "":
			g.warn(`leaving GPU %d out of "all": %s`, gpu.Index, gpu.Fault)
		case req.All:
			g.GPUs = append(g.GPUs, gpu)
		case slices.ContainsFunc(named, func(d device.Device) bool { return d.GPU == &gpus[i] }):
			gpu.MIG = slices.DeleteFunc(slices.Clone(gpu.MIG), func(mig device.MIGDevice) bool {
				return !managesMIG && !slices.ContainsFunc(named, func(d device.Device) bool { return d.UUID() == mig.UUID })
			})
			if gpu.MIGEnabled && len(gpu.MIG) == 0 && !managesMIG {
				g.warn("GPU %d is in MIG mode, so CUDA needs one of its MIG devices, such as %[1]d:0", gpu.Index)
			}
			g.GPUs = append(g.GPUs, gpu)
		}
	}
	if req.All && !req.Management && len(g.GPUs) == 0 {
		return mentionWithheld(problem.Causef("%s asks for all GPUs, but this host has no usable one", req.Source).Remedyf(device.NoGPURemedy), withheld)
	}
	return nil
}

// mentionWithheld adds the likely reason why a device was not found. NVML cannot identify a
// device without its node, so it is not known which of the withheld ones was meant.
func mentionWithheld(notFound problem.Problem, withheld []string) error {
	if len(withheld) > 0 {
		notFound.Cause += " (" + device.Withheld(withheld...).Cause + ")"
	}
	return notFound
}

// resolve returns the devices that the request names one by one.
func (g *Grant) resolve(req request.Request, gpus []device.GPU, withheld []string) ([]device.Device, error) {
	const gone = `delete the pod, and check "nvshim list" and the kernel log`
	var named []device.Device
	for i, id := range slices.Concat(req.Allocated, req.IDs) {
		found, err := device.Find(id, req.Source, gpus)
		switch {
		case err == nil:
		case !errors.Is(err, device.ErrUnknown):
			return nil, err
		case i < len(req.Allocated) || req.Source == request.AllocationSource:
			return nil, mentionWithheld(problem.Causef("%.80q of %s is no longer a usable device", id, request.AllocationSource).Remedyf(gone), withheld)
		case id == request.MountFolder:
			return nil, problem.Of(err).Remedyf("the device plugin lists devices as mounts, so turn the accept_volume_mounts setting on")
		default:
			return nil, mentionWithheld(problem.Of(err), withheld)
		}
		named = append(named, found)
		g.warnIfIndexMoved(id, found.GPU, gpus)
	}
	if len(req.Allocated) > 0 {
		return named, nil
	}
	for _, minor := range req.Minors {
		found := device.BehindNodes(minor, req.CapabilityMinors, gpus)
		if found == nil {
			return nil, mentionWithheld(problem.Causef("%s of %s is not a usable GPU", device.NodePath(int(minor)), req.Source).Remedyf(gone), withheld)
		}
		named = append(named, found...)
	}
	return named, nil
}

// warnIfIndexMoved warns if id is an index that leads to another GPU than usual, because NVML
// has dropped a GPU that comes before it.
func (g *Grant) warnIfIndexMoved(id string, found *device.GPU, gpus []device.GPU) {
	dropped := slices.IndexFunc(gpus, func(gpu device.GPU) bool { return gpu.Unlisted && gpu.BusID < found.BusID })
	if _, byIndex := device.GPUIndexIn(id); byIndex && dropped >= 0 {
		g.warn("the index %d leads to %s only while NVML does not list %s: name GPUs by UUID", found.Index, found.UUID, gpus[dropped].BusID)
	}
}
