// Package policy decides who may have which GPUs. It does no I/O: the caller passes in what
// kubelet allocated.
//
// A container outside Kubernetes gets what it asks for. A pod gets its allocation, and only a
// trusted pod may ask for more. Trust never switches a check off.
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

	// CDI has supplied the driver. Acting on the image's "all" would widen what the engine gave.
	case c.Spec.EditedThroughCDI():
		req = c.allocatedNodesOnly()
	case c.trusted && c.asked.Hook != nil:
		req = c.keepingAllocation(c.asked.Hook)
	case c.trusted && c.own.Asks():
		req, err = c.ownRequest()

	// Nodes that the engine added stand in for an allocation, if the pod asks for the driver.
	case len(c.Allocation.IDs) == 0 && (!c.hasNodes() || !c.asked.Asks()):
		c.denyWithoutAllocation()
	// A pod may decline its allocation. CDI takes no notice of the variable, so neither do we
	// when we stand in for it.
	case c.own.SaysVoid() && !c.Allocation.ByCDI:
		req = c.allocatedNodesOnly()
	case c.own.SaysNone() && !c.Allocation.ByCDI && !c.hasNodes():
		req, err = request.New(request.List{Source: c.own.Source}, nil, c.Spec.Process.Env)
	default:
		req, err = c.allocatedRequest()
	}
	if err == nil && req != nil {
		err = c.checkMIGManagement(req)
	}
	if err != nil {
		return Decision{}, err
	}
	return Decision{Request: req, Denials: c.denials, FromHook: req != nil && req == c.asked.Hook}, nil
}

// candidate is a container with the facts that Decide's cases test.
type candidate struct {
	Container
	trusted bool
	// envCounts is false if a setting keeps the container from naming devices in variables.
	envCounts bool
	// asked holds what the container and its image ask for, without what plugins added.
	asked request.Sources
	// own is the one list among those that counts. An untrusted pod can use it only to decline.
	own request.List
	// minors and capabilityMinors are those of the NVIDIA nodes in a pod's spec.
	minors, capabilityMinors []uint32
	denials                  []string
}

func (p Policy) examine(container Container) (*candidate, error) {
	c := &candidate{Container: container, trusted: p.trusts(container), envCounts: !p.IgnoreUnprivilegedEnv || container.Spec.HasSysAdmin()}
	if c.Pod != nil {
		c.minors, c.capabilityMinors = c.Spec.GPUNodes()
	}
	if c.Spec.EditedThroughCDI() {
		return c, nil
	}
	sources, err := request.Read(c.Spec, p.SwarmVariables)
	c.asked = sources.Without(c.Allocation)
	c.own = c.asked.Variable
	if c.trusted && c.asked.Hook == nil {
		c.own = c.firstAcceptedList(p)
	}
	return c, err
}

// firstAcceptedList returns the first source that names devices and that the settings accept.
func (c *candidate) firstAcceptedList(p Policy) request.List {
	const envRefused = "ignoring %s because the container lacks CAP_SYS_ADMIN and the accept_env_when_unprivileged setting is false"
	mounts, variable := c.asked.Mounts, c.asked.Variable
	if !p.AcceptVolumeMounts && mounts.Source != "" {
		c.deny("ignoring %s because the accept_volume_mounts setting is false", mounts.Source)
		mounts = request.List{}
	}
	list := variable
	switch {
	// Podman takes annotations from the image, so they deserve no more trust than variables.
	case len(c.asked.Annotations.IDs) > 0 && c.envCounts:
		list = c.asked.Annotations
	case len(mounts.IDs) > 0:
		list = mounts
	case !c.envCounts && (variable.Asks() || c.asked.Annotations.Asks()):
		c.deny(envRefused, cmp.Or(c.asked.Annotations.Source, variable.Source))
		c.trusted = false
		return variable
	}
	list.Channels = mounts.Channels
	if len(list.Channels) == 0 && c.envCounts {
		list.Channels = variable.Channels
	} else if len(list.Channels) == 0 && len(variable.Channels) > 0 && list.Asks() {
		c.deny(envRefused, request.IMEXVariable)
	}
	return list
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
	return c.hasNodes() || (c.asked.Asks() && (!c.trusted || slices.ContainsFunc(c.own.IDs, mayBeStale)))
}

func (c *candidate) denyWithoutAllocation() {
	// If a setting has refused the request, that is the better explanation.
	if c.Pod != nil && c.asked.Asks() && len(c.denials) == 0 {
		c.deny("giving no GPU to a pod's container that has no allocation, whatever %s says: request it as a resource, or see "+trustSettings,
			cmp.Or(c.own.Source, "its spec"))
	}
}

func (c *candidate) ownRequest() (*request.Request, error) {
	list := c.own
	list.Channels = slices.Concat(list.Channels, c.Allocation.Channels)
	req, err := request.New(list, c.Spec.Process.Env, c.Spec.Process.Env)
	if err != nil {
		return nil, err
	}
	return c.keepingAllocation(req), nil
}

// keepingAllocation adds a trusted pod's allocation to its own request. The exception is an
// allocation that travels only in the variable, because the pod has overridden that.
func (c *candidate) keepingAllocation(req *request.Request) *request.Request {
	if c.hasNodes() || c.Allocation.ByCDI || c.Allocation.ByMounts {
		req.Allocated = c.Allocation.UUIDs
	}
	return req
}

// allocatedNodesOnly returns the request that makes the spec's nodes those of the allocation.
// It returns nil if there are no nodes to check, or no UUIDs to check them against.
func (c *candidate) allocatedNodesOnly() *request.Request {
	uuids := c.Allocation.UUIDs
	if len(uuids) == 0 || (!c.hasNodes() && !c.Spec.EditedThroughCDI()) {
		return nil
	}
	return &request.Request{Source: request.AllocationSource, IDs: uuids, Allocated: uuids, NodesOnly: true, Capabilities: "all"}
}

func (c *candidate) allocatedRequest() (*request.Request, error) {
	list, env, trustedEnv := c.Allocation.List, c.Spec.Process.Env, c.Allocation.Env
	if c.trusted && c.envCounts {
		list.Channels, trustedEnv = slices.Concat(list.Channels, c.own.Channels), env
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

	asksForMore := slices.ContainsFunc(c.own.IDs, func(id string) bool { return !slices.Contains(list.IDs, id) })
	if c.own.Asks() && !c.own.SaysNone() && asksForMore && len(c.denials) == 0 {
		c.deny("giving a pod's container its allocation, whatever %s says: for more, request it as a resource, or see "+trustSettings, c.own.Source)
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
