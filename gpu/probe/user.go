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
	explained := 0
	for _, card := range cards {
		i := slices.IndexFunc(gpus, func(gpu device.GPU) bool { return gpu.Fault != "" && gpu.BusID == card.BusID })
		if err := nodes.GPUs[card.Minor].CheckUsable(); i >= 0 && err != nil {
			gpus[i].Fault = err.Error()
			restoreIndex(gpus, i)
			explained++
		}
	}
	if explained > 0 && explained == len(gpus) {
		return checkAllNodes(nodes)
	}
	return nil
}

// checkAllNodes returns an error whose remedy covers every node, because the probe does not know
// which GPUs the user wants.
func checkAllNodes(nodes host.Snapshot) error {
	return host.CheckUsable(append(nodes.ForCUDA(), nodes.Modeset...)...)
}

// restoreIndex moves a GPU that NVML has left out for this user to its place in the order of the
// addresses. An index then names the same GPU, whether root or the user has probed.
func restoreIndex(gpus []device.GPU, from int) {
	moved := gpus[from]
	if !moved.Unlisted {
		return
	}
	to := slices.IndexFunc(gpus, func(gpu device.GPU) bool { return gpu.Unlisted || gpu.BusID > moved.BusID })
	moved.Unlisted = false
	copy(gpus[to+1:], gpus[to:from])
	gpus[to] = moved
	for i := range gpus {
		gpus[i].Index = i
		for j, link := range gpus[i].Links {
			if link.To >= to {
				gpus[i].Links[j].To++
			}
		}
	}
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
