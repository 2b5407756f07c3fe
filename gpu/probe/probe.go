// Package probe has the code of the child processes that load NVML. The main one takes the host's
// inventory. The package needs cgo, so the shim does not import it, and runs nvshim instead.
package probe

import (
	"cmp"
	"errors"
	"io"
	"slices"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/nvml"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/problem"
	"nvshim/internal/rootless"
)

// WorkerFlag is the flag of `nvshim probe` for which that command must call Serve.
const WorkerFlag = inventory.WorkerFlag

const viewDir = "/var/lib/containerd-shim-nvidia"

// Serve runs one probe for the parent process, which holds the probe
// lock and stores the result.
func Serve(stdin io.Reader) error {
	// Containers read the view as any user, so containerd's umask must not apply to it.
	unix.Umask(0o022)
	return inventory.ServeWorker(stdin, takeInventory)
}

func takeInventory(job inventory.Job) (*inventory.Inventory, error) {
	begun := inventory.Now()
	if err := kernel.Host.CheckSupported(); err != nil {
		return nil, err
	}
	asUser := rootless.Active()
	modules := loader{allowed: job.LoadModules, asUser: asUser}
	if err := modules.loadModules(kernel.Host); err != nil {
		return nil, err
	}
	// Read each fact before anything that depends on it. If the host changes during the probe,
	// the next reader then sees that the result is out of date, and does not trust a wrong one.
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
	assemble := views.Assemble
	if asUser {
		assemble = assembleForUser
	}
	files, err := assemble(version, driver.Best(searches, version))
	if err != nil {
		return nil, err
	}
	folders = append(folders, inventory.StampFolders(files.ViewFolders())...)
	if asUser {
		folders = append(folders, inventory.StampFolders(sourceFolders(files))...)
	}

	if files.HasGraphics() {
		if err := modules.loadModeset(kernel.Host); err != nil {
			inventory.Warn(problem.Causef("cannot load nvidia-modeset, which Vulkan and displays need (%w)", err).Remedyf("load it on the host"))
		}
		kernelFacts.ModesetLoaded = kernel.Host.ModesetLoaded()
	}
	if !asUser {
		if err := kernel.Host.CopyConstantFiles(); err != nil {
			inventory.Warn(problem.Causef("cannot copy the module's parameters (%w)", err).Remedyf("make %s writable", kernel.StateDir))
		}
	}
	nodes, err := createNodes(&kernelFacts, files.Root)
	if errors.Is(err, device.ErrWithheld) {
		return nil, err
	}
	// Any other failure is only a warning, because NVML may create the nodes itself. If it
	// cannot, it reports that.
	if err != nil {
		inventory.Warn(problem.Causef("cannot create the GPUs' device nodes (%w)", err).Remedyf("remove what is in their place, or make /dev writable"))
	}
	kernelFacts.DeniedMinors = deniedMinors(kernelFacts.Cards)
	report, err := nvml.Query(files, kernelFacts.Cards)
	if err != nil && asUser && nodes.Control.CheckUsable() != nil {
		return nil, cmp.Or(checkAllNodes(nodes), err)
	}
	if err != nil {
		return nil, err
	}
	gpus := matchCards(report.GPUs, kernelFacts, report.Lost)
	if asUser {
		if err := explainFaults(gpus, kernelFacts.Cards, nodes); err != nil {
			return nil, err
		}
	} else if err := views.Prune(version); err != nil {
		inventory.Warn(problem.Causef("cannot remove the views of earlier drivers (%w)", err).Remedyf("remove them by hand"))
	}
	for i := range gpus {
		dropWithheldMIG(&gpus[i], &kernelFacts, files.Root)
		addKernelDetails(&gpus[i])
	}
	if err := createMIGNodes(gpus, files.Root); err != nil {
		inventory.Warn(problem.Causef("cannot create the MIG devices' nodes (%w)", err).Remedyf("remove what is in their place, or make /dev writable"))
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
