// Package edits turns a grant into changes to an OCI spec, and applies them.
package edits

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/nodes"
	"nvshim/gpu/internal/request"
	"nvshim/gpu/internal/request/capability"
)

// Edits is all that a GPU container's spec gains.
type Edits struct {
	// Nodes each become a device and its cgroup rule. A rule that is in the spec
	// survives resource updates and systemd reloads.
	Nodes []nodes.Node
	// MountedNodes arrive within one of the Mounts, and so need only their rule.
	// Those without a Path do not exist yet.
	MountedNodes []nodes.Node
	Mounts       []specs.Mount
	MaskedPaths  []string
	// Groups are added to the container's user.
	Groups   []uint32
	Prestart []specs.Hook
	// Env holds entries of the form KEY=value, each replacing those of its key.
	Env []string

	// Image is what the first Prestart hook will do.
	Image hookargs.Plan
	// Warnings tell of what was left out.
	Warnings []string
	// transient are the host paths in the edits that may vanish at any time.
	transient []string
}

// Policy is the operator's say. The zero value gives all that the host has.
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

// Target is what the edits are for.
type Target struct {
	Spec      *request.Spec
	Kernel    kernel.Root
	Inventory *inventory.Inventory
	Policy    Policy
}

// builder collects the edits for one grant.
type builder struct {
	Target
	Edits
	grant  grant.Grant
	driver driver.Driver
	host   nodes.Host
}

// For returns the edits that carry out a grant, but for Prestart. It changes
// nothing on the host.
func For(granted grant.Grant, target Target) (Edits, error) {
	if err := checkDriverFolder(target.Spec.Mounts); err != nil {
		return Edits{}, err
	}
	b := builder{Target: target, grant: granted, driver: target.Inventory.Driver.Only(granted.Capabilities)}
	if granted.Management {
		b.driver = b.driver.ForManagement()
	}
	var err error
	if b.host, err = nodes.ReadHost(target.Kernel, b.driver.Root); err != nil {
		return Edits{}, err
	}
	if granted.Capabilities.Any(capability.Compute) && !b.driver.HasCUDA() {
		b.warn("CUDA will not work in the container: the host lacks libcuda.so.%s", b.driver.Version)
	}
	if len(b.driver.Foreign) > 0 {
		b.warn("leaving out %s: they belong to a driver upgrade, which a reboot will finish", strings.Join(b.driver.Foreign, ", "))
	}
	b.addDriver()
	b.addSockets()
	b.addExtras()
	b.maskOtherGPUs()
	for _, step := range []func() error{b.addGPUs, b.addMIGManagement, b.addIMEXChannels, b.giveAccess} {
		if err := step(); err != nil {
			return Edits{}, err
		}
	}
	b.planHook()
	return b.Edits, nil
}

func (b *builder) warn(format string, args ...any) {
	b.Warnings = append(b.Warnings, fmt.Sprintf(format, args...))
}

// maskOtherGPUs hides what /proc says of GPUs that the container cannot open.
func (b *builder) maskOtherGPUs() {
	if b.Spec.AllowsAllDevices() || b.grant.Management {
		return
	}
	for _, card := range b.Inventory.Facts.Kernel.Cards {
		granted := slices.ContainsFunc(b.grant.GPUs, func(gpu device.GPU) bool { return gpu.Minor == card.Minor })
		if !granted && !slices.ContainsFunc(b.Spec.Linux.Devices, func(d specs.LinuxDevice) bool {
			return d.Type == "c" && d.Major == int64(b.host.Majors.GPU) && d.Minor == int64(card.Minor)
		}) {
			b.MaskedPaths = append(b.MaskedPaths, kernel.CardFolder(card.BusID))
		}
	}
}

// EnsureOnHost creates the nodes and links that the host lacks.
func (e Edits) EnsureOnHost() error {
	var errs []error
	for _, node := range slices.Concat(e.Nodes, e.MountedNodes) {
		if node.Path != "" {
			errs = append(errs, node.EnsureOnHost())
		}
	}
	return errors.Join(errs...)
}

// Outdated reports whether a socket's folder or a DRM node has vanished since the
// edits were made, so that runc would fail on them.
func (e Edits) Outdated() bool {
	return slices.ContainsFunc(e.transient, func(path string) bool {
		_, err := os.Stat(path)
		return err != nil
	})
}
