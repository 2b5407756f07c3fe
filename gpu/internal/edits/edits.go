// Package edits works out the nodes, mounts and hook that carry out a grant. It does no I/O:
// Needs says what to read from the host, and For takes that snapshot.
//
// For returns the edits for any container, split into a common part and one part for each
// device. A CDI file and kubelet's answer are rendered from those. Edits.Fit adapts them to the
// spec of one container.
package edits

import (
	"fmt"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request/capability"
)

// Policy holds the operator's settings on what containers get besides their GPUs. The zero
// value gives all that the host has.
type Policy struct {
	NoDeviceGroups bool
	NoCUDACompat   bool
	// OmittedSockets holds names from Daemons.
	OmittedSockets []string
	IMEX           IMEXMode
}

// IMEXMode says which requests for IMEX channels are served.
type IMEXMode int

// The modes.
const (
	CreateChannels IMEXMode = iota
	ExistingChannels
	IgnoreChannels
)

// Edits carry out a grant in any container.
type Edits struct {
	// Nodes, Mounts and OptionalMounts are common to all devices.
	Nodes  []host.Node
	Mounts []specs.Mount
	// OptionalMounts are those that a container can do without.
	OptionalMounts []specs.Mount
	// Devices has each granted GPU, followed by its granted MIG devices.
	Devices []ForDevice
	// Image is what the hook does to the container's files.
	Image hookargs.Plan
	// Warnings say what was left out, and why.
	Warnings []string

	// Fit needs these again.
	grant  grant.Grant
	cards  []kernel.Card
	host   host.Snapshot
	policy Policy
}

// ForDevice holds all the nodes that one device needs besides the common ones.
type ForDevice struct {
	device.Device
	Nodes []host.Node
}

// Needs returns what For has to know about the host.
func Needs(granted grant.Grant, inv *inventory.Inventory) host.Scope {
	scope := host.Scope{
		DriverRoot:     inv.Driver.Root,
		Capabilities:   managementCapabilities(granted),
		InstanceMinors: len(managementCapabilities(granted)) > 0,
		IMEXChannels:   granted.IMEXChannels,
		Sockets:        socketPaths(),
		Limits:         len(granted.Limits) > 0,
	}
	// The other GPUs matter only if the container gets them all, or may have to lose some.
	if granted.Management || granted.Exclusive {
		scope.Cards = slices.Clone(inv.Facts.Kernel.Cards)
	}
	for _, d := range device.All(granted.GPUs) {
		scope.Capabilities = append(scope.Capabilities, instanceCapabilities(d)...)
		if !slices.ContainsFunc(scope.Cards, func(card kernel.Card) bool { return card.Minor == d.GPU.Minor }) {
			scope.Cards = append(scope.Cards, kernel.Card{BusID: d.GPU.BusID, Minor: d.GPU.Minor})
		}
	}
	for _, module := range otherModules(granted) {
		scope.NodePatterns = append(scope.NodePatterns, module.patterns...)
	}
	for _, mount := range mountsIfPresent(inv.Driver, granted.GDS) {
		scope.Files = append(scope.Files, mount.Source)
	}
	return scope
}

// For returns the edits that carry out a grant.
func For(granted grant.Grant, inv *inventory.Inventory, snapshot host.Snapshot, policy Policy) (Edits, error) {
	e := Edits{grant: granted, cards: inv.Facts.Kernel.Cards, host: snapshot, policy: policy}
	if len(granted.Limits) > 0 && snapshot.NoLimits != nil {
		return Edits{}, grant.CannotLimitMemory(snapshot.NoLimits)
	}
	if err := e.addDevices(); err != nil || granted.NodesOnly {
		return e, err
	}
	files := inv.Driver.Only(granted.Capabilities)
	if granted.Management {
		files = files.ForManagement()
	}
	if err := e.addIMEXChannels(files.Version); err != nil {
		return Edits{}, err
	}
	e.addCommonNodes()
	e.addDriver(files)
	e.addSockets()
	e.planHook(files)
	return e, nil
}

// AllNodes returns the common nodes and those of every device. No node appears twice.
func (e Edits) AllNodes() []host.Node {
	all := slices.Clone(e.Nodes)
	for _, d := range e.Devices {
		all = appendNew(all, d.Nodes...)
	}
	return all
}

func appendNew[E comparable](list []E, added ...E) []E {
	for _, element := range added {
		if !slices.Contains(list, element) {
			list = append(list, element)
		}
	}
	return list
}

func (e *Edits) warn(format string, args ...any) {
	e.Warnings = append(e.Warnings, fmt.Sprintf(format, args...))
}

// planHook fills in the part of the hook's plan that does not depend on the container.
func (e *Edits) planHook(files driver.Driver) {
	e.Image = hookargs.Plan{
		DriverVersion: files.Version,
		Files:         files.Files,
		FillFolder:    files.View == "",
		CompatVeto:    e.compatVeto(),
		DRMLinks:      drmLinks(e.AllNodes()),
	}
	if files.HasGraphics() {
		var minors []int
		for _, gpu := range e.grant.GPUs {
			minors = append(minors, gpu.Minor)
		}
		e.Image.EGLMask = hookargs.EGLMask(minors)
	}
}

// compatVeto says why an image's forward-compatibility libraries cannot be used, whatever their
// version is. It returns "" if they can.
func (e *Edits) compatVeto() string {
	switch {
	case e.policy.NoCUDACompat:
		return "the cuda_compat setting is false"
	case !e.grant.Capabilities.Any(capability.Compute | capability.Video):
		return "the container has no compute capability"
	}
	for _, gpu := range e.grant.GPUs {
		// On these brands, CUDA would fail with error 804.
		if slices.Contains([]string{"geforce", "geforcertx", "titan", "titanrtx", "nvs"}, gpu.Brand) {
			return fmt.Sprintf("GPU %d is of the brand %s, which has no forward compatibility", gpu.Index, gpu.Brand)
		}
	}
	return ""
}
