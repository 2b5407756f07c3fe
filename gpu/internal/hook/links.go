package hook

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/linker/platform"
	"nvshim/gpu/internal/rootfs"
)

// folderLinks are the links that one folder of the image gets.
type folderLinks struct {
	folder string
	// targets maps each link's name to a path within the driver folder.
	targets map[string]string
	// forLoader is set for a folder of libraries.
	forLoader bool
}

// links returns the places where programs look for the driver's files. A folder
// may get none, so that those of an earlier run are removed from it.
func (m *image) links() []folderLinks {
	libraries := m.libraryFolder()
	kindFolders := map[driver.Kind]string{
		driver.Library:   libraries,
		driver.Library32: m.library32Folder(libraries),
		driver.Tool:      "/usr/bin",
		driver.Firmware:  driver.FirmwareFolder(m.plan.DriverVersion),
	}
	sharedFolders := driver.SharedFolders()
	xorg := m.firstExisting("/usr/lib/xorg/modules", "/usr/lib64/xorg/modules")

	byFolder := map[string]map[string]string{}
	for _, folder := range slices.Concat(slices.Collect(maps.Values(kindFolders)), slices.Collect(maps.Values(sharedFolders)), []string{libraries + "/gbm", libraries + "/vdpau"}) {
		byFolder[folder] = map[string]string{}
	}
	for _, f := range m.plan.Files {
		folder := kindFolders[f.Kind]
		switch {
		case f.Kind == driver.Shared:
			folder = sharedFolders[f.Name]
		case f.Kind == driver.XorgModule && xorg != "":
			// Without the folder, our ModulePath serves an Xorg that is installed later.
			if folder = xorg + "/extensions"; strings.HasSuffix(f.Name, "_drv.so") {
				folder = xorg + "/drivers"
			}
		case f.Kind == driver.Library && m.plan.EGLMask != "" && strings.HasPrefix(f.Name, "libnvidia-allocator.so"):
			// Mesa's libgbm loads this backend by path.
			byFolder[libraries+"/gbm"]["nvidia-drm_gbm.so"] = f.Path()
		case f.Kind == driver.Library && strings.HasPrefix(f.Name, "libvdpau_nvidia.so"):
			// So does libvdpau.
			byFolder[libraries+"/vdpau"]["libvdpau_nvidia.so.1"] = f.Path()
		}
		if byFolder[folder] == nil {
			byFolder[folder] = map[string]string{}
		}
		for _, name := range linkNames(f) {
			byFolder[folder][name] = path.Join(string(f.Kind), name)
		}
	}
	delete(byFolder, "")

	var all []folderLinks
	for _, folder := range slices.Sorted(maps.Keys(byFolder)) {
		all = append(all, folderLinks{folder: folder, targets: byFolder[folder], forLoader: strings.HasPrefix(folder, libraries) || folder == kindFolders[driver.Library32]})
	}
	return all
}

// linkNames leaves out the file names that nothing loads a library by. Scripts do
// look for those of CUDA and NVML, to learn the driver's version.
func linkNames(f driver.File) []string {
	isLibrary := f.Kind == driver.Library || f.Kind == driver.Library32
	if !isLibrary || strings.HasPrefix(f.Name, driver.CUDA) || strings.HasPrefix(f.Name, driver.NVML) {
		return f.Names()
	}
	return f.LoadNames()
}

// libraryFolder returns a folder that the image's loader and linker search
// without being told to. An image that has neither, as one built by Nix, gets
// the one that NVIDIA's toolkit would use, which its LD_LIBRARY_PATH may name.
func (m *image) libraryFolder() string {
	const multiarch = "/usr/lib/" + platform.Triplet
	switch {
	case m.exists(multiarch) || m.exists("/etc/debian_version"):
		return multiarch
	case m.exists(muslLoader):
		return "/usr/lib"
	default:
		return "/usr/lib64"
	}
}

// library32Folder returns "" for an image that has no 32-bit programs.
func (m *image) library32Folder(native string) string {
	var rhelStyle string
	if native == "/usr/lib64" && m.exists("/usr/lib/ld-linux.so.2") {
		rhelStyle = "/usr/lib"
	}
	return cmp.Or(m.firstExisting("/usr/lib/"+platform.Triplet32, "/usr/lib32"), rhelStyle)
}

func (m *image) firstExisting(folders ...string) string {
	if i := slices.IndexFunc(folders, m.exists); i >= 0 {
		return folders[i]
	}
	return ""
}

// place makes one folder's links. In an image that was saved from a GPU
// container, it also removes those that now lead nowhere.
func (m *image) place(links folderLinks) error {
	prune := m.earlierDropIn != ""
	if len(links.targets) == 0 && (!prune || !m.exists(links.folder)) {
		return nil
	}
	dir, err := m.root.MakeDir(links.folder)
	if err != nil {
		return err
	}
	defer dir.Close()
	towardsDriver, err := dir.RelativePath(m.driverHostPath)
	if err != nil {
		return err
	}
	for name, target := range links.targets {
		if err := m.skipObstacle(dir.Link(name, path.Join(towardsDriver, target))); err != nil {
			return err
		}
	}
	if !prune {
		return nil
	}
	return m.prune(dir, links, towardsDriver)
}

func (m *image) prune(dir *rootfs.Dir, links folderLinks, towardsDriver string) error {
	present, err := m.root.Names(links.folder)
	if err != nil {
		return err
	}
	for _, name := range present {
		if links.targets[name] == "" && strings.HasPrefix(dir.LinkTarget(name), towardsDriver+"/") && !m.exists(path.Join(links.folder, name)) {
			if err := m.skipObstacle(dir.Remove(name)); err != nil {
				return err
			}
		}
	}
	return nil
}
