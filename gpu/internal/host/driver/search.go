package driver

import (
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/gpu/internal/linker/elf"
	"nvshim/gpu/internal/rootfs"
	"nvshim/gpu/internal/version"
	"nvshim/internal/problem"
)

// Place is a folder, and the root within which the links in it resolve.
type Place struct {
	Root, Folder string
	// rootOnly, if it is set, hides the entries that a user other than root can replace.
	rootOnly *writeCheck
}

// resolve returns the host path of an entry, free of links, or "" if there is
// none. The name "" stands for the folder.
func (p Place) resolve(name string) string {
	// The path that is checked must be the one returned: a second lookup could find another.
	resolved := p.lookUp(name)
	if p.untrustedPath(resolved) != "" {
		return ""
	}
	return resolved
}

// lookUp is resolve without the rootOnly check.
func (p Place) lookUp(name string) string {
	if p.Root == "/" {
		resolved, _ := filepath.EvalSymlinks(path.Join(p.Folder, name))
		return resolved
	}
	root, err := rootfs.Open("/", p.Root)
	if err != nil {
		return ""
	}
	defer root.Close()
	resolved, _ := root.HostPath(path.Join(p.Folder, name))
	return resolved
}

// resolveInside is resolve, with the result relative to the root.
func (p Place) resolveInside(name string) string {
	inside, err := filepath.Rel(Place{Root: p.Root, Folder: "/"}.resolve(""), p.resolve(name))
	if err != nil {
		return ""
	}
	return path.Join("/", inside)
}

// Search says where to look for each kind of file. Earlier places win.
type Search struct {
	Root   string
	Places map[Kind][]Place
	// watched are further host folders whose changes bear on the search.
	watched []string
}

// Folders returns, each once, the host folders whose changes bear on the search.
func (s Search) Folders() []string {
	folders := slices.Clone(s.watched)
	if s.Root != "/" {
		folders = append(folders, s.Root)
	}
	for _, places := range s.Places {
		for _, place := range places {
			folders = append(folders, path.Join(place.Root, place.Folder))
			// An absolute link under another root would lead the host's stat astray.
			if resolved := place.resolve(""); place.Root != "/" && resolved != "" {
				folders = append(folders, resolved)
			}
		}
	}
	slices.Sort(folders)
	return slices.Compact(folders)
}

// fileSet holds files by identity.
type fileSet map[string]File

// identity is equal for files of which a driver can have only one.
func (f File) identity() string {
	return path.Join(string(f.Kind), f.stem())
}

func (s fileSet) sorted() []File {
	return slices.SortedFunc(maps.Values(s), func(a, b File) int { return strings.Compare(a.Path(), b.Path()) })
}

// find returns the files of the given version.
func (s Search) find(version string) fileSet {
	files := fileSet{}
	for kind, places := range s.Places {
		for _, place := range places {
			for _, name := range namesIn(place.resolve("")) {
				if !kind.matches(name, version) {
					continue
				}
				file, usable := describe(kind, name, place.resolve(name), version)
				if _, seen := files[file.identity()]; usable && !seen {
					if bare := file.stem() + ".so"; kind != XorgModule && !slices.Contains(file.Names(), bare) && place.resolve(bare) == file.Source {
						file.Aliases = append(file.Aliases, bare)
					}
					files[file.identity()] = file
				}
			}
		}
	}
	return files
}

// findManagement returns the libraries that only a management container gets. They carry no
// driver version. The last two belong to the host's rdma-core, and in any other container
// they would hide the image's own.
func (s Search) findManagement() []File {
	var files []File
	for _, name := range []string{"libnvsdm.so.1", "libibmad.so.5", "libibumad.so.3"} {
		for _, place := range s.Places[Library] {
			if file := (File{Kind: Library, Name: name, Source: place.resolve(name)}); isNativeLibrary(file.Source) {
				files = append(files, file)
				break
			}
		}
		if len(files) == 0 {
			return nil
		}
	}
	return files
}

func isNativeLibrary(path string) bool {
	library, err := os.Open(path)
	if err != nil {
		return false
	}
	defer library.Close()
	_, err = elf.Soname(library)
	return err == nil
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

func describe(kind Kind, name, source, version string) (file File, usable bool) {
	if info, err := os.Stat(source); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return File{}, false
	}
	file = File{Kind: kind, Name: name, Source: source}
	switch kind {
	case Library:
		return describeLibrary(file, elf.Soname, version)
	case Library32:
		return describeLibrary(file, elf.Soname32, version)
	case XorgModule:
		file.Aliases = otherNames(file.stem())
	case Shared:
		if name == vulkanArchManifest {
			file.Name = vulkanManifest
		}
	case Tool, Firmware:
	}
	return file, true
}

func describeLibrary(file File, readSoname func(io.ReaderAt) (string, error), version string) (_ File, usable bool) {
	// The name may be a SONAME link, which an upgrade points at another driver.
	if suffix, found := strings.CutPrefix(path.Base(file.Source), file.stem()+".so."); found && !file.hasVersion(version) {
		if major, _, _ := strings.Cut(suffix, "."); suffix != version && len(major) > 2 {
			return File{}, false
		}
		file.Name = path.Base(file.Source)
	}
	library, err := os.Open(file.Source)
	if err != nil {
		return File{}, false
	}
	defer library.Close()
	soname, err := readSoname(library)
	if err != nil {
		return File{}, false
	}
	others := otherNames(file.stem())
	if soname != "" && soname != file.Name && soname == path.Base(soname) && !slices.Contains(others, soname) {
		file.Aliases = []string{soname}
	}
	file.Aliases = append(file.Aliases, others...)
	return file, true
}

func (f File) hasVersion(version string) bool {
	return strings.HasSuffix(f.Name, ".so."+version)
}

// OtherVersion finds the NVML of a driver other than the given one.
func (s Search) OtherVersion(loaded string) (folder, other string) {
	for _, place := range s.Places[Library] {
		folder := place.resolve("")
		for _, name := range namesIn(folder) {
			if other, found := strings.CutPrefix(name, NVML+"."); found && other != loaded && version.IsDrivers(other) {
				return folder, other
			}
		}
	}
	return "", ""
}

// missingNVML explains why the search found no NVML for the loaded module.
func (s Search) missingNVML(version string) error {
	if folder, other := s.OtherVersion(version); other != "" {
		return problem.Causef("the loaded NVIDIA kernel module is version %s, but the libraries in %s are version %s", version, folder, other).
			Remedyf("reboot or reload the module to finish the driver upgrade")
	}
	if place, writable := s.untrustedNVML(version); writable != "" {
		folder := path.Join(place.Root, place.Folder)
		return problem.Causef("the NVIDIA driver in %s is not used, because users other than root can write to %s", folder, writable).
			Remedyf("make it writable by root only, or name the driver's folder in the driver_root setting")
	}
	return problem.Causef("the NVIDIA kernel module %s is loaded, but %s.%s was not found under %s", version, NVML, version, s.Root).
		Remedyf("install the driver's libraries, or say where they are in the driver_root or search_paths setting")
}
