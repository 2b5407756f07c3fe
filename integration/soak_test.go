//go:build integration && soak

package integration

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

// slack is how much a footprint's memory may grow.
type slack struct {
	heapKiB, residentKiB int
}

var (
	// The Go runtime never frees the records of the goroutines and threads that it once
	// needed, nor the tables of its heap.
	firstUse = slack{heapKiB: 512, residentKiB: 4608}
	// More of the same load needs no more of those. A leak of 7 bytes per exec would exceed this.
	// Resident memory needs more slack than the heap. It depends on how many pages the live
	// objects are scattered over, and moves by up to 0.7 MiB in either direction between loads.
	furtherUse = slack{heapKiB: 64, residentKiB: 1 << 10}
)

type footprint struct {
	heapKiB, residentKiB, goroutines, descriptors int
}

func (h *host) footprintOf(shim int) footprint {
	h.Helper()
	dumps := func() [][]string {
		return regexp.MustCompile(`goroutines=(\d+) heapKiB=(\d+) .*pid=`+strconv.Itoa(shim)+`\b`).FindAllStringSubmatch(h.containerdLog(), -1)
	}
	// The shim returns memory two seconds after its last call.
	time.Sleep(3 * time.Second)
	earlier := len(dumps())
	h.NoError(unix.Kill(shim, unix.SIGUSR1))
	h.eventually("the shim logs its stacks", func() bool { return len(dumps()) > earlier })
	// By now it has collected garbage at least once, and has the collector's own memory.
	f := footprint{residentKiB: node.StatusField(shim, "RssAnon"), descriptors: len(descriptors(shim))}
	f.goroutines, _ = strconv.Atoi(dumps()[earlier][1])
	f.heapKiB, _ = strconv.Atoi(dumps()[earlier][2])
	return f
}

// soak runs job count times, with atOnce of them running at a time. Afterwards the shim's
// footprint must be close to what it was, and the second half of the load must add almost nothing.
func (h *host) soak(shim, count, atOnce int, job func(name string) error) {
	h.Helper()
	start, began := h.footprintOf(shim), time.Now()
	h.inParallel(count/2, atOnce, func(i int) error { return job(fmt.Sprint("a", i)) })
	halfway := h.footprintOf(shim)
	h.inParallel(count/2, atOnce, func(i int) error { return job(fmt.Sprint("b", i)) })
	end := h.footprintOf(shim)
	h.Logf("%d in %s; the shim at the start %+v, halfway %+v, at the end %+v", count, time.Since(began).Round(time.Second), start, halfway, end)
	h.cameBack(start, end, firstUse)
	h.cameBack(halfway, end, furtherUse)
}

func (h *host) inParallel(count, atOnce int, job func(i int) error) {
	h.Helper()
	var jobs errgroup.Group
	jobs.SetLimit(atOnce)
	for i := range count {
		jobs.Go(func() error { return job(i) })
	}
	h.NoError(jobs.Wait())
}

func (h *host) cameBack(before, after footprint, allowed slack) {
	h.Helper()
	h.Equal(before.goroutines, after.goroutines)
	h.Equal(before.descriptors, after.descriptors)
	h.Less(after.heapKiB, before.heapKiB+allowed.heapKiB)
	h.Less(after.residentKiB, before.residentKiB+allowed.residentKiB)
}

// complete starts a process, deletes it when it has exited, and checks its results.
func (h *host) complete(p containerd.Process, output *buffer, expected string) error {
	exited, err := p.Wait(h.ctx)
	if err != nil {
		return err
	}
	if err := p.Start(h.ctx); err != nil {
		return err
	}
	status := (<-exited).ExitCode()
	if _, err := p.Delete(h.ctx); err != nil {
		return err
	}
	if status != 7 || output.String() != expected {
		return fmt.Errorf("%s exited with %d and printed %q", p.ID(), status, output)
	}
	return nil
}

// All lifecycles go through one pod's shim, where a leak would add up.
func TestSoakWithLifecycles(t *testing.T) {
	onGPUHost(t, func(h *host) {
		pause := h.start(task{id: "pause", spec: []oci.SpecOpts{inPod()}})
		h.soak(shimOf(pause), 1000, 30, func(id string) error {
			var output buffer
			created, err := h.tryCreate(h.ctx, task{id: id, script: "check open /dev/nvidia2; exit 7", spec: append(withGPUs("0"), inPod()), io: output.asOutput()})
			if err != nil {
				return err
			}
			return h.complete(created, &output, "/dev/nvidia2: allowed\n")
		})
	})
}

func TestSoakWithExecs(t *testing.T) {
	onGPUHost(t, func(h *host) {
		running := h.start(task{id: "c", spec: withGPUs("0")})
		h.soak(shimOf(running), 20_000, 8, func(id string) error {
			var output buffer
			p, err := running.Exec(h.ctx, id, shellProcess("echo "+id+"; exit 7"), output.asOutput())
			if err != nil {
				return err
			}
			return h.complete(p, &output, id+"\n")
		})
	})
}

func TestSoakWithManyContainersAtOnce(t *testing.T) {
	onGPUHost(t, func(h *host) {
		tasks := make([]containerd.Task, 250)
		h.inParallel(len(tasks), 30, func(i int) (err error) {
			if tasks[i], err = h.tryCreate(h.ctx, task{id: fmt.Sprint("c", i), spec: withGPUs(strconv.Itoa(i % 4))}); err != nil {
				return err
			}
			return tasks[i].Start(h.ctx)
		})
		before := h.footprintOf(shimOf(tasks[0]))
		memory := 0
		for i, running := range tasks {
			h.Contains(h.exec(running, "nvidia-smi"), simgpu.GPUs()[i%4].UUID)
			memory += node.StatusField(shimOf(running), "RssAnon")
		}
		after := h.footprintOf(shimOf(tasks[0]))
		h.Logf("%d running, %d KiB for each shim; the first before %+v, after %+v", len(tasks), memory/len(tasks), before, after)
		h.cameBack(before, after, firstUse)
	})
}
