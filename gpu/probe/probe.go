// Package probe holds the child processes that load NVML, above all the one that
// takes the host's inventory. It needs cgo, so the shim runs it as part of nvshim
// and never imports it.
package probe

import (
	"io"
	"slices"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/driver"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/kernel"
	"nvshim/gpu/internal/nvml"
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
			log.L.WithError(err).Warn("cannot load nvidia-modeset")
		}
	}
	// If this fails, NVML may still manage, or else says what it lacks.
	if err := createNodes(kernelFacts.Cards, files.Root); err != nil {
		log.L.WithError(err).Warn("cannot create the GPUs' device nodes")
	}
	report, err := nvml.Query(files)
	if err != nil {
		return nil, err
	}
	if err := views.Prune(version); err != nil {
		log.L.WithError(err).Warn("cannot remove the views of earlier drivers")
	}
	for i := range report.GPUs {
		addKernelsKnowledge(&report.GPUs[i], kernelFacts.Cards)
	}
	return &inventory.Inventory{
		Begun:        begun,
		LimitsMemory: report.LimitsMemory,
		Format:       inventory.Format,
		Facts:        inventory.Facts{Kernel: kernelFacts, Locations: job.Locations, Folders: folders},
		Driver:       files,
		CUDAVersion:  report.CUDAVersion,
		GPUs:         report.GPUs,
	}, nil
}

func addKernelsKnowledge(gpu *inventory.GPU, cards []kernel.Card) {
	// Some GPUs do not tell NVML their address.
	if i := slices.IndexFunc(cards, func(c kernel.Card) bool { return c.Minor == gpu.Minor }); i >= 0 && gpu.Fault == "" {
		gpu.BusID, gpu.NUMANode = cards[i].BusID, kernel.Host.NUMANode(cards[i].BusID)
	}
	for i, mig := range gpu.MIG {
		for _, name := range kernel.InstanceCapabilities(gpu.Minor, mig.GPUInstance, mig.ComputeInstance) {
			if minor, _, err := kernel.Host.Capability(name); err == nil {
				gpu.MIG[i].CapabilityMinors = append(gpu.MIG[i].CapabilityMinors, minor)
			}
		}
	}
}
