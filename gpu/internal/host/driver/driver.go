// Package driver finds the user-space files that belong to the loaded kernel
// module and arranges them as the one folder that containers see.
package driver

import (
	"path"
	"slices"
	"strings"

	"nvshim/gpu/internal/request/capability"
)

// Folder is where every container sees the driver, whatever the host's layout. /usr/local/nvidia
// would not do: CUDA images have it on LD_LIBRARY_PATH, so the host's libraries would take
// precedence over the image's forward-compatibility libraries.
const Folder = "/usr/lib/nvidia-host"

// The libraries that the probe loads.
const (
	NVML = "libnvidia-ml.so"
	CUDA = "libcuda.so"
)

// Kind is a category of the driver's files. Its value is the name of their subfolder of Folder.
type Kind string

// The kinds of file.
const (
	Library   Kind = "lib"
	Library32 Kind = "lib32"
	Tool      Kind = "bin"
	Firmware  Kind = "firmware"
	// Shared files are manifests and data.
	Shared     Kind = "share"
	XorgModule Kind = "xorg"
)

// Kinds lists every Kind.
func Kinds() []Kind {
	return []Kind{Library, Library32, Tool, Firmware, Shared, XorgModule}
}

// Folder returns where a container sees the files of this kind.
func (k Kind) Folder() string {
	return path.Join(Folder, string(k))
}

// File is one file of the driver.
type File struct {
	Kind Kind   `json:"kind"`
	Name string `json:"name"`
	// Aliases are the names of the symbolic links beside a library: its SONAME, if that differs
	// from Name, and other names that programs load it by.
	Aliases []string `json:"aliases,omitempty"`
	// Source is the file's path on the host, free of symbolic links.
	Source string `json:"source,omitempty"`
	// Content is set instead of Source for a manifest that this package generates.
	Content string `json:"content,omitempty"`
}

// Path returns the file's place relative to Folder or to a view.
func (f File) Path() string {
	return path.Join(string(f.Kind), f.Name)
}

// Names returns the file's name and its aliases.
func (f File) Names() []string {
	return append([]string{f.Name}, f.Aliases...)
}

// LoadNames returns the names that a library has in a linker cache, SONAME first.
func (f File) LoadNames() []string {
	if len(f.Aliases) > 0 && strings.HasPrefix(f.Aliases[0], f.stem()+".so.") {
		return f.Aliases
	}
	return f.Names()
}

// stem is a library's name without ".so" and its version.
func (f File) stem() string {
	stem, _, _ := strings.Cut(f.Name, ".so")
	return stem
}

// Driver describes the user-space files of one driver version.
type Driver struct {
	Version string `json:"version"`
	// Root is the folder that the driver is installed under.
	Root string `json:"root"`
	// Files are sorted by Path.
	Files []File `json:"files"`
	// ManagementFiles are given only to management containers, so they are not in the view.
	ManagementFiles []File `json:"managementFiles,omitempty"`
	// StorePaths are the folders of a Nix store that the tools need in order to run.
	StorePaths []string `json:"storePaths,omitempty"`
	// Foreign names the files that were left out because they belong to another driver version.
	Foreign []string `json:"foreign,omitempty"`
	// View is a host folder that holds all the files, laid out like Folder.
	// Without one, each file has to be mounted from its Source.
	View string `json:"view,omitempty"`
	// WhyNoView gives the reason if View is empty.
	WhyNoView string `json:"whyNoView,omitempty"`
}

// Library returns the host path of the library with the given unversioned
// name, or "" if the driver lacks it.
func (d Driver) Library(name string) string {
	for _, f := range d.Files {
		if f.Kind == Library && f.Name == name+"."+d.Version {
			return f.Source
		}
	}
	return ""
}

// HasCUDA reports whether the driver has libcuda. It is false if only the driver's management
// packages are installed.
func (d Driver) HasCUDA() bool {
	return d.Library(CUDA) != ""
}

// HasTool reports whether containers get the program of the given name.
func (d Driver) HasTool(name string) bool {
	return slices.ContainsFunc(d.Files, func(f File) bool { return f.Kind == Tool && f.Name == name })
}

// HasGraphics reports whether the driver has its OpenGL or EGL libraries. The headless packages
// for data centres do not.
func (d Driver) HasGraphics() bool {
	return d.Library("libnvidia-glcore.so") != "" || d.Library("libnvidia-eglcore.so") != ""
}

// Only returns the part of the driver that serves the given capabilities.
func (d Driver) Only(capabilities capability.Set) Driver {
	files := slices.DeleteFunc(slices.Clone(d.Files), func(f File) bool { return !f.serves(capabilities) })
	if len(files) < len(d.Files) {
		d.Files, d.View, d.WhyNoView = files, "", "the container gets only the capabilities "+capabilities.String()
	}
	if !capabilities.Any(capability.Utility | capability.Compute) {
		d.StorePaths = nil
	}
	return d
}

// ForManagement returns the driver with its ManagementFiles among its Files.
func (d Driver) ForManagement() Driver {
	if len(d.ManagementFiles) == 0 {
		return d
	}
	files := fileSet{}
	for _, f := range slices.Concat(d.ManagementFiles, d.Files) {
		files[f.identity()] = f
	}
	d.Files, d.View, d.WhyNoView = files.sorted(), "", "a management container gets more than the view holds"
	return d
}

// FirmwareFolder returns where the kernel looks for a version's firmware.
func FirmwareFolder(version string) string {
	return path.Join("/lib/firmware/nvidia", version)
}
