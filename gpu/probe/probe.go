// Package probe holds the child processes that load NVML, above all the one that
// takes the host's inventory. It needs cgo, so the shim runs it as part of nvshim
// and never imports it.
package probe

import (
	"io"
	"slices"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/nvml"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/problem"
)

// WorkerFlag is the flag of `nvshim probe` that must lead to Serve.
const WorkerFlag = inventory.WorkerFlag

const viewDir = "/var/lib/containerd-shim-nvidia"

// Serve runs one probe for the parent process, which holds the host's probe
// lock and stores the result.
func Serve(stdin io.Reader) error {
	// Containers of any user read the view, whatever umask containerd has.
	unix.Umask(0o022)
	return inventory.ServeWorker(stdin, take)
}

func take(job inventory.Job) (*inventory.Inventory, error) {
	begun := inventory.Now()
	if err := kernel.Host.CheckSupported(); err != nil {
		return nil, err
	}
	modules := loader{allowed: job.LoadModules}
	if err := modules.loadModules(kernel.Host); err != nil {
		return nil, err
	}
	// Each fact is read before what depends on it. A change during the probe
	// then makes the result stale, not wrong.
	kernelFacts, err := inventory.ReadKernelFacts(kernel.Host)
	if err != nil {
		return nil, err
	}
	version := kernelFacts.ModuleVersion
	searches := job.Locations.Searches(version, kernel.Host)
	var searched []string
	for _, search := range searches {
		searched = append(searched, search.Folders()...)
	}
	slices.Sort(searched)
	folders := inventory.StampFolders(slices.Compact(searched))

	views := driver.Views{Dir: viewDir, Kernel: kernel.Host}
	files, err := views.Assemble(version, driver.Best(searches, version))
	if err != nil {
		return nil, err
	}
	folders = append(folders, inventory.StampFolders(files.ViewFolders())...)

	if files.HasGraphics() {
		if err := modules.loadModeset(kernel.Host); err != nil {
			inventory.Warn(problem.Causef("cannot load nvidia-modeset, which Vulkan and displays need (%w)", err).Remedyf("load it on the host"))
		}
		kernelFacts.ModesetLoaded = kernel.Host.ModesetLoaded()
	}
	if err := kernel.Host.CopyConstantFiles(); err != nil {
		inventory.Warn(problem.Causef("cannot copy the module's parameters (%w)", err).Remedyf("make %s writable", kernel.StateDir))
	}
	// If this fails, NVML may still manage, or else says what it lacks.
	if err := createNodes(kernelFacts.Cards, files.Root); err != nil {
		inventory.Warn(problem.Causef("cannot create the GPUs' device nodes (%w)", err).Remedyf("remove what is in their place, or make /dev writable"))
	}
	kernelFacts.DeniedMinors = deniedMinors(kernelFacts.Cards)
	report, err := nvml.Query(files, kernelFacts.Cards)
	if err != nil {
		return nil, err
	}
	if err := views.Prune(version); err != nil {
		inventory.Warn(problem.Causef("cannot remove the views of earlier drivers (%w)", err).Remedyf("remove them by hand"))
	}
	gpus := matchCards(report.GPUs, kernelFacts, report.Lost)
	for i := range gpus {
		addKernelsKnowledge(&gpus[i])
	}
	return &inventory.Inventory{
		Begun:        begun,
		LimitsMemory: report.LimitsMemory,
		Format:       inventory.Format,
		Facts:        inventory.Facts{Kernel: kernelFacts, Locations: job.Locations, Folders: folders},
		Driver:       files,
		CUDAVersion:  report.CUDAVersion,
		GPUs:         gpus,
	}, nil
}
