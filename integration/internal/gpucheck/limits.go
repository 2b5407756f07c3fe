package gpucheck

import (
	"fmt"
	"regexp"
	"slices"
	"time"

	"nvshim/integration/internal/capture"
)

const (
	// limitMiB leaves room for CUDA's context, which counts against the limit.
	limitMiB = 2048
	// wantedMiB is far enough past the limit that no rounding explains it.
	wantedMiB = limitMiB + 512
	// idleTime is how long no process has the GPU open after the hook has ended.
	idleTime = 3 * time.Second

	cudaOutOfMemory = 2
)

// checkLimits checks that the driver enforces a memory limit. It sets limits only on the cgroups of
// its own containers.
func checkLimits(r *runner, g *rig, gpus []capture.ListedGPU) {
	// On a host with only MIG devices, the runtime's refusal becomes the reason for the skip.
	gpu := gpus[max(0, slices.IndexFunc(gpus, func(gpu capture.ListedGPU) bool { return len(gpu.MIG) == 0 }))]
	r.check("memory limit: a container cannot allocate past the limit", func(s *step) error {
		return fillPastLimit(s, g, deviceOf(gpu), 0)
	})
	r.check("memory limit: the limit outlives the hook", func(s *step) error {
		return fillPastLimit(s, g, deviceOf(gpu), idleTime)
	})
}

// fillPastLimit starts a limited container, which waits and then allocates all that it can.
func fillPastLimit(s *step, g *rig, device string, wait time.Duration) error {
	limited := container{device: device, flags: []string{"--env", fmt.Sprint("NVIDIA_GPU_MEMORY_LIMIT=", limitMiB)}}
	allocated, status, err := fill(s, g, limited, wait)
	if err != nil {
		// The runtime words it like this if the host cannot have limits, and differently if a call fails.
		if reason := regexp.MustCompile(`cannot limit the GPU memory, because .*`).FindString(err.Error()); reason != "" {
			return skipped(reason)
		}
		return err
	}
	s.tell(fmt.Sprintf("under a limit of %d MiB, a container allocated %d MiB", limitMiB, allocated))
	switch {
	case allocated > limitMiB:
		return fmt.Errorf("the driver let it allocate %d MiB past the limit", allocated-limitMiB)
	case status != cudaOutOfMemory:
		return fmt.Errorf("CUDA stopped it with error %d, which is not \"out of memory\"", status)
	}

	// The refusal proves something only if the GPU had room.
	free, _, err := fill(s, g, container{device: device}, 0)
	switch {
	case err != nil:
		return err
	case free < wantedMiB:
		return skipped(fmt.Sprintf("the GPU is too full to tell: without a limit, a container got only %d MiB", free))
	case allocated == 0:
		return fmt.Errorf("the limit left no memory at all, although the GPU has %d MiB free", free)
	}
	return nil
}

func fill(s *step, g *rig, c container, wait time.Duration) (allocatedMiB, cudaStatus int, err error) {
	output, err := g.run(s, c, "sh", "-c", fmt.Sprintf("sleep %.0f; exec fill %d", wait.Seconds(), wantedMiB))
	if err != nil {
		return 0, 0, err
	}
	if _, err := fmt.Sscanf(output, "allocated %d MiB, CUDA status %d", &allocatedMiB, &cudaStatus); err != nil {
		return 0, 0, fmt.Errorf("fill printed %q", output)
	}
	return allocatedMiB, cudaStatus, nil
}
