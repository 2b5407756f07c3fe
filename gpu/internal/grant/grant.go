// Package grant decides what a request gets.
package grant

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request"
	"nvshim/gpu/internal/request/capability"
	"nvshim/gpu/internal/request/requirement"
)

// Policy is the operator's say. The zero value is as lenient as NVIDIA's default.
type Policy struct {
	// StrictCapabilities gives a container only the capabilities that it names.
	StrictCapabilities bool
	// DeniedCapabilities are given to no container.
	DeniedCapabilities capability.Set
	Requirements       RequirementMode
}

// RequirementMode says what follows from an unmet NVIDIA_REQUIRE_* variable.
type RequirementMode int

// The modes.
const (
	WarnOfRequirements RequirementMode = iota
	EnforceRequirements
	IgnoreRequirements
)

// Grant is what a container gets.
type Grant struct {
	// GPUs are in index order, each once, and list only the MIG devices granted.
	GPUs         []device.GPU
	Capabilities capability.Set
	Memory       *request.MemoryLimits
	// Management is as in a request.
	Management bool
	request.Extras
	// Warnings tell of what the container may miss.
	Warnings []string
}

// Decide resolves a request against the host. One id that cannot be served
// fails the whole request.
func Decide(req request.Request, inv *inventory.Inventory, policy Policy) (Grant, error) {
	grant := Grant{Extras: req.Extras, Management: req.Management}
	if err := grant.choose(req, inv.GPUs); err != nil {
		return Grant{}, err
	}
	var err error
	if grant.Capabilities, err = policy.capabilities(req.Capabilities); err != nil {
		return Grant{}, err
	}
	if err := grant.checkRequirements(req.Requirements, inv, policy.Requirements); err != nil {
		return Grant{}, err
	}
	if req.Memory != nil && len(grant.GPUs) > 0 {
		if err := checkMemory(*req.Memory, grant.GPUs, inv); err != nil {
			return Grant{}, fmt.Errorf("cannot limit the GPU memory, because %w: unset %s and %s", err, request.MemoryRequestVariable, request.MemoryLimitVariable)
		}
		grant.Memory = req.Memory
	}
	return grant, nil
}

func (g *Grant) choose(req request.Request, gpus []device.GPU) error {
	var named []device.Device
	for _, id := range req.IDs {
		found, err := resolve(id, req.Source, gpus)
		if err != nil {
			return err
		}
		named = append(named, found)
		if warning := shiftWarning(id, found.GPU, gpus); warning != "" {
			g.Warnings = append(g.Warnings, warning)
		}
	}
	present, err := resolveNodes(req, gpus)
	if err != nil {
		return err
	}
	for _, d := range present {
		covered := slices.ContainsFunc(named, func(n device.Device) bool { return n == d || (d.MIG == nil && n.GPU == d.GPU) })
		if len(req.IDs) > 0 && !covered {
			return fmt.Errorf("the nodes of %s now belong to %s, another device: delete the pod", req.Source, d.UUID())
		}
	}
	named = append(named, present...)
	for i, gpu := range gpus {
		switch {
		case req.Management && gpu.Fault != "":
		case req.All && gpu.Fault != "":
			g.Warnings = append(g.Warnings, fmt.Sprintf(`leaving GPU %d out of "all": %s`, gpu.Index, gpu.Fault))
		case req.All:
			g.GPUs = append(g.GPUs, gpu)
		case slices.ContainsFunc(named, func(d device.Device) bool { return d.GPU == &gpus[i] }):
			gpu.MIG = slices.DeleteFunc(slices.Clone(gpu.MIG), func(mig device.MIGDevice) bool {
				return !req.MIGConfig && !req.MIGMonitor && !slices.ContainsFunc(named, func(d device.Device) bool { return d.UUID() == mig.UUID })
			})
			if gpu.MIGEnabled && len(gpu.MIG) == 0 && !req.MIGConfig && !req.MIGMonitor {
				g.Warnings = append(g.Warnings, fmt.Sprintf("GPU %d is in MIG mode, so CUDA needs one of its MIG devices, such as %[1]d:0", gpu.Index))
			}
			g.GPUs = append(g.GPUs, gpu)
		}
	}
	if req.All && !req.Management && len(g.GPUs) == 0 {
		return fmt.Errorf("%s asks for all GPUs, but this host has no usable one: %s", req.Source, device.NoGPURemedy)
	}
	return nil
}

func (p Policy) capabilities(requested string) (capability.Set, error) {
	allowed := capability.All &^ p.DeniedCapabilities
	if !p.StrictCapabilities {
		return allowed, nil
	}
	set, err := capability.Parse(requested, allowed)
	if err != nil {
		return 0, fmt.Errorf("NVIDIA_DRIVER_CAPABILITIES: %w", err)
	}
	if denied := set &^ allowed; denied != 0 {
		return 0, fmt.Errorf("NVIDIA_DRIVER_CAPABILITIES asks for %s: drop that, or add it to the allowed_capabilities setting", denied)
	}
	return cmp.Or(set, capability.Default&allowed), nil
}

func (g *Grant) checkRequirements(requirements []request.Requirement, inv *inventory.Inventory, mode RequirementMode) error {
	if mode == IgnoreRequirements {
		return nil
	}
	host := requirement.Host{CUDA: inv.CUDAVersion, Driver: inv.Driver.Version}
	for _, gpu := range g.GPUs {
		host.GPUs = append(host.GPUs, requirement.GPU{Arch: gpu.Arch, Brand: gpu.Brand})
	}
	for _, r := range requirements {
		switch err := requirement.Check(r.Expression, host); {
		case err == nil:
		case mode == EnforceRequirements:
			return fmt.Errorf("%.80q is not met (%w): use another image or driver, or set NVIDIA_DISABLE_REQUIRE=true", r.Variable, err)
		default:
			g.Warnings = append(g.Warnings, fmt.Sprintf("%.80q is not met (%s): the container may fail to use the GPU", r.Variable, err))
		}
	}
	return nil
}

func checkMemory(limits request.MemoryLimits, gpus []device.GPU, inv *inventory.Inventory) error {
	if !inv.LimitsMemory {
		return errors.New("NVIDIA driver " + inv.Driver.Version + " has no such limits")
	}
	largest := limits.Hard
	if largest == request.Unlimited {
		largest = limits.Soft
	}
	for _, gpu := range gpus {
		if gpu.MIGEnabled {
			return fmt.Errorf("GPU %d is in MIG mode", gpu.Index)
		}
		if gpu.MemoryBytes > 0 && largest > gpu.MemoryBytes {
			return fmt.Errorf("GPU %d has %d MiB, less than %d", gpu.Index, gpu.MemoryBytes>>20, largest>>20)
		}
	}
	return nil
}
