package probe

import (
	"fmt"
	"io"
	"slices"

	"github.com/containerd/log"

	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/memlimit"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request"
	"nvshim/internal/denial"
)

// LimitVerb is the command of nvshim that must call MemoryLimits.Apply. Its flags are --nvml,
// --soft, --hard, --share, --minor and --allocated, and its arguments are the GPUs' UUIDs.
const LimitVerb = hookargs.LimitVerb

// MemoryLimits holds the arguments of the hook that limits a container's GPU memory.
type MemoryLimits struct {
	// NVML is the library's path.
	NVML string
	// Soft and Hard apply to the GPUs that UUIDs or Minors name.
	UUIDs      []string
	Soft, Hard uint64 // bytes

	// Shares are the container's parts of GPUs, each as UUID,BYTES,ID.
	Shares []string

	// Minors name GPUs for a caller that knows neither UUIDs nor NVML. Inventory must then be set.
	// Allocated holds further hard limits for those GPUs, in bytes and by UUID.
	Minors    []uint
	Allocated map[string]int64
	Inventory func() (*inventory.Inventory, error)
}

// Apply sets the limits on the container's cgroup and on its pod's. stdin must hold the container's
// state, as runc sends it to a hook. The limits disappear when those cgroups are removed.
func (l MemoryLimits) Apply(stdin io.Reader) error {
	state, err := hook.ReadState(stdin)
	if err != nil {
		return fmt.Errorf("read the container's state from stdin: %w", err)
	}
	spec, err := hook.ReadSpec(state.Bundle)
	if err != nil {
		return fmt.Errorf("read the container's spec: %w", err)
	}
	// Each hook looks at all of the container's shares. Under the misc controller, a limit that
	// was set without knowing of a share could not be taken off the container again.
	shares, err := hookargs.SharesIn(spec.Hooks.CreateRuntime)
	if err != nil {
		return err
	}
	terms := map[string]memlimit.Terms{}
	for _, value := range l.Shares {
		share, err := hookargs.ParseShare(value)
		if err != nil {
			return err
		}
		shares = append(shares, share)
		terms[share.UUID] = memlimit.Terms{MemoryLimits: request.MemoryLimits{Hard: request.Unlimited}}
	}
	limits, err := l.resolve(shares)
	if err != nil {
		return err
	}
	for _, limit := range limits {
		terms[limit.UUID] = memlimit.Terms{MemoryLimits: limit.MemoryLimits}
	}
	for uuid, t := range terms {
		t.Shares = sharesOf(uuid, shares)
		terms[uuid] = t
	}
	if len(terms) == 0 {
		return nil
	}
	warnings, err := memlimit.Apply(l.NVML, state.Pid, terms)
	if len(warnings) > 0 {
		defer hook.LogTo(hook.BundleLog(state.Bundle))()
		reportWarnings(log.L.WithField("id", state.ID), &spec, warnings)
	}
	return err
}

func sharesOf(uuid string, shares []hookargs.Share) []hookargs.Share {
	return slices.DeleteFunc(slices.Clone(shares), func(share hookargs.Share) bool { return share.UUID != uuid })
}

// resolve returns the limits for the GPUs that UUIDs or Minors name. For Minors, it also sets NVML.
func (l *MemoryLimits) resolve(shares []hookargs.Share) ([]grant.Limit, error) {
	own := request.MemoryLimits{Soft: l.Soft, Hard: l.Hard}
	if len(l.Minors) == 0 {
		var limits []grant.Limit
		for _, uuid := range l.UUIDs {
			limits = append(limits, grant.Limit{UUID: uuid, MemoryLimits: own})
		}
		return limits, nil
	}
	inv, err := l.Inventory()
	if err != nil {
		return nil, fmt.Errorf("cannot limit the GPU memory: %w", err)
	}
	l.NVML = inv.Driver.Library(driver.NVML)
	req := request.Request{Source: "the container", AllocatedMemory: map[string]uint64{}}
	if own != (request.MemoryLimits{Hard: request.Unlimited}) {
		req.Memory = &own
	}
	for _, minor := range l.Minors {
		req.Minors = append(req.Minors, uint32(minor))
	}
	// A variable that exceeds the GPU's memory is no mistake if a share lowers it.
	for _, share := range shares {
		req.AllocatedMemory[share.UUID] = memlimit.Sum(sharesOf(share.UUID, shares))
	}
	for uuid, bytes := range l.Allocated {
		req.AllocatedMemory[uuid] = uint64(max(bytes, 0))
	}
	granted, err := grant.Decide(req, inv, grant.Policy{})
	return granted.Limits, err
}

// reportWarnings logs the warnings, and leaves them for the installer, which makes an event of them.
func reportWarnings(logger *log.Entry, spec *ocispec.Spec, warnings []string) {
	for _, warning := range warnings {
		logger.Warn(warning)
	}
	pod, _ := spec.Pod()
	if pod == nil || pod.Name == "" {
		return
	}
	err := denial.Host.Add(denial.Denial{
		Namespace: pod.Namespace, Pod: pod.Name, PodUID: pod.UID, Container: pod.Container, Messages: warnings, Reason: denial.LooseShare,
	})
	if err != nil {
		logger.WithError(err).Warn("the pod gets no event for this warning")
	}
}
