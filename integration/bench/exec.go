package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// counter counts the bytes of a process's output, and discards them.
type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

// exec runs a command in the container, and returns the time from Exec to Delete.
// The command must print the given number of bytes.
func (c *container) exec(bytes counter, command ...string) (time.Duration, error) {
	var output counter
	elapsed, err := timed(func() error {
		process := &specs.Process{Args: command, Cwd: "/", Env: []string{"PATH=/usr/bin"}}
		streams := cio.NewCreator(cio.WithStreams(nil, &output, io.Discard))
		p, err := c.task.Exec(c.ctx, fmt.Sprint("e", c.count.Add(1)), process, streams)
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

// execAndPipe measures a short exec, and an exec that floods its standard output.
func (h *host) execAndPipe() error {
	const gibibyte = 1 << 30
	kinds := []kind{stock, ours}
	containers := make([]*container, len(kinds))
	latency, piping := make([]samples, len(kinds)), make([]samples, len(kinds))
	for i, k := range kinds {
		var err error
		containers[i], err = h.launch(job{k, smallImage, firstGPU})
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
	}
	return nil
}
