package probe

import (
	"path/filepath"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
)

// assembleForUser is Views.Assemble for an ordinary user, who may not link root's files. It prefers
// the installed files to root's view, because a rootless containerd cannot see a folder that has
// appeared in /var/lib since it started. After an upgrade, only the view has the loaded version.
func assembleForUser(version string, search driver.Search) (driver.Driver, error) {
	installed, err := driver.Views{}.Assemble(version, search)
	if err == nil && len(installed.Foreign) == 0 {
		return installed, nil
	}
	return driver.Views{Dir: viewDir, Kernel: kernel.Host}.Assemble(version, search)
}

// explainFaults is for an ordinary user, for whom a GPU's node may be missing or closed. NVML does
// not tell that from a broken GPU, so explainFaults puts the reason into the GPU's fault. If no GPU
// is left, it returns the reason as an error.
func explainFaults(gpus []device.GPU, cards []kernel.Card, nodes host.Snapshot) error {
	var reasons []error
	for _, card := range cards {
		i := slices.IndexFunc(gpus, func(gpu device.GPU) bool { return gpu.Fault != "" && gpu.BusID == card.BusID })
		if err := nodes.GPUs[card.Minor].CheckUsable(); i >= 0 && err != nil {
			gpus[i].Fault = err.Error()
			reasons = append(reasons, err)
		}
	}
	if len(reasons) > 0 && len(reasons) == len(gpus) {
		return reasons[0]
	}
	return nil
}

// sourceFolders returns the folders that hold the driver's files. One user's programs share an
// inventory but not a mount namespace, and rootlesskit turns the entries of /etc and /run into
// links to paths that only its own namespace has.
func sourceFolders(d driver.Driver) []string {
	var folders []string
	for _, file := range d.Files {
		if file.Source != "" {
			folders = append(folders, filepath.Dir(file.Source))
		}
	}
	slices.Sort(folders)
	return slices.Compact(folders)
}
