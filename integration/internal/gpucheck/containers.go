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

// checkContainers runs the product, first by itself and then under containerd. The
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

	other := found.other()
	if undo, switched := obtainWithin(r, 2*r.job.StepLimit, fmt.Sprintf("%s: nvshim switches to this way", other), other.force); switched {
		checkGPU(r, g, fmt.Sprintf("GPU %d, %s", gpus[0].Index, other), gpus[0], gpus)
		checkVariants(r, g, other, gpus[0])
		undo()
	}
	checkPyTorch(r, g, deviceOf(gpus[0]))
}

func usable(listing capture.Listing) []capture.ListedGPU {
	return slices.DeleteFunc(slices.Clone(listing.GPUs), func(gpu capture.ListedGPU) bool { return gpu.Fault != "" })
}

// deviceOf returns what to request in order to compute on the GPU.
func deviceOf(gpu capture.ListedGPU) string {
	if len(gpu.MIG) > 0 {
		return gpu.MIG[0].UUID
	}
	return gpu.UUID
}

// checkGPU checks a container with default settings.
func checkGPU(r *runner, g *rig, label string, gpu capture.ListedGPU, all []capture.ListedGPU) {
	c := container{device: deviceOf(gpu)}
	checkUse(r, g, label, c, gpu)
	r.check(label+": the kernel allows it and denies the others", func(s *step) error {
		// With one GPU, a number that no GPU has shows that the kernel checks.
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

// checkUse checks that the container can manage the GPU and compute on it.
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

	// The file's name must not be that of one which the machine has.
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
		// The rest of the output puts what the container sees into the capture.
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

// timeStarts alternates between the two kinds, so that a change of load hits both.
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
