package driver

import (
	"os"
	"path"
	"slices"

	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/linker/ldcache"
	"nvshim/gpu/internal/linker/platform"
)

// containerRoot is where NVIDIA's driver container mounts its files on the host.
const containerRoot = "/run/nvidia/driver"

// Locations holds the operator's settings for where the driver is installed.
type Locations struct {
	// Root is the folder that the driver is installed under. If it is empty, the host's own root
	// and a driver container's root are both searched.
	Root string `json:"root,omitempty"`
	// SearchPaths are folders of the host, searched first for every kind of file.
	SearchPaths []string `json:"searchPaths,omitempty"`
}

// Equal reports whether both lead to the same search.
func (l Locations) Equal(other Locations) bool {
	return l.Root == other.Root && slices.Equal(l.SearchPaths, other.SearchPaths)
}

// Searches returns a search for each root that may hold the driver.
func (l Locations) Searches(version string, host kernel.Root) []Search {
	roots := []string{l.Root}
	if l.Root == "" {
		roots = []string{"/", containerRoot}
	}
	var searches []Search
	for _, root := range roots {
		search := Search{Root: root, Places: map[Kind][]Place{}}
		for _, kind := range Kinds() {
			search.add(kind, "/", l.SearchPaths...)
		}
		search.add(Shared, "/", sharedSubfolders(l.SearchPaths...)...)
		if custom := host.FirmwarePath(); custom != "" {
			search.add(Firmware, "/", path.Join(custom, "nvidia", version))
		}
		if _, err := os.Stat(root); err == nil {
			search.addUsualPlaces(version, host.Release())
			search.addPrefixes(version)
		}
		searches = append(searches, search)
	}
	return searches
}

// Best returns the first search that finds the given version's NVML. If none does, it prefers one
// that finds another version's NVML, because that gives a more helpful error.
func Best(searches []Search, version string) Search {
	fallback := searches[0]
	for _, search := range slices.Backward(searches) {
		if _, other := search.OtherVersion(version); other != "" {
			fallback = search
		}
	}
	for _, search := range searches {
		if slices.ContainsFunc(search.Places[Library], func(p Place) bool { return p.resolve(NVML+"."+version) != "" }) {
			return search
		}
	}
	return fallback
}

func (s Search) add(kind Kind, root string, folders ...string) {
	for _, folder := range folders {
		s.Places[kind] = append(s.Places[kind], Place{Root: root, Folder: folder})
	}
}

// addUsualPlaces adds the folders that NVIDIA's installer, Debian, Ubuntu, RHEL, Arch, Talos and
// NixOS use. They also cover GKE, if its driver folder is the root of the search.
func (s Search) addUsualPlaces(version, kernelRelease string) {
	const (
		multiarch   = "/usr/lib/" + platform.Triplet
		multiarch32 = "/usr/lib/" + platform.Triplet32
		talos       = "/usr/local/glibc/usr/lib"
		nixos       = "/run/opengl-driver"
	)
	libraries := []string{multiarch, multiarch + "/nvidia/current", "/usr/lib64", "/usr/lib", "/lib/" + platform.Triplet, "/lib64", talos, nixos + "/lib"}
	s.add(Library, s.Root, append(libraries, s.cachedFolders()...)...)
	s.add(Library, s.Root, multiarch+"/vdpau", "/usr/lib64/vdpau", "/usr/lib/vdpau", "/lib64/vdpau", nixos+"/lib/vdpau")
	s.add(Library32, s.Root, multiarch32, multiarch32+"/nvidia/current", "/usr/lib32", "/usr/lib", nixos+"-32/lib")
	s.add(Tool, s.Root, "/usr/bin", "/usr/lib/nvidia/current", "/usr/sbin", "/usr/local/bin", "/bin", "/opt/bin", "/run/current-system/sw/bin")
	for _, folder := range []string{
		"/lib/firmware/updates/" + kernelRelease, "/lib/firmware/updates", "/lib/firmware/" + kernelRelease, "/lib/firmware", "/usr/lib/firmware", "/firmware",
	} {
		s.add(Firmware, s.Root, path.Join(folder, "nvidia", version))
	}
	s.add(Shared, s.Root, sharedSubfolders("/etc", "/usr/local/share", "/usr/share", nixos+"/share", "/share", "/")...)
	s.add(XorgModule, s.Root, multiarch+"/nvidia/xorg", "/usr/lib/nvidia/current", "/usr/lib64/nvidia/xorg", "/usr/lib/nvidia/xorg")
	for _, folder := range []string{"/usr/lib", "/usr/lib64", nixos + "/lib"} {
		s.add(XorgModule, s.Root, folder+"/xorg/modules/drivers", folder+"/xorg/modules/extensions")
	}
}

func sharedSubfolders(folders ...string) []string {
	var subfolders []string
	for _, folder := range folders {
		subfolders = append(subfolders, path.Join(folder, "vulkan/icd.d"), path.Join(folder, "vulkan/implicit_layer.d"))
		// A top-level /nvidia folder would not belong to the driver.
		if folder != "/" {
			subfolders = append(subfolders, path.Join(folder, "nvidia"))
		}
	}
	return subfolders
}

// cachedFolders returns the folders in which the root's linker cache lists NVML or libcuda. The
// cache is only a hint, so a missing or damaged one yields no folders and no error.
func (s Search) cachedFolders() []string {
	content, _ := os.ReadFile(Place{Root: s.Root, Folder: "/etc"}.resolve("ld.so.cache"))
	cache, err := ldcache.Parse(content)
	if err != nil {
		return nil
	}
	var folders []string
	for _, entry := range cache.Entries {
		if entry.IsNative() && (entry.Name == NVML+".1" || entry.Name == CUDA+".1") {
			file := Place{Root: s.Root}.resolveInside(entry.Path)
			if file != "" {
				folders = append(folders, path.Dir(file))
			}
		}
	}
	return folders
}
