package gpu

import (
	"context"
	"fmt"
	"os"
	"slices"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/request"
)

// plan holds the result of each step for one container. If reading has no
// request, the rest is empty.
type plan struct {
	reading request.Reading
	grant   grant.Grant
	edits   edits.Edits
	nvml    string
	// hostWarnings come from the settings and from the probe.
	hostWarnings []string
}

// makePlan goes from a spec to its edits. It may probe, and changes nothing else.
func makePlan(ctx context.Context, spec *request.Spec, settings Settings) (p plan, err error) {
	if p.reading, err = request.Read(spec, settings.Request, kubelet.At(settings.KubeletDir)); err != nil || p.reading.Request == nil {
		return p, err
	}
	req := *p.reading.Request
	inv, err := inventoryFor(ctx, req, settings)
	if err != nil {
		return p, err
	}
	p.hostWarnings = slices.Concat(settings.Warnings, inv.Warnings)
	if p.grant, err = grant.Decide(req, inv, settings.Grant); err != nil {
		return p, err
	}
	if p.grant.Memory != nil && !kernel.Host.HasCgroupV2() {
		return p, fmt.Errorf("cannot limit the GPU memory, because that needs cgroup v2: unset %s and %s", request.MemoryRequestVariable, request.MemoryLimitVariable)
	}
	p.nvml = inv.Driver.Library(driver.NVML)
	p.edits, err = edits.For(p.grant, edits.Target{Spec: spec, Kernel: kernel.Host, Inventory: inv, Policy: settings.Edits})
	if p.reading.FromHook {
		// With the hook gone, a second reading would find the image's "all".
		p.edits.Env = []string{request.DevicesVariable + "=" + req.List()}
	}
	return p, err
}

// inventoryFor probes where the request depends on a part of MIG that no cheap fact shows.
func inventoryFor(ctx context.Context, req request.Request, settings Settings) (*Inventory, error) {
	// A MIG device can be replaced by another under the same numbers.
	if req.NamesMIG() {
		return Probe(ctx, settings)
	}
	inv, err := CurrentInventory(ctx, settings)
	if err != nil {
		return nil, err
	}
	// From Hopper on, MIG mode is turned off without a reset, as soon as the GPU has no
	// instances. Until then such a GPU computes nothing, so few starts ask for one.
	asked, _ := grant.Decide(request.Request{All: req.All && !req.Management, IDs: req.IDs, Minors: req.Minors}, inv, grant.Policy{})
	for _, gpu := range asked.GPUs {
		if gpu.MIGEnabled && len(inv.GPUs[gpu.Index].MIG) == 0 {
			return settings.store().Recent(ctx)
		}
	}
	return inv, nil
}

func (p plan) warnings() []string {
	return slices.Concat(p.hostWarnings, p.grant.Warnings, p.edits.Warnings)
}

// addHooks completes the edits for the container with the given root and log.
func (p *plan) addHooks(rootfs, log string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	p.edits.Image.Rootfs, p.edits.Image.Log = rootfs, log
	p.edits.Prestart = append(p.edits.Prestart, p.edits.Image.Hook(self))
	if limits := p.grant.Memory; limits != nil {
		nvshim, err := findProbe()
		if err != nil {
			return err
		}
		var uuids []string
		for _, gpu := range p.grant.GPUs {
			uuids = append(uuids, gpu.UUID)
		}
		p.edits.Prestart = append(p.edits.Prestart, hookargs.LimitHook(nvshim, p.nvml, limits.Soft, limits.Hard, uuids))
	}
	return nil
}
