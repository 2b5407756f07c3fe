package main

import (
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
)

// job is one container to run.
type job struct {
	kind
	libraries int
	// devices is firstGPU or allGPUs. A kind without a GPU ignores it.
	devices string
}

// These names are valid both in NVIDIA_VISIBLE_DEVICES and in NVIDIA's CDI file.
const (
	firstGPU = "0"
	allGPUs  = "all"
)

// withOneGPU returns a job for each kind. Those with a GPU ask for the first one.
func withOneGPU(libraries int, kinds ...kind) []job {
	var jobs []job
	for _, k := range kinds {
		jobs = append(jobs, job{k, libraries, firstGPU})
	}
	return jobs
}

// container is a container in containerd, with its snapshot and spec. Its task is
// nil until it has been started.
type container struct {
	*host
	containerd.Container
	job
	task containerd.Task
}

// prepare creates the container, which is not part of the timed start.
func (h *host) prepare(j job, command ...string) (*container, error) {
	rootImage, err := h.image(j.libraries)
	if err != nil {
		return nil, err
	}
	id := fmt.Sprint("c", h.count.Add(1))
	spec := []oci.SpecOpts{oci.WithImageConfig(rootImage), oci.WithProcessArgs(command...)}
	if j.cdi {
		spec = append(spec, cdiopts.WithCDIDevices("nvidia.com/gpu="+j.devices))
	} else if j.gpu {
		spec = append(spec, oci.WithEnv([]string{"NVIDIA_VISIBLE_DEVICES=" + j.devices}))
	}
	created, err := h.client.NewContainer(h.ctx, id, containerd.WithNewSnapshot(id, rootImage), containerd.WithNewSpec(spec...),
		containerd.WithRuntime(j.runtime, &runcoptions.Options{BinaryName: j.binary}))
	return &container{host: h, Container: created, job: j}, err
}

func timed(work func() error) (time.Duration, error) {
	begun := time.Now()
	err := work()
	return time.Since(begun), err
}

func (c *container) start() error {
	return c.startWithOutput(io.Discard)
}

func (c *container) startWithOutput(stdout io.Writer) (err error) {
	c.task, err = c.NewTask(c.ctx, cio.NewCreator(cio.WithStreams(nil, stdout, io.Discard)))
	if err != nil {
		return err
	}
	return c.task.Start(c.ctx)
}

// finish waits for a process, which must end with the given status, and deletes it.
func (h *host) finish(p containerd.Process, expected uint32) error {
	exited, err := p.Wait(h.ctx)
	if err != nil {
		return err
	}
	exit := <-exited
	if exit.ExitCode() != expected {
		return errors.Join(fmt.Errorf("%s ended with status %d", p.ID(), exit.ExitCode()), exit.Error())
	}
	_, err = p.Delete(h.ctx)
	return err
}

func (c *container) stop() error {
	if err := c.task.Kill(c.ctx, syscall.SIGKILL); err != nil {
		return err
	}
	return c.finish(c.task, 128+uint32(syscall.SIGKILL))
}

const (
	// beforeStop is the pause between a start and a stop, in which the start's last
	// events are delivered.
	beforeStop = 10 * time.Millisecond
	// settle is the pause after a sample. It lets containerd finish its own clean-up,
	// which would otherwise slow the next sample down.
	settle = 30 * time.Millisecond
)

func (c *container) remove() error {
	defer time.Sleep(settle)
	return c.Delete(c.ctx, containerd.WithSnapshotCleanup)
}

// idle is the command of a container that only has to stay running.
var idle = []string{"sleep", "100000"}

// launch prepares, starts and checks an idle container.
func (h *host) launch(j job) (*container, error) {
	c, err := h.prepare(j, idle...)
	if err != nil {
		return nil, err
	}
	if err := c.start(); err != nil {
		return nil, err
	}
	return c, j.checkFiles(c.task.Pid())
}
