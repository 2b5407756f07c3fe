package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

const viewsDir = "/var/lib/containerd-shim-nvidia"

// lifecycle holds the samples of one job.
type lifecycle struct {
	start, stop samples
}

// interleave calls sample for each job once per round, in a new random order each
// round, so that a change in the machine's load affects all jobs alike. The slow
// kinds run only in every second round, because they would take most of the time.
func interleave(rounds int, jobs []job, sample func(job) error) error {
	for round := range rounds {
		for _, i := range rand.Perm(len(jobs)) {
			if jobs[i].slow() && round%2 == 1 {
				continue
			}
			if err := sample(jobs[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// lifecycles times the start and the stop of each job. If beforeStart is not nil,
// it runs before each start and is not timed.
func (h *host) lifecycles(rounds int, beforeStart func(job) error, jobs []job) (map[job]*lifecycle, error) {
	results := map[job]*lifecycle{}
	for _, j := range jobs {
		results[j] = &lifecycle{}
	}
	return results, interleave(rounds, jobs, func(j job) error {
		c, err := h.prepare(j, idle...)
		if err == nil && beforeStart != nil {
			err = beforeStart(j)
		}
		if err != nil {
			return err
		}
		if err := results[j].start.time(c.start); err != nil {
			return err
		}
		if err := j.checkFiles(c.task.Pid()); err != nil {
			return err
		}
		time.Sleep(beforeStop)
		return errors.Join(results[j].stop.time(c.stop), c.remove())
	})
}

// startAndStop measures every kind with every size of image, and draws the chart.
func (h *host) startAndStop() error {
	sizes := []int{smallImage, mediumImage, largeImage}
	var jobs []job
	for _, size := range sizes {
		jobs = append(jobs, withOneGPU(size, everyKind...)...)
	}
	if err := h.verify(jobs...); err != nil {
		return err
	}
	results, err := h.lifecycles(h.rounds, nil, jobs)
	if err != nil {
		return err
	}
	of := func(k kind, size int) *lifecycle { return results[job{k, size, firstGPU}] }

	header("Milliseconds", "Start, 100 libraries", "1,000 libraries", "10,000 libraries", "Stop")
	var bars []bar
	for _, k := range everyKind {
		cells := []string{k.name}
		for _, size := range sizes {
			cells = append(cells, of(k, size).start.versus(of(stock, size).start))
		}
		row(append(cells, of(k, smallImage).stop.versus(of(stock, smallImage).stop))...)
		bars = append(bars, bar{label: k.name, samples: of(k, mediumImage).start, ours: k.runtime == ours.runtime})
	}
	cells := []string{gpuCostTitle}
	for _, size := range sizes {
		cells = append(cells, of(ours, size).start.over(of(oursPlain, size).start))
	}
	row(append(cells, "")...)
	fmt.Print(chartMark, drawChart("Start with 1,000 libraries, in ms: median and p90 (simulated NVML)", bars))
	return nil
}

// compareStarts prints a table of the start and stop of jobs that have been
// verified. The jobs must have the medium image, and include the kinds in bothShims.
func (h *host) compareStarts(title string, jobs []job) error {
	results, err := h.lifecycles(h.rounds, nil, jobs)
	if err != nil {
		return err
	}
	of := func(k kind) *lifecycle { return results[job{k, mediumImage, firstGPU}] }
	header(title, "Start with 1,000 libraries, ms", "Stop, ms")
	for _, j := range jobs {
		row(j.name, of(j.kind).start.versus(of(stock).start), of(j.kind).stop.versus(of(stock).stop))
	}
	row(gpuCostTitle, of(ours).start.over(of(oursPlain).start), "")
	return nil
}

// onCgroupV2 repeats the main figures, in a sandbox that has only cgroup v2.
func (h *host) onCgroupV2() error {
	jobs := withOneGPU(mediumImage, everyKind...)
	if err := h.verify(jobs...); err != nil {
		return err
	}
	if err := h.compareStarts("cgroup v2", jobs); err != nil {
		return err
	}
	containers, err := h.launchMemorySamples(bothShims)
	if err != nil {
		return err
	}
	resident := residentAtRest(containers)
	header("cgroup v2", "RssAnon of the shim, KiB")
	for _, k := range bothShims {
		row(k.name, resident[k].versus(resident[stock]))
	}
	return nil
}

// variants measures the starts that take a slower path than the usual one.
func (h *host) variants() error {
	header("Milliseconds", "Start")
	variant := func(title string, rounds int, beforeStart func(job) error, devices string, kinds ...kind) error {
		baseline := job{stock, smallImage, devices}
		jobs := []job{baseline}
		for _, k := range kinds {
			jobs = append(jobs, job{k, smallImage, devices})
		}
		if err := h.verify(jobs...); err != nil {
			return err
		}
		results, err := h.lifecycles(rounds, beforeStart, jobs)
		if err != nil {
			return err
		}
		for _, j := range jobs[1:] {
			row(j.name+", "+title, results[j].start.versus(results[baseline].start))
		}
		return nil
	}
	if err := variant("8 GPUs", h.rounds, nil, allGPUs, stockCDI, toolkit, ours); err != nil {
		return err
	}
	err := withProc(func() error {
		return variant("with /proc/driver/nvidia to mask and cover", h.rounds, nil, firstGPU, ours)
	})
	if err != nil {
		return err
	}
	rebootForOurs := func(j job) error {
		if j.kind != ours {
			return nil
		}
		return reboot()
	}
	if err := variant("first start after boot", h.rounds/3, rebootForOurs, firstGPU, ours); err != nil {
		return err
	}
	// The shim cannot keep a view of the driver on a noexec filesystem.
	if err := sandbox.Mount("tmpfs", viewsDir, "tmpfs", unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	return errors.Join(variant("one mount per file", h.rounds, nil, firstGPU, ours), unix.Unmount(viewsDir, 0))
}

// reboot removes what a reboot would: the device nodes, the cached inventory and
// the optional modules. The view of the driver is on disk, so it stays.
func reboot() error {
	nodes, err := filepath.Glob("/dev/nvidia*")
	for _, path := range append(nodes, "/dev/char", "/run/containerd-shim-nvidia", "/sys/module/nvidia_modeset") {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return errors.Join(err, simgpu.LoadModule(simgpu.Version))
}

// burst starts many containers at once, with no cached inventory and a slow NVML.
func (h *host) burst() error {
	const size = 30
	header("30 starts at once, NVML taking 2 s to start", "Seconds", "NVML starts")
	jobs := withOneGPU(smallImage, stock, stockCDI, toolkit, ours)
	err := errors.Join(h.verify(jobs...), simgpu.InitDelay.Set(2000), os.RemoveAll("/run/containerd-shim-nvidia"))
	if err != nil {
		return err
	}
	for _, j := range jobs {
		containers, errs := make([]*container, size), make([]error, size)
		for i := range containers {
			containers[i], err = h.prepare(j, idle...)
			if err != nil {
				return err
			}
		}
		inits := simgpu.Inits()
		elapsed, err := timed(func() error {
			var starts sync.WaitGroup
			for i, c := range containers {
				starts.Go(func() { errs[i] = c.start() })
			}
			starts.Wait()
			return errors.Join(errs...)
		})
		for i := 0; i < size && err == nil; i++ {
			err = errors.Join(j.checkFiles(containers[i].task.Pid()), containers[i].stop(), containers[i].remove())
		}
		if err != nil {
			return err
		}
		row(j.name, fmt.Sprintf("%.1f", elapsed.Seconds()), fmt.Sprint(simgpu.Inits()-inits))
	}
	return simgpu.InitDelay.Clear()
}
