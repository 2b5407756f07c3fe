// Package pipeline runs the steps from a container's spec to its edits. It is the only place
// that joins them, so every way to get a GPU follows the same rules.
//
//	OCI spec ─► request ─► policy ─┐
//	kubelet's Allocate ────────────┼─► grant ─► edits ─► a package under render
//	a claim, cdi generate ─────────┘     ▲        ▲
//	                                 inventory  host snapshot
//
// The steps take values and return values. This package does the reading between them, and
// changes nothing on the host.
package pipeline

import (
	"slices"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/policy"
	"nvshim/gpu/internal/request"
)

// Pipeline holds the paths that it reads, and the operator's settings for each step.
type Pipeline struct {
	Root    kernel.Root
	Kubelet kubelet.Dir
	// Rootless is set for an ordinary user, whose engine binds the host's nodes and can neither
	// create them nor change their mode.
	Rootless bool

	Request policy.Policy
	Grant   grant.Policy
	Edits   edits.Policy
}

// Result holds what each step made of one container. If Request is nil, so is Inventory, and
// Grant and Edits are empty.
type Result struct {
	policy.Decision
	Inventory *inventory.Inventory
	Grant     grant.Grant
	Edits     edits.Container
	// Warnings say why a container that could do without its request gets nothing.
	Warnings []string
}

// InventorySource returns an inventory that is recent enough for the request.
type InventorySource func(request.Request) (*inventory.Inventory, error)

// Mentions reports whether the spec itself has anything to do with GPUs, apart from those of DRA
// claims, which need nothing from the runtime. It reads nothing.
func Mentions(spec *ocispec.Spec) bool {
	pod, pause := spec.Pod()
	nodes, _ := spec.UnclaimedGPUNodes()
	asks := (!spec.EditedThroughCDI() && request.Mentions(spec)) || slices.ContainsFunc(spec.Mounts, request.IsGuard)
	return len(spec.ToolkitHooks()) > 0 || (!pause && (asks || (pod != nil && len(nodes) > 0)))
}

// ForSpec returns the edits for a container. It calls take only if the container gets
// something. With an error, the result holds the decision if there was one.
func (p Pipeline) ForSpec(spec *ocispec.Spec, take InventorySource) (Result, error) {
	if _, pause := spec.Pod(); pause {
		return Result{}, nil
	}
	decision, err := p.Request.Decide(p.Container(spec))
	result := Result{Decision: decision}
	if err != nil || decision.Request == nil {
		return result, err
	}
	inv, err := take(*decision.Request)
	if err != nil {
		return unserved(decision, err)
	}
	granted, general, err := p.ForRequest(*decision.Request, inv)
	if err != nil {
		return unserved(decision, err)
	}
	fitted, err := general.Fit(spec)
	if err != nil {
		return result, err
	}
	if granted.NodesOnly && len(fitted.Nodes) == 0 && len(granted.Limits) == 0 {
		return Result{Decision: policy.Decision{Denials: decision.Denials}}, nil
	}
	if decision.FromHook {
		// The edits remove that hook, and a second reading would then find the image's "all".
		fitted.Env = []string{request.DevicesVariable + "=" + decision.Request.List()}
	}
	return Result{Decision: decision, Inventory: inv, Grant: granted, Edits: fitted}, nil
}

// unserved returns the outcome for a request that the host cannot serve.
func unserved(decision policy.Decision, cause error) (Result, error) {
	if !decision.Optional {
		return Result{Decision: decision}, cause
	}
	warning := "starting the container without the driver and the GPUs, because " + policy.OptionalVariable + " is set: " + cause.Error()
	return Result{Decision: policy.Decision{Denials: decision.Denials}, Warnings: []string{warning}}, nil
}

// Container looks up what kubelet has allocated to a container.
func (p Pipeline) Container(spec *ocispec.Spec) policy.Container {
	pod, _ := spec.Pod()
	// On a host without a kubelet, CRI's client is a person with crictl.
	if pod == nil || (!spec.InKubeletsCgroup() && !p.Kubelet.Present()) {
		return policy.Container{Spec: spec}
	}
	answers, err := p.Kubelet.Allocations(pod.UID, pod.Container)
	return policy.Container{Spec: spec, Pod: pod, Allocation: request.NewAllocation(answers), AllocationErr: err}
}

// ForRequest returns the edits for any container that is allowed to make the request.
func (p Pipeline) ForRequest(req request.Request, inv *inventory.Inventory) (grant.Grant, edits.Edits, error) {
	var leftOut []string
	if p.Rootless && req.All && !req.Management {
		inv, leftOut = withoutClosedDevices(inv)
	}
	granted, err := grant.Decide(req, inv, p.Grant)
	if err != nil {
		return grant.Grant{}, edits.Edits{}, err
	}
	granted.Warnings = append(granted.Warnings, leftOut...)
	snapshot, err := host.Read(p.Root, edits.Needs(granted, inv))
	if err != nil {
		return grant.Grant{}, edits.Edits{}, err
	}
	result, err := edits.For(granted, inv, snapshot, p.Edits)
	if err == nil && p.Rootless {
		err = fitToUser(&result)
	}
	return granted, result, err
}
