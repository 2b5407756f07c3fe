package driver

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/gpu/internal/elf"
	"nvshim/gpu/internal/kernel"
	"nvshim/gpu/internal/ldcache"
	"nvshim/gpu/internal/platform"
)

// Search says where to look for each kind of file. Earlier folders win.
type Search map[Kind][]string

// HostSearch returns the given folders, followed by those that NVIDIA's
// installer and the distributions use, and those that the host's linker cache
// has the driver in.
func HostSearch(version string, first []string) Search {
	multiarch := "/usr/lib/" + platform.Triplet
	return Search{
		Library: slices.Concat(first,
			[]string{multiarch, multiarch + "/nvidia/current", "/usr/lib64", "/usr/lib", "/lib/" + platform.Triplet, "/lib64"},
			cachedFolders("/etc/ld.so.cache")),
		Tool: slices.Concat(first,
			[]string{"/usr/bin", "/usr/lib/nvidia/current", "/usr/sbin", "/usr/local/bin", "/bin"}),
		Firmware: {"/lib/firmware/updates/nvidia/" + version, FirmwareFolder(version)},
	}
}

// cachedFolders is only a hint, so a host without a usable cache yields none.
func cachedFolders(cachePath string) []string {
	content, err := os.ReadFile(cachePath)
	if err != nil {
		return nil
	}
	cache, err := ldcache.Parse(content)
	if err != nil {
		return nil
	}
	var folders []string
	for _, entry := range cache.Entries {
		if entry.IsNative() && (entry.Name == NVML+".1" || entry.Name == CUDA+".1") {
			if file, err := filepath.EvalSymlinks(entry.Path); err == nil {
				folders = append(folders, filepath.Dir(file))
			}
		}
	}
	return folders
}

// Folders returns every folder of the search, once.
func (s Search) Folders() []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(s[Library], s[Tool], s[Firmware]))))
}

// find returns the files of the given version, by Path.
func (s Search) find(version string) map[string]File {
	files := map[string]File{}
	for kind, folders := range s {
		for _, folder := range folders {
			for _, name := range namesIn(folder) {
				file := File{Kind: kind, Name: name}
				if !kind.matches(name, version) {
					continue
				}
				if _, seen := files[file.Path()]; !seen && file.resolve(folder) {
					files[file.Path()] = file
				}
			}
		}
	}
	return files
}

// namesIn takes an unreadable folder for an empty one: on any one host, most
// folders of a search do not exist.
func namesIn(folder string) []string {
	entries, _ := os.ReadDir(folder)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

func (k Kind) matches(name, version string) bool {
	switch k {
	case Library:
		return strings.HasPrefix(name, "lib") && strings.HasSuffix(name, ".so."+version)
	case Firmware:
		// Distributions may ship the images compressed, as .bin.xz or .bin.zst.
		return (strings.HasPrefix(name, "gsp") || strings.HasPrefix(name, "ucodes")) && strings.Contains(name, ".bin")
	case Tool:
		return slices.Contains([]string{
			"nvidia-smi", "nvidia-debugdump", "nvidia-persistenced",
			"nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-imex", "nvidia-imex-ctl",
		}, name)
	}
	return false
}

// resolve fills in Source and Aliases, and reports whether the file is usable.
func (f *File) resolve(folder string) bool {
	source, err := filepath.EvalSymlinks(filepath.Join(folder, f.Name))
	if err != nil {
		return false
	}
	if info, err := os.Stat(source); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return false
	}
	f.Source = source
	if f.Kind != Library {
		return true
	}

	library, err := os.Open(source)
	if err != nil {
		return false
	}
	defer library.Close()
	soname, err := elf.Soname(library)
	if err != nil {
		return false
	}
	if soname != "" && soname != f.Name && soname == filepath.Base(soname) {
		f.Aliases = append(f.Aliases, soname)
	}
	switch stem, _, _ := strings.Cut(f.Name, ".so."); stem {
	case "libcuda", "libnvidia-ml", "libnvidia-opticalflow":
		// Programs dlopen these, or link with them, without a version.
		if bare := stem + ".so"; bare != soname {
			f.Aliases = append(f.Aliases, bare)
		}
	}
	return true
}

// missingNVML explains why the search found no NVML for the loaded module.
func (s Search) missingNVML(version string) error {
	for _, folder := range s[Library] {
		for _, name := range namesIn(folder) {
			if other, found := strings.CutPrefix(name, NVML+"."); found && other != version && kernel.IsVersion(other) {
				return fmt.Errorf("the loaded NVIDIA kernel module is version %s, but the libraries in %s are version %s: reboot or reload the module to finish the driver upgrade",
					version, folder, other)
			}
		}
	}
	return fmt.Errorf("the NVIDIA kernel module %s is loaded, but %s.%s was not found: install the driver's libraries, or name their folder in the search_paths setting",
		version, NVML, version)
}
