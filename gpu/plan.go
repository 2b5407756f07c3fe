package gpu

import (
	"context"
	"os"
	"slices"

	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/request"
	"nvshim/internal/rootless"
)

func (s Settings) pipeline() pipeline.Pipeline {
	return pipeline.Pipeline{
		Root: kernel.Host, Kubelet: kubelet.At(s.KubeletDir), Rootless: rootless.Active(),
		Request: s.Request, Grant: s.Grant, Edits: s.Edits,
	}
}

// plan runs the pipeline for one container on this host. It may probe, and changes nothing else.
func (s Settings) plan(ctx context.Context, spec *ocispec.Spec) (pipeline.Result, error) {
	result, err := s.pipeline().ForSpec(spec, func(req request.Request) (*Inventory, error) { return inventoryFor(ctx, req, s) })
	if err != nil || !rootless.Active() {
		return result, err
	}
	// In the engine's user namespace, all groups of the host appear as this one. Joining it gives
	// no access, and fails if the user has few subordinate ids.
	const unmappedGroup = 65534
	result.Edits.Groups = slices.DeleteFunc(result.Edits.Groups, func(group uint32) bool { return spec.OuterGID(group) == unmappedGroup })
	return result, nil
}

// inventoryFor probes if the request depends on a part of MIG's state that only NVML shows.
func inventoryFor(ctx context.Context, req request.Request, settings Settings) (*Inventory, error) {
	// A MIG device can be replaced by another that has the same numbers.
	if req.NamesMIG() {
		return Probe(ctx, settings)
	}
	inv, err := CurrentInventory(ctx, settings)
	if err != nil {
		return nil, err
	}
	// From Hopper on, MIG mode can be turned off without a reset once the GPU has no instances.
	// A GPU in that state computes nothing, so few starts ask for one and pay for this probe.
	asked, _ := grant.Decide(request.Request{All: req.All && !req.Management, IDs: req.IDs, Allocated: req.Allocated, Minors: req.Minors}, inv, grant.Policy{})
	for _, gpu := range asked.GPUs {
		if gpu.MIGEnabled && len(inv.GPUs[gpu.Index].MIG) == 0 {
			return settings.store().Recent(ctx)
		}
	}
	return inv, nil
}

// warnings returns those of the settings, the probe and each step, for a container that gets something.
func (s Settings) warnings(result pipeline.Result) []string {
	if result.Inventory == nil {
		return result.Warnings
	}
	return slices.Concat(s.Warnings, result.Inventory.Warnings, result.Grant.Warnings, result.Edits.Warnings)
}

// addHooks completes the edits for the container with the given root and log.
func addHooks(result *pipeline.Result, rootfs, log string) error {
	edits := &result.Edits
	if !result.Request.NodesOnly {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		edits.Image.Rootfs, edits.Image.Log = rootfs, log
		edits.Prestart = append(edits.Prestart, edits.Image.Hook(self))
	}
	// A container that declines the driver can bring its own, so its limits apply all the same.
	if len(result.Grant.Limits) == 0 {
		return nil
	}
	nvshim, err := findProbe()
	if err != nil {
		return err
	}
	nvml := result.Inventory.Driver.Library(driver.NVML)
	for limits, uuids := range result.Grant.GPUsByLimits() {
		edits.Prestart = append(edits.Prestart, hookargs.LimitHook(nvshim, nvml, limits.Soft, limits.Hard, uuids))
	}
	return nil
}
