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
// means that the image has no libcuda in its forward-compatibility folder.
type Compat struct {
	// Library is the name of the image's libcuda, if that is used.
	Library string
	// Reason explains the choice, for the log.
	Reason string
}

func chooseCompat(root *rootfs.Root, plan hookargs.Plan) Compat {
	names, _ := root.Names(compatFolder)
	names = slices.DeleteFunc(names, func(name string) bool { return len(cudaVersionOf(name)) < 2 })
	if len(names) == 0 {
		return Compat{}
	}
	reason := plan.CompatVeto
	if len(names) > 1 {
		reason = fmt.Sprintf("there are %d versions of libcuda", len(names))
	}
	if reason == "" {
		reason = whyUnusable(root, names[0], plan.DriverVersion)
	}
	if reason != "" {
		return Compat{Reason: fmt.Sprintf("using the host's libcuda %s, not %s: %s", plan.DriverVersion, compatFolder, reason)}
	}
	return Compat{Library: names[0], Reason: fmt.Sprintf("using %s/%s: it is newer than the host's libcuda %s", compatFolder, names[0], plan.DriverVersion)}
}

// cudaVersionOf returns the version in the file name of a libcuda, or nil for any other name.
func cudaVersionOf(name string) version.Version {
	suffix, found := strings.CutPrefix(name, driver.CUDA+".")
	parsed, valid := version.Parse(suffix)
	if found && valid {
		return parsed
	}
	return nil
}

// whyUnusable says why the image's libcuda must not be used with the host's driver.
// It returns "" if the library can be used.
func whyUnusable(root *rootfs.Root, name, driverVersion string) string {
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
		// Driver lists the major versions of the kernel modules that the library runs on.
		Driver []uint32
	}
	hasNote := json.Unmarshal(elf.Note(content, ".note.cuda.fwd_compatibility"), &note) == nil
	switch {
	case offered.Compare(host) <= 0:
		return name + " is not newer"
	case hasNote && !slices.Contains(note.Driver, host[0]):
		return fmt.Sprintf("%s runs only on the drivers %d", name, note.Driver[:min(len(note.Driver), 16)])
	case !hasNote && offered[0] == host[0]:
		return name + " is of the same branch"
	}
	return ""
}

// compatEntries returns cache entries for the image's forward-compatibility libraries, if
// they were chosen. They take effect by coming first in the cache. They are never
// mounted, because a mount source must not come from the image.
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
	// The name libcuda.so must lead to the image's library too. Otherwise one process could
	// load both the image's libcuda and the host's.
	if known[driver.CUDA] == "" {
		entries = append(entries, ldcache.Native(driver.CUDA, path.Join(compatFolder, m.compat.Library)))
	}
	return entries, nil
}
