package gpucheck

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/sandbox"
)

// checkHost captures the host's facts, and checks the GPUs without using the product. If one
// of those checks fails, the same failure in a container is not the runtime's fault.
func checkHost(r *runner) {
	simulated, _ := obtain(r, "the machine's facts are captured", captureMachine)
	if simulated {
		r.note("The GPUs are SIMULATED: no kernel module serves their entries in /proc.")
	}
	nodes, _ := obtain(r, "the kernel's view is captured before the first NVML call", snapshot(capture.Before))
	files, _ := obtain(r, "the driver's files are listed", captureDriverFiles)
	f := &findings{Simulated: simulated}
	defer r.send(message{Findings: f})
	defer keepKernelLog(r.sender)
	for _, file := range files {
		if file.Type != capture.Folder && isDriverName(filepath.Base(file.Path)) {
			f.DriverFiles = append(f.DriverFiles, file.Path)
		}
	}

	env := driverEnv(files)
	smi := findSMI(files)
	r.check("host: nvidia-smi -q answers", func(s *step) error { return captureQuery(s, env, smi) })
	after, passed := obtain(r, "the kernel's view is captured after the first NVML call", snapshot(capture.After))
	if passed {
		nodes = after
	}
	gpus, _ := obtain(r, "host: nvidia-smi lists GPUs", func(s *step) ([]capture.GPU, error) { return captureGPUs(s, env, smi) })
	// nvidia-smi may have loaded the module, so only now is it certain whether the machine
	// has a GPU.
	f.NoGPU = len(cards()) == 0 && len(gpus) == 0
	if f.NoGPU {
		return
	}

	r.check("host: CUDA adds two vectors", func(s *step) error {
		program, err := s.packed(vectorAddFile)
		if err != nil {
			return err
		}
		return verifySums(s.runWith(env, program))
	})
	f.PyTorch, _ = obtain(r, "host: Python finds a torch package", findPyTorch)
	for _, node := range nodes {
		f.Nodes = append(f.Nodes, node.Path)
	}
	f.Mounts = sandbox.MountsOf(slices.Concat(f.DriverFiles, f.PyTorch.Paths))
	// Share these folders whole. The product reads other files in them besides the driver's,
	// and some of the folders are links.
	for _, root := range []string{containerDriverRoot, "/run/opengl-driver", "/run/current-system", "/nix/store"} {
		if _, err := os.Stat(root); err == nil {
			f.Mounts = append(f.Mounts, root)
		}
	}
	slices.Sort(f.Mounts)
	f.Mounts = slices.Compact(f.Mounts)
}

// driverEnv returns variables that let a program on the host load the driver even if the
// linker cache does not list it. Such hosts set LD_LIBRARY_PATH, but sudo drops it.
func driverEnv(files []capture.File) []string {
	folders := filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))
	nvml := slices.DeleteFunc(slices.Clone(files), func(f capture.File) bool { return filepath.Base(f.Path) != "libnvidia-ml.so.1" })
	if !slices.ContainsFunc(nvml, func(f capture.File) bool { return f.InLinkerCache }) {
		for _, file := range nvml {
			folders = append(folders, filepath.Dir(file.Path))
		}
	}
	// CUDA and Python would otherwise leave caches on the host.
	return []string{"LD_LIBRARY_PATH=" + strings.Join(folders, ":"), "CUDA_CACHE_DISABLE=1", "PYTHONDONTWRITEBYTECODE=1"}
}

// findSMI returns "" if the host has no nvidia-smi.
func findSMI(files []capture.File) string {
	path, _ := exec.LookPath("nvidia-smi")
	for _, file := range files {
		if file.Type == capture.Regular && filepath.Base(file.Path) == "nvidia-smi" {
			path = cmp.Or(path, file.Path)
		}
	}
	return path
}

const errNoSMI = skipped("nvidia-smi was not found")

func captureQuery(s *step, env []string, smi string) error {
	if smi == "" {
		return errNoSMI
	}
	output, err := s.runWith(env, smi, "-q")
	s.keep(capture.QueryTextEntry, []byte(output))
	if err != nil {
		return err
	}
	return keepJSON(s, capture.QueryEntry, capture.ParseQuery(output))
}

func captureGPUs(s *step, env []string, smi string) ([]capture.GPU, error) {
	if smi == "" {
		return nil, errNoSMI
	}
	output, err := s.runWith(env, smi, capture.GPUQuery, "--format=csv")
	s.keep(capture.GPUsTextEntry, []byte(output))
	if err != nil {
		return nil, err
	}
	gpus, err := capture.ParseGPUs(output)
	if err != nil {
		return nil, err
	}
	if len(gpus) == 0 {
		return nil, errors.New("the table is empty")
	}
	for _, gpu := range gpus {
		s.tell(fmt.Sprintf("GPU %d: %s, %d MiB, persistent: %t, MIG: %t", gpu.Index, gpu.Name, gpu.MemoryMiB, gpu.Persistent, gpu.MIGEnabled))
	}
	return gpus, keepJSON(s, capture.GPUsEntry, gpus)
}

// verifySums takes the output and the error of vectoradd, and returns an error unless the
// program confirmed its sums.
func verifySums(output string, err error) error {
	if err == nil && !strings.Contains(output, "sums are right") {
		return fmt.Errorf("vectoradd printed %q", output)
	}
	return err
}
