// Package policy decides who may have which GPUs. It does no I/O: the caller passes in what
// kubelet allocated.
//
// A container outside Kubernetes gets what it asks for. A pod gets its allocation, and only a
// trusted pod may ask for more. The nodes in a pod's spec are checked however trusted it is,
// except for those of DRA claims, which kubelet's record does not cover.
package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
)

const trustSettings = "the trusted_pods, trusted_namespaces and trust_pod_env settings"

// Container is what the policy decides about.
type Container struct {
	Spec *ocispec.Spec
	// Pod is nil unless a kubelet runs the container.
	Pod        *ocispec.Pod
	Allocation request.Allocation
	// AllocationErr is set if kubelet's record could not be read.
	AllocationErr error
}

// Decision is the outcome for a container that may start.
type Decision struct {
	// Request is what the container gets. It is nil if the container gets nothing.
	Request *request.Request
	// Denials say what the container asked for and does not get, and which setting decides that.
	Denials []string
	// FromHook is set if Request came from a hook of NVIDIA's toolkit, which the edits remove.
	FromHook bool
	// Optional is set if the container is to start with nothing when the host cannot serve Request.
	Optional bool
}

// Decide returns what the container gets, or an error if it must not start. The first case
// that applies decides.
func (p Policy) Decide(container Container) (Decision, error) {
	c, err := p.examine(container)
	if err != nil {
		return Decision{}, err
	}
	var req *request.Request
	switch {
	case c.AllocationErr != nil && c.dependsOnAllocation():
		err = c.AllocationErr
	case c.Pod != nil && c.Pod.UID == "" && c.hasNodes():
		err = problem.Causef("cannot check the GPU nodes in a pod's spec, because the engine does not say which pod this is").
			Remedyf("remove the pod's io.kubernetes.cri* annotations, and keep its termination log mounted")

	case len(c.claimedNodes) > 0 && !c.Allocation.ByCDI:
		req, err = c.allocationBesideClaims()
	// The engine has added the driver and the GPUs through CDI. The container's variables are
	// ignored, because a CUDA image's "all" would give it more than the engine did.
	case c.Spec.EditedThroughCDI():
		req = c.allocatedNodesOnly()
	case c.trusted && c.sources.Hook != nil:
		req = c.keepingAllocation(c.sources.Hook)
	case c.listCounts && c.list.Asks():
		req, err = c.ownRequest()

	// A container without an allocation gets nothing. The exception is one that has GPU nodes
	// from the engine and asks for the driver, which the last case serves.
	case len(c.Allocation.IDs) == 0 && (!c.hasNodes() || !c.sources.Asks()):
		c.denyWithoutAllocation()
	// A pod may decline its allocation, unless that travels as CDI names. An engine that applies
	// CDI would ignore the pod's variable, and the result must be the same on one that does not.
	case c.list.SaysVoid() && !c.Allocation.ByCDI:
		req = c.allocatedNodesOnly()
	case c.list.SaysNone() && !c.Allocation.ByCDI && !c.hasNodes() && !c.opensLimitedGPU():
		req, err = request.New(request.List{Source: c.list.Source}, nil, c.Spec.Process.Env)
	default:
		req, err = c.allocatedRequest()
	}
	if err == nil && req != nil {
		req.OtherNodes = slices.Concat(c.Allocation.OtherNodes, c.claimedNodes)
		err = cmp.Or(c.addAllocatedMemory(req), c.checkMIGManagement(req))
	}
	optional := false
	if err == nil && req != nil {
		optional, err = c.isOptional(req)
	}
	if err != nil {
		return Decision{}, err
	}
	if c.AllocationErr != nil {
		c.deny("going on without the container's allocation, if it has one: %s", c.AllocationErr.Error())
	}
	return Decision{Request: req, Denials: c.denials, FromHook: req != nil && req == c.sources.Hook, Optional: optional}, nil
}

// candidate is a container with the facts that Decide's cases test.
type candidate struct {
	Container
	trusted bool
	// envCounts is false if a setting keeps the container from naming devices in variables.
	envCounts bool
	// sources holds all that the container and its image ask for, without what plugins added.
	sources request.Sources
	// list is the source that takes precedence. It can name devices only if listCounts is set.
	// Otherwise it can only decline an allocation.
	list       request.List
	listCounts bool
	// minors and capabilityMinors are those of the NVIDIA nodes in a pod's spec, without claimedNodes.
	minors, capabilityMinors []uint32
	claimedNodes             []string
	// memory holds the limits of the allocation.
	memory  map[string]uint64
	denials []string
}

func (p Policy) examine(container Container) (*candidate, error) {
	c := &candidate{Container: container, trusted: p.trusts(container), envCounts: !p.IgnoreUnprivilegedEnv || container.Spec.HasSysAdmin()}
	if c.Pod != nil {
		c.minors, c.capabilityMinors = c.Spec.UnclaimedGPUNodes()
		c.claimedNodes = c.Spec.ClaimedNodes()
	}
	var err error
	c.memory, err = c.Allocation.Memory(c.Spec, c.AllocationErr)
	if err != nil || c.Spec.EditedThroughCDI() {
		return c, err
	}
	sources, err := request.Read(c.Spec, p.SwarmVariables)
	c.sources = sources.Without(c.Allocation)
	c.list = c.sources.Variable
	if c.trusted && c.sources.Hook == nil {
		c.list, c.listCounts = c.firstAcceptedList(p)
	}
	return c, err
}

// firstAcceptedList returns the first source that names devices and that the settings accept.
// It returns false if a setting refuses the only source.
func (c *candidate) firstAcceptedList(p Policy) (request.List, bool) {
	const envRefused = "ignoring %s because the container lacks CAP_SYS_ADMIN and the accept_env_when_unprivileged setting is false"
	mounts, variable := c.sources.Mounts, c.sources.Variable
	if !p.AcceptVolumeMounts && mounts.Source != "" {
		c.deny("ignoring %s because the accept_volume_mounts setting is false", mounts.Source)
		mounts = request.List{}
	}
	list := variable
	switch {
	// Podman takes annotations from the image, so they deserve no more trust than variables.
	case len(c.sources.Annotations.IDs) > 0 && c.envCounts:
		list = c.sources.Annotations
	case len(mounts.IDs) > 0:
		list = mounts
	case !c.envCounts && (variable.Asks() || c.sources.Annotations.Asks()):
		c.deny(envRefused, cmp.Or(c.sources.Annotations.Source, variable.Source))
		return variable, false
	}
	list.Channels = mounts.Channels
	if len(list.Channels) == 0 && c.envCounts {
		list.Channels = variable.Channels
	} else if len(list.Channels) == 0 && len(variable.Channels) > 0 && list.Asks() {
		c.deny(envRefused, request.IMEXVariable)
	}
	return list, true
}

func (c *candidate) deny(format, subject string) {
	c.denials = append(c.denials, fmt.Sprintf(format, subject))
}

func (c *candidate) hasNodes() bool {
	return len(c.minors) > 0
}

// dependsOnAllocation is false only where kubelet's record could not change the outcome. An
// index in a trusted pod's variable may be a plugin's, from before a reboot.
func (c *candidate) dependsOnAllocation() bool {
	mayBeStale := func(id string) bool {
		_, byIndex := device.GPUIndexIn(id)
		return byIndex || id == request.MountFolder
	}
	return c.hasNodes() || (c.sources.Asks() && (!c.listCounts || slices.ContainsFunc(c.list.IDs, mayBeStale)))
}

func (c *candidate) denyWithoutAllocation() {
	// If a setting has refused the request, that is the better explanation.
	if c.Pod != nil && c.sources.Asks() && len(c.denials) == 0 {
		c.deny("giving no GPU to a pod's container that has no allocation, whatever %s says: request it as a resource, or see "+trustSettings,
			cmp.Or(c.list.Source, "its spec"))
	}
}

func (c *candidate) ownRequest() (*request.Request, error) {
	list := c.list
	list.Channels = slices.Concat(list.Channels, c.Allocation.Channels)
	req, err := request.New(list, c.Spec.Process.Env, c.Spec.Process.Env)
	if err != nil {
		return nil, err
	}
	return c.keepingAllocation(req), nil
}

// keepingAllocation adds a trusted pod's allocation to the pod's own request. If the plugin passed
// the allocation only in NVIDIA_VISIBLE_DEVICES, the pod has replaced that value with its own, and
// nothing is added.
func (c *candidate) keepingAllocation(req *request.Request) *request.Request {
	if c.hasNodes() || c.Allocation.ByCDI || c.Allocation.ByMounts || c.opensLimitedGPU() {
		req.Allocated = c.Allocation.UUIDs
	}
	return req
}

// allocatedNodesOnly returns the request that makes the spec's nodes those of the allocation.
// It returns nil if there are no nodes to check, or no UUIDs to check them against.
func (c *candidate) allocatedNodesOnly() *request.Request {
	uuids := c.Allocation.UUIDs
	if len(uuids) == 0 || (!c.hasNodes() && !c.Spec.EditedThroughCDI() && !c.opensLimitedGPU()) {
		return nil
	}
	return &request.Request{Source: request.AllocationSource, IDs: uuids, Allocated: uuids, NodesOnly: true, Capabilities: "all"}
}

// allocationBesideClaims serves a container that has the driver from a claim's CDI file. It lacks
// only the nodes of the GPUs that a device plugin has passed in another way, if there are any.
func (c *candidate) allocationBesideClaims() (*request.Request, error) {
	if !c.Allocation.Asks() || c.Allocation.SaysNone() {
		return nil, nil //nolint:nilnil // No request is a valid outcome.
	}
	if ignored := request.ExtrasOnlyIn(c.Allocation.Env, nil); len(ignored) > 0 {
		c.deny("ignoring the device plugin's %s in a container that has a DRA claim: use a CDI device list strategy", strings.Join(ignored, ", "))
	}
	if len(c.Allocation.UUIDs) > 0 || c.hasNodes() {
		return c.allocatedNodesOnly(), nil
	}
	req, err := request.New(request.List{Source: request.AllocationSource, IDs: c.Allocation.IDs}, nil, nil)
	if err == nil {
		req.NodesOnly, req.Capabilities = true, "all"
	}
	return req, err
}

func (c *candidate) allocatedRequest() (*request.Request, error) {
	list, env, trustedEnv := c.Allocation.List, c.Spec.Process.Env, c.Allocation.Env
	if c.trusted && c.envCounts {
		list.Channels, trustedEnv = slices.Concat(list.Channels, c.list.Channels), env
	}
	list.Source = request.AllocationSource
	req, err := request.New(list, trustedEnv, env)
	if err != nil {
		return nil, err
	}
	req.Allocated, req.Minors, req.CapabilityMinors = c.Allocation.UUIDs, c.minors, c.capabilityMinors
	// Without UUIDs, the nodes that the engine added say more than the plugin's indices do.
	if len(req.Allocated) == 0 && c.hasNodes() {
		req.All, req.IDs = false, nil
	}

	asksForMore := slices.ContainsFunc(c.list.IDs, func(id string) bool { return !slices.Contains(list.IDs, id) })
	if c.list.Asks() && !c.list.SaysNone() && asksForMore && len(c.denials) == 0 {
		c.deny("giving a pod's container its allocation, whatever %s says: for more, request it as a resource, or see "+trustSettings, c.list.Source)
	}
	if ignored := request.ExtrasOnlyIn(env, trustedEnv); len(ignored) > 0 {
		c.deny("ignoring %s, which no device plugin set: see "+trustSettings, strings.Join(ignored, ", "))
	}
	return req, nil
}

// checkMIGManagement applies one rule to both ways of watching all MIG instances. A trusted pod
// needs no capability for that, so that the device plugin's own pod can run without any.
func (c *candidate) checkMIGManagement(req *request.Request) error {
	mayMonitor := c.Spec.HasSysAdmin() || (c.Pod != nil && c.trusted)
	switch {
	case req.MIGConfig && !c.Spec.HasSysAdmin():
		return needsSysAdmin(request.MIGConfigVariable, "unset the variable")
	case req.MIGMonitor && !mayMonitor:
		return needsSysAdmin(request.MIGMonitorVariable, "unset the variable")
	case req.Management && !mayMonitor:
		return needsSysAdmin(request.ManagementDevice, `ask for "all" instead`)
	}
	return nil
}

func needsSysAdmin(subject, alternative string) error {
	return problem.Invalidf("%s needs CAP_SYS_ADMIN", subject).Remedyf("give the container that capability, or %s", alternative)
}
