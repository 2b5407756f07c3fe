// Package probe is the child process that takes the host's inventory. It needs
// cgo, so the shim runs it as part of nvshim and never imports it.
package probe

import (
	"io"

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
	if err := loadModules(kernel.Host); err != nil {
		return nil, err
	}
	// Each fact is read before what depends on it. A change during the probe
	// then makes the result stale, not wrong.
	kernelFacts, err := inventory.ReadKernelFacts(kernel.Host)
	if err != nil {
		return nil, err
	}
	version := kernelFacts.ModuleVersion
	search := driver.HostSearch(version, job.SearchPaths)
	folders := inventory.StampFolders(search.Folders())

	views := driver.Views{Dir: viewDir, Kernel: kernel.Host}
	files, err := views.Assemble(version, search)
	if err != nil {
		return nil, err
	}
	folders = append(folders, inventory.StampFolders(files.ViewFolders())...)

	// If this fails, NVML may still manage, or else says what it lacks.
	if err := createNodes(kernelFacts.Cards); err != nil {
		log.L.WithError(err).Warn("cannot create the GPUs' device nodes")
	}
	report, err := nvml.Query(files)
	if err != nil {
		return nil, err
	}
	if err := views.Prune(version); err != nil {
		log.L.WithError(err).Warn("cannot remove the views of earlier drivers")
	}
	return &inventory.Inventory{
		Format:      inventory.Format,
		Facts:       inventory.Facts{Kernel: kernelFacts, SearchPaths: job.SearchPaths, Folders: folders},
		Driver:      files,
		CUDAVersion: report.CUDAVersion,
		GPUs:        report.GPUs,
	}, nil
}
