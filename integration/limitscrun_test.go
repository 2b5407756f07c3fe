//go:build integration && engines

package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/simgpu"
)

func TestEngineCrunHoldsContainersToTheirMemoryLimits(t *testing.T) {
	// On cgroup v2, crun's device rules need eBPF and a higher limit on locked memory, which not every
	// build and machine has. Only a container from a CDI file can do without those rules. The other
	// routes run in make test-crun-cgroup2.
	withoutRules := withSpec(func(spec *specs.Spec) { spec.Linux.Resources = nil })
	onCrunHostWith(t, true, func(h *host, cruns []string) {
		h.NoError(simgpu.SetControllers(simgpu.Misc))
		h.generateCDI(cdiFile)
		// A process is in one hierarchy alone only if the machine itself has just cgroup v2.
		hasRules := strings.HasPrefix(h.read("/proc/self/cgroup"), "0::")
		h.onEachRoute(cruns, func(r route) {
			if !r.cdi && !hasRules {
				h.Skip("crun may be unable to load device rules here")
			}
			defer h.removeContainers()
			container := func(opts ...oci.SpecOpts) task {
				t := r.task()
				t.spec = append(t.spec, opts...)
				if !hasRules {
					t.spec = append(t.spec, withoutRules)
				}
				return t
			}
			h.hasLeft(h.start(container(withLimit(512))), 512)
			if r.cdi {
				share := withShareOf(1, "x", 4096)
				h.holding(3000, container(share, oci.WithCgroup(podA+"/first")))
				h.hasLeft(h.start(container(share, oci.WithCgroup(podA+"/second"))), 1096)
			}

			h.NoError(simgpu.NotPersistent.Set(1))
			defer func() { h.NoError(simgpu.NotPersistent.Clear()) }()
			h.Contains(h.whyNot(container(withLimit(512))), fmt.Sprintf("OCI runtime create failed: %s, because %s is not in persistence mode", cannotLimit, simgpu.GPUs()[1].UUID))
		})
	})
}
