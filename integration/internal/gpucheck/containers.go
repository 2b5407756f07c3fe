package gpucheck

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/node"
)

// checkContainers checks nvshim on its own, and then runs containers under containerd. The
// slowest steps come last, in case time runs out.
func checkContainers(r *runner) {
	defer keepKernelLog(r.sender)
	r.check("the packed programs run", prepareEnvironment)
	g, _ := obtain(r, "a private folder is mounted", newRig)
	if g == nil {
		return
	}
	r.afterStep = func() { g.keepLog(r.sender) }
	listing := checkProduct(r, g)

	r.check("containerd starts", g.startContainerd)
	r.check("nvshim doctor finds no fault", func(s *step) error {
		_, err := s.run("nvshim", "doctor", "--containerd", r.job.Folder+"/containerd", "--config", node.PlacesIn(g.dir).Config)
		return err
	})
	g.snapshotter, _ = obtain(r, "the image is imported", g.importImage)
	r.check("a container without a GPU runs", func(s *step) error {
		_, err := g.run(s, container{}, "true")
		return err
	})

	gpus := usable(listing)
	if len(gpus) == 0 {
		r.check("containers get GPUs", func(*step) error { return skipped("nvshim lists no usable GPU") })
		return
	}
	found := wayOf(listing)
	for _, gpu := range gpus {
		checkGPU(r, g, fmt.Sprintf("GPU %d, %s", gpu.Index, found), gpu, gpus)
	}
	checkVariants(r, g, found, gpus[0])
	checkLimits(r, g, gpus)

	other := found.other()
	claim := fmt.Sprintf("%s: nvshim switches to this way of mounting the driver", other)
	undo, switched := obtainWithin(r, 2*r.job.StepLimit, claim, other.force)
	if switched {
		checkGPU(r, g, fmt.Sprintf("GPU %d, %s", gpus[0].Index, other), gpus[0], gpus)
		checkVariants(r, g, other, gpus[0])
		undo()
	}
	checkPyTorch(r, g, deviceOf(gpus[0]))
}

func usable(listing capture.Listing) []capture.ListedGPU {
	return slices.DeleteFunc(slices.Clone(listing.GPUs), func(gpu capture.ListedGPU) bool { return gpu.Fault != "" })
}

// deviceOf returns the UUID that a container must request to compute on the GPU. If the GPU
// has MIG devices, that is the UUID of the first one.
func deviceOf(gpu capture.ListedGPU) string {
	if len(gpu.MIG) > 0 {
		return gpu.MIG[0].UUID
	}
	return gpu.UUID
}

// checkGPU checks that a container with default settings can use the GPU, and cannot open
// the other GPUs.
func checkGPU(r *runner, g *rig, label string, gpu capture.ListedGPU, all []capture.ListedGPU) {
	c := container{device: deviceOf(gpu)}
	checkUse(r, g, label, c, gpu)
	r.check(label+": the kernel allows it and denies the others", func(s *step) error {
		// Always try the next minor too. On a host with one GPU, the denial of that unused
		// minor shows that the kernel enforces the device cgroup.
		others := []int{(gpu.Minor + 1) % 254}
		for _, other := range all {
			if other.Minor != gpu.Minor && !slices.Contains(others, other.Minor) {
				others = append(others, other.Minor)
			}
		}
		command := []string{"check", "mknod", fmt.Sprint("195:", gpu.Minor)}
		expected := []string{command[2] + ": allowed\n"}
		for _, minor := range others {
			command = append(command, fmt.Sprint("195:", minor))
			expected = append(expected, fmt.Sprintf("195:%d: denied (EPERM)\n", minor))
		}
		output, err := g.run(s, c, command...)
		if err == nil && output != strings.Join(expected, "") {
			return errors.New(output)
		}
		return err
	})
}

// checkUse checks that nvidia-smi in the container lists only this GPU, and that CUDA can
// compute on it.
func checkUse(r *runner, g *rig, label string, c container, gpu capture.ListedGPU) {
	r.check(label+": nvidia-smi shows it alone", func(s *step) error {
		output, err := g.run(s, c, "nvidia-smi", "-L")
		if err == nil && (!strings.Contains(output, gpu.UUID) || strings.Count(output, "UUID: GPU-") != 1) {
			return fmt.Errorf("nvidia-smi printed:\n%s", output)
		}
		return err
	})
	r.check(label+": CUDA adds two vectors", func(s *step) error { return verifySums(g.run(s, c, "vectoradd")) })
}

// checkVariants runs the checks that do not depend on which GPU is used.
func checkVariants(r *runner, g *rig, w way, gpu capture.ListedGPU) {
	device := deviceOf(gpu)
	checkUse(r, g, fmt.Sprintf("%s, non-root", w), container{device: device, flags: []string{"--user", "1000:1000"}}, gpu)
	checkUse(r, g, fmt.Sprintf("%s, read-only", w), container{device: device, flags: []string{"--read-only"}}, gpu)

	// Use a unique name, so as not to overwrite one of the machine's CDI files.
	cdiFile := "/var/run/cdi/" + g.namespace() + ".yaml"
	r.check(fmt.Sprintf("%s, CDI: nvshim writes the spec", w), func(s *step) error {
		s.atEnd(func() { _ = os.Remove(cdiFile) })
		if _, err := s.run("nvshim", "cdi", "generate", "--output", cdiFile); err != nil {
			return err
		}
		spec, err := os.ReadFile(cdiFile)
		s.keep("nvshim/cdi-"+strings.ReplaceAll(string(w), " ", "-")+".yaml", spec)
		return err
	})
	checkUse(r, g, fmt.Sprintf("%s, CDI", w), container{flags: []string{"--device", "nvidia.com/gpu=" + device}}, gpu)

	r.check(fmt.Sprintf("%s: the libraries are told not to create nodes", w), func(s *step) error {
		// Only params is checked. The other output records in the capture what the container
		// sees.
		const survey = "ls -lR /dev/nvidia* /proc/driver " + injectedDir + "; cat /proc/self/mountinfo /proc/driver/nvidia/params; true"
		output, err := g.run(s, container{device: device}, "sh", "-c", survey)
		if err == nil && !strings.Contains(output, "\nModifyDeviceFiles: 0\n") {
			return errors.New("the container's /proc/driver/nvidia/params does not say ModifyDeviceFiles: 0")
		}
		return err
	})
	r.check(fmt.Sprintf("%s: the injected libraries load by name", w), func(s *step) error { return loadLibraries(s, g, device) })
	r.check(fmt.Sprintf("%s: the start is timed", w), func(s *step) error { return timeStarts(s, g, device) })
}

// timeStarts measures how long a container takes to run with a GPU and without one. It
// alternates between the two, so that a change in the machine's load affects both.
func timeStarts(s *step, g *rig, device string) error {
	const rounds = 5
	times := map[string][]time.Duration{}
	for range rounds {
		for _, requested := range []string{device, ""} {
			start := time.Now()
			if _, err := s.run("ctr", g.runArgs(g.nextID(), container{device: requested}, []string{"true"})...); err != nil {
				return err
			}
			times[requested] = append(times[requested], time.Since(start))
		}
	}
	median := func(times []time.Duration) int64 { return slices.Sorted(slices.Values(times))[rounds/2].Milliseconds() }
	s.tell(fmt.Sprintf("`ctr run --rm IMAGE ID true` takes %d ms with a GPU and %d ms without (medians of %d)", median(times[device]), median(times[""]), rounds))
	return nil
}
