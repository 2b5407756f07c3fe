package hook

import (
	"encoding/json"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"nvshim/gpu/internal/host/driver"
	"nvshim/internal/problem"
)

// The limits on what is read of the image's manifests.
const (
	maxManifestSize    = 64 << 10
	maxManifestsToRead = 16
)

// manifestLinks says where the image gets links to the driver's manifests.
type manifestLinks struct {
	// places maps the name of a manifest to the paths of its links.
	places map[string][]string
	// surplus are links of an earlier run, through which a scan would find the driver again.
	surplus []string
}

// manifestState is what the image has at a manifest's path.
type manifestState int

const (
	// unusable is nothing at all, or a file that does not lead to the driver.
	unusable manifestState = iota
	// shipped is a manifest of the image or of a volume that leads to the driver, or that has our
	// manifest's name and leads to a library of the image. It stays, because it may differ from
	// ours on purpose, as by naming a wrapper or the library that needs no X11.
	shipped
	// linked is the link of an earlier run.
	linked
)

// planManifests gives each manifest every path that the container's environment names, and one
// path at which its loader's scan finds it.
//
// Programs name both /etc/vulkan and /usr/share/vulkan. But Vulkan's loader scans both folders,
// and would then list each GPU twice. So the environment and the image decide which one is used.
func (m *image) planManifests() manifestLinks {
	links := manifestLinks{places: map[string][]string{}}
	for _, f := range m.plan.Files {
		loader := f.Loader()
		if loader == nil {
			continue
		}
		places, isScanned := m.namedPlaces(f, loader)
		place := path.Join(loader.Folders[0], f.Name)
		if loader.Libraries == nil {
			links.places[f.Name] = append(places, place)
			continue
		}

		var earlier []string
		for _, file := range m.nvidiaManifests(loader, path.Ext(f.Name)) {
			state := m.inspect(file, f, loader)
			isScanned = isScanned || state == shipped
			// An image that has such a file may also name it, as in a script.
			if state != shipped && f.IsManifestName(path.Base(file)) && m.root.CheckOwn(file) == nil {
				place = file
				if state == linked {
					earlier = append(earlier, file)
				}
			}
		}
		if !isScanned {
			places = append(places, place)
		}
		links.places[f.Name] = places
		links.surplus = append(links.surplus, slices.DeleteFunc(earlier, func(file string) bool { return slices.Contains(places, file) })...)
	}
	return links
}

// namedPlaces returns those of the named paths that need a link to the manifest f. It also
// reports whether a scan will find the driver at a named path.
func (m *image) namedPlaces(f driver.File, loader *driver.Loader) (places []string, isScanned bool) {
	for _, file := range m.plan.NamedManifests {
		if !f.IsManifestName(path.Base(file)) {
			continue
		}
		scanned := slices.IndexFunc(loader.Folders, func(folder string) bool { return m.isSameFolder(folder, path.Dir(file)) })
		if scanned >= 0 {
			file = path.Join(loader.Folders[scanned], path.Base(file))
		}
		if m.inspect(file, f, loader) != shipped {
			err := m.root.CheckOwn(file)
			// Whoever sets a variable need not be root in the container, and some folders have an
			// effect by merely existing, as /etc/nologin does.
			if err == nil && scanned < 0 && !m.exists(path.Dir(file)) {
				err = problem.Causef("the image has no folder %q", path.Dir(file)).Remedyf("create it in the image, or name a file in %s", loader.Folders[0])
			}
			if err != nil {
				m.warnings = append(m.warnings, fmt.Errorf("add the manifest that the environment names: %w", err))
				continue
			}
			places = append(places, file)
		}
		isScanned = isScanned || scanned >= 0
	}
	return places, isScanned
}

// isSameFolder reports whether two paths lead to one folder, which need not exist yet.
func (m *image) isSameFolder(a, b string) bool {
	resolved := m.root.RealPath(a)
	return resolved != "" && resolved == m.root.RealPath(b)
}

// nvidiaManifests returns the files in a loader's folders whose names suggest NVIDIA's driver,
// in the order of the folders. Images with Mesa have many others, which are not worth reading.
func (m *image) nvidiaManifests(loader *driver.Loader, extension string) []string {
	var files []string
	for _, folder := range loader.Folders {
		// The loader also skips a folder that it cannot read.
		names, _ := m.root.Names(folder)
		names = slices.DeleteFunc(names, func(name string) bool {
			return !strings.Contains(strings.ToLower(name), "nvidia") || path.Ext(name) != extension
		})
		slices.Sort(names)
		for _, name := range names[:min(len(names), maxManifestsToRead)] {
			files = append(files, path.Join(folder, name))
		}
	}
	return files
}

func (m *image) inspect(file string, f driver.File, loader *driver.Loader) manifestState {
	content, info, err := m.root.ReadFile(file, maxManifestSize)
	if err != nil || len(content) == 0 {
		return unusable
	}
	ours, err := m.root.Stat(path.Join(driver.Folder, f.Path()))
	switch {
	// A link that the hook cannot have made is as good as a file.
	case err == nil && os.SameFile(info, ours) && f.IsManifestName(path.Base(file)) && m.root.CheckOwn(file) == nil:
		return linked
	case loader.Libraries == nil:
		return shipped
	}
	library := libraryIn(file, content)
	if m.isDriverLibrary(library, loader.Libraries) || (f.IsManifestName(path.Base(file)) && m.isImageLibrary(library, loader.Libraries)) {
		return shipped
	}
	return unusable
}

// libraryIn returns the library that a manifest of Vulkan or OpenCL names for this machine's
// programs, as an absolute path or a bare name. It returns "" if the loader would skip the manifest.
func libraryIn(file string, content []byte) string {
	if path.Ext(file) != ".json" {
		return strings.TrimSuffix(string(content), "\n")
	}
	var manifest struct {
		Format string `json:"file_format_version"`
		ICD    struct {
			Library string `json:"library_path"`
			API     string `json:"api_version"`
			Bits    string `json:"library_arch"`
		}
	}
	if json.Unmarshal(content, &manifest) != nil || manifest.Format == "" || manifest.ICD.API == "" || manifest.ICD.Bits == "32" {
		return ""
	}
	library := manifest.ICD.Library
	if strings.Contains(library, "/") && !path.IsAbs(library) {
		return path.Dir(file) + "/" + library
	}
	return library
}

// isDriverLibrary reports whether loading library gives one of the driver's libraries with the
// given stems. A manifest that was copied from a host often has a path that the image lacks.
func (m *image) isDriverLibrary(library string, stems []string) bool {
	matches := func(file string) bool {
		folder, name := path.Split(file)
		return hasStem(name, stems) && m.driverHasLibrary(name) &&
			(folder == "" || m.isSameFolder(folder, driver.Library.Folder()) || m.isSameFolder(folder, m.libraryFolder()))
	}
	// The path is tried as it is first, because the hook replaces a link that has a library's name.
	return matches(library) || (path.IsAbs(library) && matches(m.root.RealPath(library)))
}

// isImageLibrary reports whether library is a file of the image or of a volume. Another version of
// one of the driver's libraries does not count, because it cannot work with the loaded module.
func (m *image) isImageLibrary(library string, stems []string) bool {
	// A bare name is taken on trust, because the container's LD_LIBRARY_PATH may lead to it.
	if strings.Contains(library, "/") {
		info, err := m.root.Stat(library)
		if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
			return false
		}
		library = path.Base(m.root.RealPath(library))
	}
	return library != "" && (!hasStem(library, stems) || m.driverHasLibrary(library))
}

func (m *image) driverHasLibrary(name string) bool {
	return slices.ContainsFunc(m.plan.Files, func(f driver.File) bool { return f.Kind == driver.Library && slices.Contains(f.Names(), name) })
}

func hasStem(name string, stems []string) bool {
	stem, _, _ := strings.Cut(name, ".so")
	return slices.Contains(stems, stem)
}

// remove unlinks one of the image's files.
func (m *image) remove(file string) error {
	dir, err := m.root.MakeDir(path.Dir(file))
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Remove(path.Base(file))
}
