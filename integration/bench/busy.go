package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/containerd/cgroups/v3"
	containerd "github.com/containerd/containerd/v2/client"
	"golang.org/x/sync/errgroup"

	"nvshim/integration/internal/sandbox"
)

// neighbours is the number of idle containers on the busy host. kubelet allows 110
// pods by default.
const neighbours = 100

// busy measures starts on a host that is full of containers, under two loads.
//
// On a quiet host, the first move of a process into a cgroup waits for an RCU grace
// period, and this shim gains time by starting that wait early. There is no such
// wait while other processes keep being moved. The second load shows that effect
// alone, without the competition for CPUs that the first load adds.
func (h *host) busy() error {
	jobs := withOneGPU(mediumImage, everyKind...)
	if err := h.verify(jobs...); err != nil {
		return err
	}
	// These containers end with the sandbox.
	for range neighbours {
		if _, err := h.launch(job{kind: stock, libraries: mediumImage}); err != nil {
			return err
		}
	}
	fmt.Printf("%d idle containers run throughout this part.\n", neighbours)

	// The loops need no lock for h.images, because their image is already imported.
	startAndStopOne := func() error {
		c, err := h.launch(job{kind: stock, libraries: mediumImage})
		if err != nil {
			return err
		}
		return errors.Join(c.stop(), c.Delete(c.ctx, containerd.WithSnapshotCleanup))
	}
	rate, err := underLoad(runtime.NumCPU(), startAndStopOne, func() error {
		return h.compareStarts("While other containers start and stop", jobs)
	})
	if err != nil {
		return err
	}
	fmt.Printf("\nMeanwhile %d loops started and stopped %.1f other containers per second between them.\n", runtime.NumCPU(), rate)

	rate, err = underLoad(1, moveToOwnCgroup, func() error {
		return h.compareStarts("While a process keeps changing cgroups", withOneGPU(mediumImage, bothShims...))
	})
	if err != nil {
		return err
	}
	fmt.Printf("\nMeanwhile a process was moved into a cgroup %.0f times per second.\n", rate)
	return nil
}

// underLoad runs measure while several goroutines each call step in a loop. It
// returns how many steps they completed per second.
func underLoad(loops int, step, measure func() error) (float64, error) {
	ctx, stop := context.WithCancel(context.Background())
	var steps atomic.Int64
	var load errgroup.Group
	for range loops {
		load.Go(func() error {
			for ctx.Err() == nil {
				if err := step(); err != nil {
					return fmt.Errorf("background load: %w", err)
				}
				steps.Add(1)
			}
			return nil
		})
	}
	elapsed, err := timed(measure)
	rate := float64(steps.Load()) / elapsed.Seconds()
	stop()
	return rate, errors.Join(err, load.Wait())
}

// moveToOwnCgroup moves this process into the cgroup that it is already in, and
// pauses for less than an RCU grace period. That takes almost no CPU time.
func moveToOwnCgroup() error {
	defer time.Sleep(2 * time.Millisecond)
	own := "pids"
	if cgroups.Mode() == cgroups.Unified {
		own = sandbox.InitCgroup
	}
	return os.WriteFile(filepath.Join("/sys/fs/cgroup", own, "cgroup.procs"), []byte("0"), 0)
}
