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

	"nvshim/integration/internal/simgpu"
)

// memorySlack is what the Go runtime may keep after load: the stacks of the threads
// that it started and never ends, and its heap's bookkeeping. A leak of 150 bytes
// per exec would exceed it.
const memorySlack = 3 << 10 // KiB

type footprint struct {
	memoryKiB, goroutines, descriptors int
}

func (h *host) footprintOf(shim int) footprint {
	h.Helper()
	dumps := func() [][]string {
		return regexp.MustCompile(`goroutines=(\d+) .*pid=`+strconv.Itoa(shim)+`\b`).FindAllStringSubmatch(h.containerdLog(), -1)
	}
	// The shim returns memory two seconds after its last call.
	time.Sleep(3 * time.Second)
	f := footprint{memoryKiB: statusField(shim, "RssAnon"), descriptors: len(descriptors(shim))}
	earlier := len(dumps())
	h.NoError(unix.Kill(shim, unix.SIGUSR1))
	h.eventually("the shim logs its stacks", func() bool { return len(dumps()) > earlier })
	f.goroutines, _ = strconv.Atoi(dumps()[earlier][1])
	return f
}

// soak runs job count times, so many at once, and checks that the shim is left as
// it was after a first round of that width.
func (h *host) soak(shim, count, atOnce int, job func(name string) error) {
	h.Helper()
	run := func(prefix string, count int) {
		var jobs errgroup.Group
		jobs.SetLimit(atOnce)
		for i := range count {
			jobs.Go(func() error { return job(fmt.Sprint(prefix, i)) })
		}
		h.NoError(jobs.Wait())
	}
	fresh := h.footprintOf(shim)
	run("warm", atOnce)
	warm := h.footprintOf(shim)
	began := time.Now()
	run("load", count)
	took := time.Since(began).Round(time.Second)
	after := h.footprintOf(shim)

	h.Logf("%d in %s; the shim when fresh %+v, after %d %+v, at the end %+v", count, took, fresh, atOnce, warm, after)
	h.Equal(fresh.goroutines, after.goroutines)
	h.Equal(fresh.descriptors, after.descriptors)
	h.Less(after.memoryKiB, warm.memoryKiB+memorySlack)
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

func TestSoakWithLifecycles(t *testing.T) {
	for name, grouping := range map[string][]oci.SpecOpts{"one shim for all": {inPod()}, "a shim each": nil} {
		t.Run(name, func(t *testing.T) {
			onGPUHost(t, func(h *host) {
				pause := h.start(task{id: "pause", spec: []oci.SpecOpts{inPod()}})
				h.soak(shimOf(pause), 1000, 30, func(id string) error {
					var output buffer
					created, err := h.tryCreate(h.ctx, task{id: id, script: "check open /dev/nvidia2; exit 7", spec: append(withGPUs("0"), grouping...), io: output.asOutput()})
					if err != nil {
						return err
					}
					return h.complete(created, &output, "/dev/nvidia2: allowed\n")
				})
				h.Equal(1, simgpu.Inits())
			})
		})
	}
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
		var starts errgroup.Group
		starts.SetLimit(30)
		for i := range tasks {
			starts.Go(func() (err error) {
				if tasks[i], err = h.tryCreate(h.ctx, task{id: fmt.Sprint("c", i), spec: withGPUs(strconv.Itoa(i % 4))}); err != nil {
					return err
				}
				return tasks[i].Start(h.ctx)
			})
		}
		h.NoError(starts.Wait())
		memory := 0
		for i, running := range tasks {
			h.Contains(h.exec(running, "nvidia-smi"), simgpu.GPUs()[i%4].UUID)
			memory += statusField(shimOf(running), "RssAnon")
		}
		h.Logf("%d running, %d KiB for each shim", len(tasks), memory/len(tasks))
	})
}
