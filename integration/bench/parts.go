package main

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

const viewsDir = "/var/lib/containerd-shim-nvidia"

type lifecycle struct {
	start, stop samples
}

// lifecycles runs each job once a round, in a new order each time, so that the
// machine's moods fall on all alike.
func (h *host) lifecycles(rounds int, before func(job) error, jobs ...job) (map[job]*lifecycle, error) {
	results := map[job]*lifecycle{}
	for _, j := range jobs {
		results[j] = &lifecycle{}
		if err := h.verify(j); err != nil {
			return nil, err
		}
	}
	for range rounds {
		for _, i := range rand.Perm(len(jobs)) {
			c, err := h.prepare(jobs[i], "sleep", "1000")
			if err := errors.Join(err, before(jobs[i])); err != nil {
				return nil, err
			}
			start, err := timed(func() error { return c.start(io.Discard) })
			if err != nil {
				return nil, err
			}
			time.Sleep(10 * time.Millisecond)
			stop, err := timed(c.stop)
			if err := errors.Join(err, c.remove()); err != nil {
				return nil, err
			}
			results[jobs[i]].start.addTime(start)
			results[jobs[i]].stop.addTime(stop)
		}
	}
	return results, nil
}

func nothing(job) error { return nil }

func (h *host) startAndStop() error {
	var jobs []job
	for _, k := range everyKind {
		for _, size := range imageSizes {
			jobs = append(jobs, job{k, size, "0"})
		}
	}
	results, err := h.lifecycles(h.rounds, nothing, jobs...)
	if err != nil {
		return err
	}
	header("Milliseconds", "Start, 100 libraries", "1,000 libraries", "10,000 libraries", "Stop")
	var bars []bar
	for _, k := range everyKind {
		cells := []string{k.name}
		for _, size := range imageSizes {
			cells = append(cells, results[job{k, size, "0"}].start.versus(results[job{stock, size, "0"}].start))
		}
		row(append(cells, results[job{k, 100, "0"}].stop.versus(results[job{stock, 100, "0"}].stop))...)
		bars = append(bars, bar{label: k.name, samples: results[job{k, 1000, "0"}].start, ours: k.runtime == ours.runtime})
	}
	h.chart = drawChart("Start with 1,000 libraries, in ms: median and p90 (simulated NVML)", bars)
	return nil
}

func (h *host) variants() error {
	header("Milliseconds", "Start")
	variant := func(title string, rounds int, before func(job) error, devices string, kinds ...kind) error {
		jobs := []job{{stock, 100, devices}}
		for _, k := range kinds {
			jobs = append(jobs, job{k, 100, devices})
		}
		results, err := h.lifecycles(rounds, before, jobs...)
		for i := 1; i < len(jobs) && err == nil; i++ {
			row(jobs[i].name+", "+title, results[jobs[i]].start.versus(results[jobs[0]].start))
		}
		return err
	}
	if err := variant("8 GPUs", h.rounds, nothing, "all", stockCDI, toolkit, ours); err != nil {
		return err
	}
	err := h.withProc(func() error {
		return variant("with /proc/driver/nvidia to mask and cover", h.rounds, nothing, "0", ours)
	})
	if err != nil {
		return err
	}
	err = variant("first start after boot", h.rounds/3, func(j job) error {
		if j.kind != ours {
			return nil
		}
		return reboot()
	}, "0", ours)
	if err != nil {
		return err
	}
	if err := sandbox.Mount("tmpfs", viewsDir, "tmpfs", unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	return errors.Join(variant("one mount per file", h.rounds, nothing, "0", ours), unix.Unmount(viewsDir, 0))
}

// reboot leaves what a disk would keep: the view.
func reboot() error {
	nodes, err := filepath.Glob("/dev/nvidia*")
	for _, path := range append(nodes, "/dev/char", "/run/containerd-shim-nvidia", "/sys/module/nvidia_modeset") {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return errors.Join(err, simgpu.LoadModule(simgpu.Version))
}

func (h *host) burst() error {
	const size = 30
	header("30 starts at once, NVML taking 2 s to start", "Seconds", "NVML starts")
	if err := errors.Join(h.verify(job{ours, 100, "0"}), simgpu.InitDelay.Set(2000), os.RemoveAll("/run/containerd-shim-nvidia")); err != nil {
		return err
	}
	for _, k := range []kind{stock, stockCDI, toolkit, ours} {
		containers, errs := make([]*container, size), make([]error, size)
		for i := range containers {
			if containers[i], errs[i] = h.prepare(job{k, 100, "0"}, "sleep", "1000"); errs[i] != nil {
				return errs[i]
			}
		}
		inits := simgpu.Inits()
		elapsed, err := timed(func() error {
			var starts sync.WaitGroup
			for i, c := range containers {
				starts.Go(func() { errs[i] = c.start(io.Discard) })
			}
			starts.Wait()
			return errors.Join(errs...)
		})
		for i := 0; i < size && err == nil; i++ {
			err = errors.Join(containers[i].stop(), containers[i].remove())
		}
		if err != nil {
			return err
		}
		row(k.name, fmt.Sprintf("%.1f", elapsed.Seconds()), fmt.Sprint(simgpu.Inits()-inits))
	}
	return simgpu.InitDelay.Clear()
}

// counter is where a client would put the output.
type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

// exec returns how long it took, from Exec to Delete. The command must print the
// given number of bytes.
func (c *container) exec(bytes counter, command ...string) (time.Duration, error) {
	var output counter
	elapsed, err := timed(func() error {
		p, err := c.task.Exec(c.ctx, fmt.Sprint("e", c.count.Add(1)), &specs.Process{Args: command, Cwd: "/", Env: []string{"PATH=/usr/bin"}},
			cio.NewCreator(cio.WithStreams(nil, &output, io.Discard)))
		if err == nil {
			err = p.Start(c.ctx)
		}
		if err != nil {
			return err
		}
		return c.finish(p, 0)
	})
	if err == nil && output != bytes {
		err = fmt.Errorf("%s printed %d bytes, not %d", command[0], output, bytes)
	}
	return elapsed, err
}

func (h *host) execAndPipe() error {
	const gibibyte = 1 << 30
	kinds := []kind{stock, ours}
	containers, latency, piping := make([]*container, len(kinds)), make([]samples, len(kinds)), make([]samples, len(kinds))
	for i, k := range kinds {
		var err error
		if containers[i], err = h.prepare(job{k, 100, "0"}, "sleep", "1000"); err == nil {
			err = containers[i].start(io.Discard)
		}
		if err != nil {
			return err
		}
	}
	for round := range 5 * h.rounds {
		for _, i := range rand.Perm(len(kinds)) {
			elapsed, err := containers[i].exec(0, "true")
			latency[i].addTime(elapsed)
			if round%20 == 0 && err == nil {
				elapsed, err = containers[i].exec(gibibyte, "head", "-c", fmt.Sprint(gibibyte), "/dev/zero")
				piping[i].addTime(elapsed)
			}
			if err != nil {
				return err
			}
		}
	}
	header("Milliseconds", "Exec", "1 GiB through stdout")
	for i, k := range kinds {
		row(k.name, latency[i].versus(latency[0]), piping[i].versus(piping[0]))
		if err := errors.Join(containers[i].stop(), containers[i].remove()); err != nil {
			return err
		}
	}
	return nil
}

func (h *host) memory() error {
	var containers []*container
	for i := range 5 * len(everyKind) {
		c, err := h.prepare(job{everyKind[i%len(everyKind)], 100, "0"}, "sleep", "1000")
		if err == nil {
			err = c.start(io.Discard)
		}
		if err != nil {
			return err
		}
		containers = append(containers, c)
	}
	fresh := residentAtRest(containers)
	for _, c := range containers {
		// The toolkit's runtime would take minutes over these, and its shim is the stock one.
		for i := 0; i < 40 && c.binary == "" && !c.cdi; i++ {
			if _, err := c.exec(0, "true"); err != nil {
				return err
			}
		}
	}
	used := residentAtRest(containers)
	header("KiB", "RssAnon of the shim", "After 40 execs")
	for _, k := range everyKind {
		afterExecs := ""
		if k.binary == "" && !k.cdi {
			afterExecs = used[k].versus(used[stock])
		}
		row(k.name, fresh[k].versus(fresh[stock]), afterExecs)
	}
	for _, c := range containers {
		if err := errors.Join(c.stop(), c.remove()); err != nil {
			return err
		}
	}
	return nil
}

// residentAtRest waits out the stock shim, which frees memory every 30 seconds.
func residentAtRest(containers []*container) map[kind]samples {
	time.Sleep(35 * time.Second)
	resident := map[kind]samples{}
	for _, c := range containers {
		resident[c.kind] = append(resident[c.kind], float64(node.StatusField(node.StatusField(int(c.task.Pid()), "PPid"), "RssAnon")))
	}
	return resident
}
