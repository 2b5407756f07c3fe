package hook

import (
	"encoding/json"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/linker/elf"
	"nvshim/gpu/internal/linker/ldcache"
	"nvshim/gpu/internal/rootfs"
	"nvshim/gpu/internal/version"
)

// compatFolder is where CUDA's images keep a newer libcuda, which can run on an
// older kernel module.
const compatFolder = "/usr/local/cuda/compat"

// Compat is the choice between the host's libcuda and the image's. The zero value
// means that the image has none.
type Compat struct {
	// Library is the name of the image's libcuda, if that is used.
	Library string
	Reason  string
}

func chooseCompat(root *rootfs.Root, plan hookargs.Plan) Compat {
	names, _ := root.Names(compatFolder)
	names = slices.DeleteFunc(names, func(name string) bool { return len(cudaVersionOf(name)) < 2 })
	if len(names) == 0 {
		return Compat{}
	}
	objection := plan.CompatVeto
	if len(names) > 1 {
		objection = fmt.Sprintf("there are %d versions of libcuda", len(names))
	}
	if objection == "" {
		objection = compatObjection(root, names[0], plan.DriverVersion)
	}
	if objection != "" {
		return Compat{Reason: fmt.Sprintf("using the host's libcuda %s, not %s: %s", plan.DriverVersion, compatFolder, objection)}
	}
	return Compat{Library: names[0], Reason: fmt.Sprintf("using %s/%s: it is newer than the host's libcuda %s", compatFolder, names[0], plan.DriverVersion)}
}

func cudaVersionOf(name string) version.Version {
	suffix, found := strings.CutPrefix(name, driver.CUDA+".")
	if parsed, valid := version.Parse(suffix); found && valid {
		return parsed
	}
	return nil
}

// compatObjection returns "" if the library suits the host's driver.
func compatObjection(root *rootfs.Root, name, driverVersion string) string {
	host, valid := version.Parse(driverVersion)
	file, info, err := root.OpenRegular(path.Join(compatFolder, name))
	if err != nil || !valid {
		return name + " cannot be read"
	}
	defer file.Close()
	content := io.NewSectionReader(file, 0, info.Size())
	if _, err := elf.Soname(content); err != nil {
		return name + " is " + err.Error()
	}

	offered := cudaVersionOf(name)
	var note struct {
		// Driver lists the major versions of the modules that the library runs on.
		Driver []uint32
	}
	switch hasNote := json.Unmarshal(elf.Note(content, ".note.cuda.fwd_compatibility"), &note) == nil; {
	case offered.Compare(host) <= 0:
		return name + " is not newer"
	case hasNote && !slices.Contains(note.Driver, host[0]):
		return fmt.Sprintf("%s runs only on the drivers %d", name, note.Driver[:min(len(note.Driver), 16)])
	case !hasNote && offered[0] == host[0]:
		return name + " is of the same branch"
	}
	return ""
}

// compatEntries makes the image's libraries win by their place in the cache. They
// are never mounted anywhere: a mount source must not come from the image.
func (m *image) compatEntries() ([]ldcache.Entry, error) {
	if m.compat.Library == "" {
		return nil, nil
	}
	files, err := m.libraryFiles(compatFolder)
	if err != nil {
		return nil, err
	}
	known := map[string]string{}
	entries := m.index(compatFolder, files, known)
	// Otherwise one process could load both the image's libcuda and the host's.
	if known[driver.CUDA] == "" {
		entries = append(entries, ldcache.Native(driver.CUDA, path.Join(compatFolder, m.compat.Library)))
	}
	return entries, nil
}
