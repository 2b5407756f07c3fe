//go:build integration

package integration

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
	"nvshim/internal/denial"
)

const (
	podA = "/kubepods/burstable/poda1-a1"
	podB = "/kubepods/podb2-b2"
)

// withShare adds the hook that a claim's CDI file has for a share of GPU 0.
func withShare(id string, mebibytes int) oci.SpecOpts {
	return withShareOf(0, id, mebibytes)
}

func withShareOf(index int, id string, mebibytes int) oci.SpecOpts {
	return withSpec(func(spec *specs.Spec) {
		spec.Hooks.CreateRuntime = append(spec.Hooks.CreateRuntime, limitHook(fmt.Sprintf("--share=%s,%d,%s", simgpu.GPUs()[index].UUID, mebibytes<<20, id)))
	})
}

// sharing describes a container under plain runc that has GPU 0 from a CDI file.
func sharing(pod string, opts ...oci.SpecOpts) task {
	id := nextExecID()
	return task{id: id, runtime: node.StockRuntime, spec: append([]oci.SpecOpts{cdiopts.WithCDIDevices("nvidia.com/gpu=0"), oci.WithCgroup(pod + "/" + id)}, opts...)}
}

// holding starts a container that keeps some of its GPU's memory.
func (h *host) holding(mebibytes int, t task) containerd.Task {
	h.Helper()
	var output buffer
	t.script, t.io = fmt.Sprintf("exec nvidia-smi allocate %d hold", mebibytes), output.asOutput()
	running := h.start(t)
	h.eventuallyPrints(&output, "MiB: allocated")
	return running
}

func (h *host) whyNot(t task) string {
	h.Helper()
	_, err := h.tryCreate(h.ctx, t)
	h.Error(err)
	return err.Error()
}

func (h *host) end(running containerd.Task) {
	h.Helper()
	_, err := running.Delete(h.ctx, containerd.WithProcessKill)
	h.NoError(err)
}

func TestContainersCannotExceedTheirShareTogether(t *testing.T) {
	onEachController(t, func(h *host, _ string) {
		share := withShare("x", 4096)
		h.holding(3000, sharing(podA, share))
		second := sharing(podA, asPod("default", "a"), share, share)
		second.runtime = node.Runtime
		h.hasLeft(h.start(second), 1096)
		h.Equal(simgpu.Limits{Hard: 4096}, h.limitsOf(0, podA))
		h.Equal(simgpu.Limits{Hard: 4096}, h.limitsOf(0, podA+"/"+second.id), "CUDA reports this as the GPU's size")
		h.Zero(h.limitsOf(1, podA))
		h.Zero(h.limitsOf(0, "/kubepods/burstable"))

		h.runCase("in the cgroups of systemd and crun", func() {
			const pod = "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podc3_c3.slice"
			share := withShare("y", 2048)
			h.holding(2000, sharing(pod, share, oci.WithCgroup(pod+"/crio-1.scope/container")))
			// Here crun has not passed the controller on to its own cgroup.
			h.NoError(simgpu.UndelegatedDepth.Set(5))
			h.hasLeft(h.start(sharing(pod, share, oci.WithCgroup(pod+"/crio-2.scope/container"))), 48)
		})
		h.runCase("outside a pod, only the container's own cgroup is limited", func() {
			h.hasLeft(h.start(sharing("/other", withShare("z", 1024), withShare("w", 512), withLimit(2048))), 1536)
			h.Zero(h.limitsOf(0, "/other"))
		})
		h.NotRegexp("shares? of GPU", h.containerdLog())
	})
}

func TestAPodsVariablesCanOnlyLowerItsShare(t *testing.T) {
	onEachController(t, func(h *host, controller string) {
		share := withShare("x", 4096)
		reversed := withSpec(func(spec *specs.Spec) { slices.Reverse(spec.Hooks.CreateRuntime) })
		// A prestart hook, such as the shim's, runs before all of a CDI file's.
		fromShim := withSpec(func(spec *specs.Spec) {
			spec.Hooks.Prestart = []specs.Hook{limitHook("--soft=0", fmt.Sprint("--hard=", 8192<<20), simgpu.GPUs()[0].UUID)} //nolint:staticcheck // The shim's hook is a prestart hook.
		})
		h.holding(1000, sharing(podA, share))
		for _, opts := range [][]oci.SpecOpts{
			{share, withLimit(8192)}, {share, withLimit(99999), reversed}, {share, withLimit(4096)}, {share, fromShim},
			{share, oci.WithEnv([]string{"NVIDIA_GPU_MEMORY_REQUEST=8192"})},
		} {
			running := h.start(sharing(podA, opts...))
			h.hasLeft(running, 3096)
			h.end(running)
		}
		h.Equal(controller == simgpu.Misc, strings.Contains(h.containerdLog(), "ignoring NVIDIA_GPU_MEMORY_REQUEST"))
		h.Zero(h.limitsOf(0, "/kubepods").Soft)

		for _, opts := range [][]oci.SpecOpts{{share, withLimit(2048)}, {share, withLimit(2048), reversed}} {
			lowered := h.holding(2000, sharing(podA, opts...))
			h.hasLeft(lowered, 48)
			last := h.start(sharing(podA, share))
			// Under misc, all of the lowered container's limit is reserved for it.
			h.hasLeft(last, map[string]int{simgpu.DMem: 1096, simgpu.Misc: 1048}[controller])
			h.end(lowered)
			h.end(last)
		}
		h.hasLeft(h.start(sharing(podA, share)), 3096)

		if controller == simgpu.Misc {
			h.Contains(h.whyNot(sharing(podA, share, withLimit(4000))), "other containers use 1000 MiB of "+simgpu.GPUs()[0].UUID+", and this one would leave them 96 MiB")
			h.start(sharing(podA, share, withLimit(3000)))
			h.Contains(h.whyNot(sharing(podA, share, withLimit(3000))), "would reserve 6000 MiB of its share of 4096 MiB")
		}
	})
}

func TestAShareThatNoCgroupBoundsIsReported(t *testing.T) {
	onLimitingHost(t, simgpu.Misc, func(h *host) {
		reported := func() string {
			denials, err := denial.Host.Take(10)
			h.NoError(err)
			var lines []string
			for _, d := range denials {
				lines = append(lines, fmt.Sprint(d.Reason, " ", d.Pod, " ", d.Messages))
			}
			return strings.Join(lines, "\n")
		}
		h.Empty(reported())
		x, y := withShare("x", 4096), withShare("y", 2048)
		first := h.start(sharing(podA, asPod("default", "a"), x))
		h.Empty(reported())

		h.hasLeft(h.start(sharing(podB, asPod("default", "b"), x, withLimit(8192))), 4096)
		h.Regexp(`^GPUShareLoose b \[another pod has the same share of GPU-\S+, and each pod can use all of its 4096 MiB[^\n]*$`, reported())
		h.eventuallyLogged("another pod has the same share")
		h.Equal(1, strings.Count(h.containerdLog(), "another pod has the same share"))

		h.hasLeft(h.start(sharing(podA, asPod("default", "a"), y)), 6144)
		h.Contains(reported(), "2 different shares of "+simgpu.GPUs()[0].UUID+", and only their sum of 6144 MiB is enforced")

		// The share of a container that has ended, such as an init container, no longer counts.
		h.NoError(first.Kill(h.ctx, 9))
		h.wait(first)
		h.hasLeft(h.start(sharing(podA, asPod("default", "a"), y)), 2048)
		h.Empty(reported())
	})
}

func TestSharesAddUpWhenContainersStartAtOnce(t *testing.T) {
	onLimitingHost(t, simgpu.DMem, func(h *host) {
		var group sync.WaitGroup
		errs := make([]error, 6)
		for i := range errs {
			t := sharing(podA, withShare(fmt.Sprint(i), 1024), oci.WithEnv([]string{"NVIDIA_GPU_MEMORY_REQUEST=512"}))
			group.Go(func() { _, errs[i] = h.tryCreate(h.ctx, t) })
		}
		group.Wait()
		h.NoError(errors.Join(errs...))
		h.Equal(simgpu.Limits{Hard: 6144}, h.limitsOf(0, podA))
		h.Zero(h.limitsOf(0, "/kubepods"))
	})
}

func TestAShareThatCannotHoldFailsTheStart(t *testing.T) {
	onLimitingHost(t, simgpu.Misc, func(h *host) {
		share := withShare("x", 4096)
		h.Contains(h.whyNot(sharing(podA, withShare("x", 20000))), "has 16384 MiB, less than 20000")
		h.Contains(h.whyNot(sharing(podA, withShare("", 1))), "is not a share")
		for _, c := range []struct {
			fault  simgpu.Fault
			value  int
			reason string
		}{
			{simgpu.NotPersistent, 0, "is not in persistence mode"},
			{simgpu.UndelegatedDepth, 4, "lacks the misc controller"},
			{simgpu.IgnoresLimits, 0, "read the limit of " + cgroupRoot + podA + ": Not Supported"},
			{simgpu.LostGPU, 0, "GPU is lost"},
		} {
			h.NoError(c.fault.Set(c.value))
			h.Contains(h.whyNot(sharing(podA, share)), c.reason)
			h.NoError(c.fault.Clear())
		}

		// Under misc, a limit that somebody else has put on the container's cgroup would replace the pod's.
		h.NoError(os.MkdirAll(cgroupRoot+podA+"/taken", 0o755))
		h.must("nvidia-smi", "memory-limits", "--set", "-n", cgroupRoot+podA+"/taken", "--soft-limit", "0", "--hard-limit", "8192", "-i", "0")
		h.Contains(h.whyNot(sharing(podA, share, oci.WithCgroup(podA+"/taken"))), "a hard limit of 8589934592 bytes")

		h.NoError(simgpu.Partition(0, slice4g))
		h.Contains(h.whyNot(sharing(podA, share)), "is in MIG mode")
		h.NoError(simgpu.InstallDriver(simgpu.Version, simgpu.LibraryDir(), "nvmlDeviceGetMemoryLimits_v1"))
		h.Contains(h.whyNot(sharing(podA, share)), "the NVIDIA driver has no memory limits")
	})
}
