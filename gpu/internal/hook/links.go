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
}

// links returns the links for each folder in which programs look for the driver's files.
// It includes folders that get no link, so that place removes an earlier run's links there.
func (m *image) links(manifests manifestLinks) []folderLinks {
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
	folders := []string{libraries + "/gbm", libraries + "/vdpau"}
	folders = slices.AppendSeq(folders, maps.Values(kindFolders))
	for _, some := range sharedFolders {
		folders = append(folders, some...)
	}
	for _, folder := range folders {
		byFolder[folder] = map[string]string{}
	}
	add := func(folder, name, target string) {
		if byFolder[folder] == nil {
			byFolder[folder] = map[string]string{}
		}
		byFolder[folder][name] = target
	}
	for _, f := range m.plan.Files {
		folder := kindFolders[f.Kind]
		switch {
		case f.Loader() != nil:
			for _, place := range manifests.places[f.Name] {
				add(path.Dir(place), path.Base(place), f.Path())
			}
			continue
		case f.Kind == driver.Shared && len(sharedFolders[f.Name]) > 0:
			folder = sharedFolders[f.Name][0]
		case f.Kind == driver.XorgModule && xorg != "":
			// An image without Xorg gets no links. If Xorg is installed later, it finds the
			// modules through the ModulePath in our configuration file.
			folder = xorg + "/extensions"
			if strings.HasSuffix(f.Name, "_drv.so") {
				folder = xorg + "/drivers"
			}
		case f.Kind == driver.Library && m.plan.EGLMask != "" && strings.HasPrefix(f.Name, "libnvidia-allocator.so"):
			// Mesa's libgbm loads this backend by path.
			byFolder[libraries+"/gbm"]["nvidia-drm_gbm.so"] = f.Path()
		case f.Kind == driver.Library && strings.HasPrefix(f.Name, "libvdpau_nvidia.so"):
			// libvdpau loads this backend by path.
			byFolder[libraries+"/vdpau"]["libvdpau_nvidia.so.1"] = f.Path()
		}
		// Programs do not load a library by its versioned file name, but scripts look for that.
		for _, name := range f.Names() {
			add(folder, name, path.Join(string(f.Kind), name))
		}
	}
	delete(byFolder, "")

	var all []folderLinks
	for _, folder := range slices.Sorted(maps.Keys(byFolder)) {
		all = append(all, folderLinks{folder: folder, targets: byFolder[folder]})
	}
	return all
}

// libraryFolder returns a folder that the image's loader and linker search by default.
// Some images, such as those built by Nix, have no such folder. They get the folder that
// NVIDIA's toolkit would use, because their LD_LIBRARY_PATH may name it.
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

// library32Folder returns the folder for 32-bit libraries, or "" if the image has no
// 32-bit programs.
func (m *image) library32Folder(native string) string {
	var rhelStyle string
	if native == "/usr/lib64" && m.exists("/usr/lib/ld-linux.so.2") {
		rhelStyle = "/usr/lib"
	}
	return cmp.Or(m.firstExisting("/usr/lib/"+platform.Triplet32, "/usr/lib32"), rhelStyle)
}

func (m *image) firstExisting(folders ...string) string {
	for _, folder := range folders {
		if m.exists(folder) {
			return folder
		}
	}
	return ""
}

// place makes one folder's links. In an image that was saved from a GPU
// container, place also removes the earlier run's links that now dangle.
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
		if err := m.warnIfBlocked(dir.Link(name, path.Join(towardsDriver, target))); err != nil {
			return err
		}
	}
	if !prune {
		return nil
	}
	return m.prune(dir, links, towardsDriver)
}

// prune removes the dangling links into the driver folder that this run did not make.
func (m *image) prune(dir *rootfs.Dir, links folderLinks, towardsDriver string) error {
	present, err := m.root.Names(links.folder)
	if err != nil {
		return err
	}
	for _, name := range present {
		isEarlier := links.targets[name] == "" && strings.HasPrefix(dir.LinkTarget(name), towardsDriver+"/")
		if isEarlier && !m.exists(path.Join(links.folder, name)) {
			if err := m.warnIfBlocked(dir.Remove(name)); err != nil {
				return err
			}
		}
	}
	return nil
}
