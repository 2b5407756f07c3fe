package driver

import (
	"os"
	"path"
	"slices"

	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/linker/ldcache"
	"nvshim/gpu/internal/linker/platform"
)

// containerRoot is where NVIDIA's driver container shows its files to the host.
const containerRoot = "/run/nvidia/driver"

// Locations are the operator's word on where the driver is.
type Locations struct {
	// Root is empty for the host's own root or a driver container's, whichever has
	// the driver.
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
		if first := host.FirmwarePath(); first != "" {
			search.add(Firmware, "/", path.Join(first, "nvidia", version))
		}
		if _, err := os.Stat(root); err == nil {
			search.addUsualPlaces(version, host.Release())
			search.addPrefixes(version)
		}
		searches = append(searches, search)
	}
	return searches
}

// Best returns the first search that finds the version's NVML. Failing that, it
// prefers one that finds another version's, which makes for the better error.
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

// addUsualPlaces covers NVIDIA's installer, Debian, Ubuntu, RHEL, Arch, Talos and
// NixOS, and GKE's folder taken as a root.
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
		// /nvidia would not be the driver's.
		if folder != "/" {
			subfolders = append(subfolders, path.Join(folder, "nvidia"))
		}
	}
	return subfolders
}

// cachedFolders returns the folders in which the root's linker cache has the
// driver. That is only a hint, so a root without a usable cache yields none.
func (s Search) cachedFolders() []string {
	content, _ := os.ReadFile(Place{Root: s.Root, Folder: "/etc"}.resolve("ld.so.cache"))
	cache, err := ldcache.Parse(content)
	if err != nil {
		return nil
	}
	var folders []string
	for _, entry := range cache.Entries {
		if entry.IsNative() && (entry.Name == NVML+".1" || entry.Name == CUDA+".1") {
			if file := (Place{Root: s.Root}).resolveInside(entry.Path); file != "" {
				folders = append(folders, path.Dir(file))
			}
		}
	}
	return folders
}
