package memlimit

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/nvml"
	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
	"nvshim/internal/rootless"
)

// Apply limits the container whose first process is given. terms is keyed by GPU UUID. If Apply
// returns no error, the driver has reported each limit back. The warnings say where the limits
// cannot hold a claim to its share.
func Apply(nvmlPath string, pid int, terms map[string]Terms) (warnings []string, err error) {
	if rootless.Active() {
		return nil, grant.CannotLimitMemory(problem.Causef("only root can set a limit").Remedyf("use an engine that runs as root"))
	}
	c := container{pid: pid}
	c.controller, err = kernel.Host.MemoryController()
	if err != nil {
		return nil, grant.CannotLimitMemory(err)
	}
	c.place, err = placeOfProcess(pid)
	if err != nil {
		return nil, failure(err)
	}
	c.own = c.charged(c.controller)
	if c.own == "" {
		return nil, grant.CannotLimitMemory(problem.Causef("the container's cgroup %s lacks the %s controller", c.process, c.controller).
			Remedyf("use runc, which enables every controller, or write +%s to cgroup.subtree_control in each cgroup above it", c.controller))
	}

	limiter, err := nvml.NewLimiter(nvmlPath)
	if errors.Is(err, nvml.ErrNoLimits) {
		return nil, grant.CannotLimitMemory(problem.Of(err).Remedyf("upgrade to driver 615 or later"))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot limit the GPU memory: %w", err)
	}
	defer limiter.Close()
	unlock, err := lock()
	if err != nil {
		return nil, failure(err)
	}
	defer unlock()
	for _, uuid := range slices.Sorted(maps.Keys(terms)) {
		if err := c.limit(limiter, uuid, terms[uuid]); err != nil {
			return nil, err
		}
	}
	return c.warnings, nil
}

// failure is the error for a step that should have worked on this host.
func failure(err error) error {
	return problem.Causef("cannot limit the GPU memory (%w)", err).Remedyf(`run "nvshim doctor", and look for NVRM messages in the kernel log`)
}

// container is the one that is starting.
type container struct {
	pid        int
	controller kernel.Controller
	place
	// own is the cgroup that takes the container's own limits.
	own      string
	warnings []string
}

func (c *container) limit(limiter nvml.Limiter, uuid string, terms Terms) error {
	found, err := limiter.GPU(uuid)
	switch {
	case err != nil:
		return failure(fmt.Errorf("%s: %w", uuid, err))
	case found.MIGEnabled:
		return grant.CannotLimitMemory(grant.InMIGMode(uuid))
	case !found.Persistent:
		return grant.CannotLimitMemory(grant.NotPersistent(uuid))
	}
	earlier, err := readRecord(c.container, uuid)
	if err != nil {
		return failure(err)
	}
	if earlier.Pid != c.pid {
		earlier.Terms = Terms{MemoryLimits: request.MemoryLimits{Hard: request.Unlimited}}
	}
	terms = terms.with(earlier.Terms)
	if err := grant.CheckSize(*terms.ownLimits(), uuid, found.MemoryBytes); err != nil {
		return grant.CannotLimitMemory(err)
	}

	g := gpu{found}
	planned := plan{container: terms.ownLimits()}
	if c.pod != "" && len(terms.Shares) > 0 {
		planned, err = c.planWithPod(g, uuid, terms, earlier.Terms)
		if err != nil {
			return err
		}
	}
	if err := c.carryOut(g, planned); err != nil {
		return failure(fmt.Errorf("%s: %w", uuid, err))
	}
	if err := (record{Pid: c.pid, Terms: terms}).write(c.container, uuid); err != nil {
		return failure(err)
	}
	return nil
}

// planWithPod also adds the warnings that the container's earlier hooks have not given.
func (c *container) planWithPod(g gpu, uuid string, terms, earlier Terms) (plan, error) {
	cgroups, listErr := c.otherContainers()
	others, err := holders(cgroups, uuid)
	if err := errors.Join(listErr, err); err != nil {
		return plan{}, failure(err)
	}
	planned, err := planInPod(c.controller, terms, others)
	if err != nil {
		return plan{}, grant.CannotLimitMemory(err)
	}
	if len(others) > 0 {
		// The driver refuses a limit below the present use, with an error that would not say so.
		if _, used, err := g.Get(c.pod); err == nil && used > planned.pod.Hard {
			return plan{}, grant.CannotLimitMemory(
				problem.Causef("the pod's other containers use %d MiB of %s, and this one would leave them %d MiB", used>>20, uuid, planned.pod.Hard>>20).
					Remedyf("have them free some memory, or lower this container's %s", request.MemoryLimitVariable))
		}
	}

	if len(terms.Shares) > len(earlier.Shares) {
		if warning := looseInPod(c.controller, uuid, append(others, terms)); warning != "" {
			c.warnings = append(c.warnings, warning)
		}
		// Another pod's damaged record must not stop this pod.
		elsewhere, _ := holders(c.containersOfOtherPods(), uuid)
		c.warnings = append(c.warnings, looseAcrossPods(terms, elsewhere)...)
	}
	if planned.container == nil && terms.Soft > earlier.Soft {
		c.warnings = append(c.warnings, fmt.Sprintf("ignoring %s on %s, because under the misc cgroup controller it would take the container out of its share: set %s below the share too",
			request.MemoryRequestVariable, uuid, request.MemoryLimitVariable))
	}
	return planned, nil
}

// carryOut sets the pod's limit first, so that the sum of the limits never exceeds the shares.
func (c *container) carryOut(g gpu, planned plan) error {
	if planned.pod != nil {
		if err := g.set(c.pod, *planned.pod); err != nil {
			return err
		}
	}
	switch parent := filepath.Dir(c.own); {
	case planned.container == nil:
		// A limit that somebody else has put on the container would replace the pod's.
		return g.verify(c.own, *planned.pod)
	case c.controller == kernel.DMem && planned.container.Soft > 0 && parent != cgroupRoot:
		return g.setBelow(parent, c.own, *planned.container)
	default:
		return g.set(c.own, *planned.container)
	}
}

// gpu reads back each limit that it sets.
type gpu struct {
	nvml.LimitedGPU
}

func (g gpu) set(cgroup string, limits request.MemoryLimits) error {
	if err := g.Set(cgroup, limits); err != nil {
		return err
	}
	return g.verify(cgroup, limits)
}

func (g gpu) verify(cgroup string, wanted request.MemoryLimits) error {
	actual, _, err := g.Get(cgroup)
	if err != nil {
		return err
	}
	// To NVML, a limit of the GPU's whole memory is the same as none.
	capped := func(l request.MemoryLimits) request.MemoryLimits {
		return request.MemoryLimits{Soft: min(l.Soft, g.MemoryBytes), Hard: min(l.Hard, g.MemoryBytes)}
	}
	if actual, wanted := capped(actual), capped(wanted); actual != wanted {
		return fmt.Errorf("the driver reports a soft limit of %d and a hard limit of %d bytes for %s, and not %d and %d",
			actual.Soft, actual.Hard, cgroup, wanted.Soft, wanted.Hard)
	}
	return nil
}

// setBelow is set for a soft limit under dmem. NVML adds that limit to each of the cgroup's
// ancestors, where it would stay after the container has gone. Giving the parent its earlier
// limits again takes the amount back from all of them.
func (g gpu) setBelow(parent, cgroup string, limits request.MemoryLimits) error {
	before, _, err := g.Get(parent)
	if err != nil {
		return err
	}
	if before.Soft > min(before.Hard, g.MemoryBytes) {
		// NVML accepts no such limit, so it is the sum of what earlier containers have left behind.
		before.Soft = 0
	}
	if err := g.Set(cgroup, limits); err != nil {
		return err
	}
	if err := g.set(parent, before); err != nil {
		return errors.Join(err, g.Set(cgroup, request.MemoryLimits{Hard: limits.Hard}))
	}
	return g.verify(cgroup, limits)
}
