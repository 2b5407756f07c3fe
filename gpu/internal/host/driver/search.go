package driver

import (
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/userns"

	"nvshim/gpu/internal/linker/elf"
	"nvshim/gpu/internal/rootfs"
	"nvshim/gpu/internal/version"
	"nvshim/internal/problem"
	"nvshim/internal/rootless"
)

// Place is a folder to search. Symbolic links in it are resolved inside Root.
type Place struct {
	Root, Folder string
	// rootOnly, if it is set, hides the entries that a user other than root can replace.
	rootOnly *writeCheck
}

// resolve returns the host path of an entry, free of links, or "" if there is
// none. The name "" stands for the folder.
func (p Place) resolve(name string) string {
	// Look up the path only once, so that the path that is checked is the one that is returned.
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

// Search says where to look for each kind of file. If a file is in several places, the first one
// is used.
type Search struct {
	Root   string
	Places map[Kind][]Place
	// watched are host folders that are not searched, but whose changes can affect the result.
	watched []string
}

// Folders returns the host folders whose changes can affect the result, without duplicates.
func (s Search) Folders() []string {
	folders := slices.Clone(s.watched)
	if s.Root != "/" {
		folders = append(folders, s.Root)
	}
	for _, places := range s.Places {
		for _, place := range places {
			folders = append(folders, path.Join(place.Root, place.Folder))
			// Under another root, a plain stat would resolve an absolute link against the host's
			// root. So add the resolved folder too.
			resolved := place.resolve("")
			if place.Root != "/" && resolved != "" {
				folders = append(folders, resolved)
			}
		}
	}
	slices.Sort(folders)
	return slices.Compact(folders)
}

// fileSet holds files by identity.
type fileSet map[string]File

// identity is the file's path without its version. A driver has at most one file of each
// identity.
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
				_, seen := files[file.identity()]
				if !usable || seen {
					continue
				}
				// If the host has an unversioned link to the library, containers get it too.
				unversioned := file.stem() + ".so"
				if kind != XorgModule && !slices.Contains(file.Names(), unversioned) && place.resolve(unversioned) == file.Source {
					file.Aliases = append(file.Aliases, unversioned)
				}
				files[file.identity()] = file
			}
		}
	}
	return files
}

// findManagement returns the libraries that only a management container gets. Their names have no
// driver version. libibmad and libibumad belong to the host's rdma-core package, and in any other
// container they would hide the image's own copies.
func (s Search) findManagement() []File {
	var files []File
	for _, name := range []string{"libnvsdm.so.1", "libibmad.so.5", "libibumad.so.3"} {
		for _, place := range s.Places[Library] {
			file := File{Kind: Library, Name: name, Source: place.resolve(name)}
			if isNativeLibrary(file.Source) {
				files = append(files, file)
				break
			}
		}
		// The rdma-core libraries are needed only by libnvsdm.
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

// namesIn lists a folder. It treats an unreadable folder as empty, because most folders of a
// search do not exist on any given host.
func namesIn(folder string) []string {
	entries, _ := os.ReadDir(folder)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

func describe(kind Kind, name, source, version string) (file File, usable bool) {
	info, err := os.Stat(source)
	if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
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
	// The name may be a SONAME link, which an upgrade has pointed at another driver's library.
	// A driver's version has three digits before its first dot. A library's own has fewer.
	suffix, found := strings.CutPrefix(path.Base(file.Source), file.stem()+".so.")
	if found && !file.hasVersion(version) {
		major, _, _ := strings.Cut(suffix, ".")
		if suffix != version && len(major) > 2 {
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

// OtherVersion looks for an NVML whose version is not the loaded module's. It returns that
// library's folder and version, or empty strings.
func (s Search) OtherVersion(loaded string) (folder, other string) {
	for _, place := range s.Places[Library] {
		folder := place.resolve("")
		for _, name := range namesIn(folder) {
			other, found := strings.CutPrefix(name, NVML+".")
			if found && other != loaded && version.IsDrivers(other) {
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
		if rootless.Active() && userns.RunningInUserNS() {
			return problem.Causef("the NVIDIA driver in %s is not used, because a rootless engine cannot tell whether root owns it", folder).
				Remedyf(`run "sudo nvshim probe", or name the driver's folder in the driver_root setting`)
		}
		return problem.Causef("the NVIDIA driver in %s is not used, because users other than root can write to %s", folder, writable).
			Remedyf("make it writable by root only, or name the driver's folder in the driver_root setting")
	}
	return problem.Causef("the NVIDIA kernel module %s is loaded, but %s.%s was not found under %s", version, NVML, version, s.Root).
		Remedyf("install the driver's libraries, or say where they are in the driver_root or search_paths setting")
}
