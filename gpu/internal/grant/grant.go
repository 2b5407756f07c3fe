// Package grant works out which devices and which parts of the driver a request means on one
// host. It does no I/O. Package policy has already decided that the request may be served.
package grant

import (
	"cmp"
	"fmt"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request"
	"nvshim/gpu/internal/request/capability"
	"nvshim/gpu/internal/request/requirement"
	"nvshim/internal/problem"
)

// Policy holds the operator's settings on capabilities and requirements. The zero value is as
// lenient as NVIDIA's default.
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
	// GPUs are in index order. Each lists only those of its MIG devices that are granted.
	GPUs         []device.GPU
	Capabilities capability.Set
	// Limits has an entry for each of the GPUs on which the container's memory is limited.
	Limits []Limit
	// Management and NodesOnly are as in the request.
	Management, NodesOnly bool
	// Exclusive is set if the container must lose any other GPU that its spec has already,
	// except for the request's OtherNodes.
	Exclusive  bool
	OtherNodes []string
	request.Extras
	// Warnings say why the container may not work as its user expects.
	Warnings []string
}

// Decide resolves a request against the host. One id that cannot be served
// fails the whole request.
func Decide(req request.Request, inv *inventory.Inventory, policy Policy) (Grant, error) {
	grant := Grant{
		Extras: req.Extras, Management: req.Management, NodesOnly: req.NodesOnly,
		Exclusive: len(req.Allocated) > 0, OtherNodes: req.OtherNodes,
	}
	if err := grant.choose(req, inv.GPUs, inv.Facts.Kernel.WithheldNodes); err != nil {
		return Grant{}, err
	}
	var err error
	grant.Capabilities, err = policy.capabilities(req.Capabilities)
	if err != nil {
		return Grant{}, err
	}
	if err := grant.checkRequirements(req.Requirements, inv, policy.Requirements); err != nil {
		return Grant{}, err
	}
	if err := grant.limitMemory(req, inv); err != nil {
		return Grant{}, err
	}
	return grant, nil
}

func (g *Grant) warn(format string, args ...any) {
	g.Warnings = append(g.Warnings, fmt.Sprintf(format, args...))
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
		return 0, problem.Causef("NVIDIA_DRIVER_CAPABILITIES asks for %s", denied).Remedyf("drop that, or add it to the allowed_capabilities setting")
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
			return problem.Causef("%.80q is not met (%w)", r.Variable, err).Remedyf("use another image or driver, or set NVIDIA_DISABLE_REQUIRE=true")
		default:
			g.warn("%.80q is not met (%s): the container may fail to use the GPU", r.Variable, err)
		}
	}
	return nil
}
