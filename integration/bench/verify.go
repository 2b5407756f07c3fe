package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"nvshim/integration/internal/simgpu"
)

// The checks in this file ensure that no kind looks fast because it fails to do
// its work. None of them is timed.

// useGPUs is a command that loads the CUDA library and lists the GPUs that NVML
// can open. It always succeeds, and checkOutput judges what it prints.
var useGPUs = []string{"sh", "-c", "exec 2>&1; check load libcuda.so.1; nvidia-smi; true"}

// verify runs useGPUs once for each job.
func (h *host) verify(jobs ...job) error {
	for _, j := range jobs {
		var output bytes.Buffer
		c, err := h.prepare(j, useGPUs...)
		if err == nil {
			err = withProc(func() error { return c.startWithOutput(&output) })
		}
		if err == nil {
			err = errors.Join(h.finish(c.task, 0), c.remove())
		}
		if err == nil {
			err = j.checkOutput(output.String())
		}
		if err != nil {
			return fmt.Errorf("%s: %w", j.name, err)
		}
	}
	return nil
}

// checkOutput fails unless the output of useGPUs shows the job's GPUs and no
// others, and shows the driver only if the job has a GPU.
func (j job) checkOutput(output string) error {
	loaded := strings.Contains(output, "libcuda.so.1 => ")
	err := j.compare(loaded, func(gpu simgpu.GPU) bool { return strings.Contains(output, gpu.UUID) })
	if err != nil {
		return fmt.Errorf("%w; it printed:\n%s", err, output)
	}
	return nil
}

// checkFiles looks from outside at the device nodes and the linker cache of the
// container that has the process. It is cheap enough to follow every timed start.
func (j job) checkFiles(pid uint32) error {
	root := fmt.Sprintf("/proc/%d/root", pid)
	cache, err := os.ReadFile(root + "/etc/ld.so.cache")
	if err == nil {
		err = j.compare(bytes.Contains(cache, []byte("libcuda.so.1")), func(gpu simgpu.GPU) bool {
			_, err := os.Stat(root + gpu.Node())
			return err == nil
		})
	}
	if err != nil {
		return fmt.Errorf("%s: %w", j.name, err)
	}
	return nil
}

// compare fails if a container has more or less than the job asks for.
func (j job) compare(hasDriver bool, hasGPU func(simgpu.GPU) bool) error {
	var found, wanted []int
	for i, gpu := range simgpu.GPUs() {
		if hasGPU(gpu) {
			found = append(found, i)
		}
		if j.gpu && (i == 0 || j.devices == allGPUs) {
			wanted = append(wanted, i)
		}
	}
	switch {
	case !slices.Equal(found, wanted):
		return fmt.Errorf("the container has the GPUs %v, but should have %v", found, wanted)
	case j.gpu && !hasDriver:
		return errors.New("the container lacks libcuda.so.1")
	case !j.gpu && hasDriver:
		return errors.New("the container has libcuda.so.1, although it asked for no GPU")
	}
	return nil
}
