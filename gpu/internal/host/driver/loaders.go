package driver

import (
	"path"
	"slices"
	"strings"
)

// Loader is a library of the image that finds the driver through manifests.
type Loader struct {
	// Folders are those that it scans. A manifest usually goes into the first, as it does under
	// NVIDIA's toolkit.
	Folders []string
	// Libraries is set for a loader that lists each GPU once for every manifest that it finds. It
	// holds the stems of the driver's libraries that such a manifest can name.
	Libraries []string
	// variables hold lists of files or folders that it reads instead of scanning. A variable that
	// only adds to the scan is not among them, because the scan finds the driver anyway.
	variables []string
}

// The loaders. libglvnd skips a library that it has loaded already, and Vulkan's loader skips a
// layer whose name it has seen. Nothing like that is done for the drivers of Vulkan and OpenCL.
var (
	vulkanDriverLoader = &Loader{
		Folders:   vulkanFolders("icd.d"),
		Libraries: []string{"libGLX_nvidia", "libEGL_nvidia"},
		variables: []string{"VK_DRIVER_FILES", "VK_ICD_FILENAMES"},
	}
	vulkanLayerLoader = &Loader{
		Folders:   vulkanFolders("implicit_layer.d"),
		variables: []string{"VK_IMPLICIT_LAYER_PATH", "VK_LAYER_PATH"},
	}
	openCLLoader = &Loader{
		Folders:   []string{"/etc/OpenCL/vendors"},
		Libraries: []string{"libnvidia-opencl"},
		variables: []string{"OCL_ICD_VENDORS"},
	}
	eglVendorLoader = &Loader{
		Folders:   []string{"/usr/share/glvnd/egl_vendor.d", "/etc/glvnd/egl_vendor.d"},
		variables: []string{"__EGL_VENDOR_LIBRARY_FILENAMES", "__EGL_VENDOR_LIBRARY_DIRS"},
	}
	eglPlatformLoader = &Loader{
		Folders:   []string{"/usr/share/egl/egl_external_platform.d", "/etc/egl/egl_external_platform.d"},
		variables: []string{"__EGL_EXTERNAL_PLATFORM_CONFIG_FILENAMES", "__EGL_EXTERNAL_PLATFORM_CONFIG_DIRS"},
	}
)

func vulkanFolders(kind string) []string {
	return []string{"/etc/vulkan/" + kind, "/etc/xdg/vulkan/" + kind, "/usr/local/share/vulkan/" + kind, "/usr/share/vulkan/" + kind}
}

// Loader returns the loader that reads the file, or nil if the file is not a manifest.
func (f File) Loader() *Loader {
	for _, shared := range sharedFiles() {
		if f.Kind == Shared && shared.name == f.Name {
			return shared.loader
		}
	}
	return nil
}

// IsManifestName reports whether NVIDIA's packages use name for the manifest f.
func (f File) IsManifestName(name string) bool {
	return name == f.Name || (name == vulkanArchManifest && f.Name == vulkanManifest)
}

// NamedManifests returns the paths at which a container's environment expects the driver's
// manifests. A folder counts only if its loader usually scans it, because naming another is a
// way to choose other drivers.
func NamedManifests(getenv func(name string) string) []string {
	// The environment is untrusted, and each path becomes an argument of the hook and a link.
	const maxPaths, maxLength = 32, 255
	var paths []string
	for _, shared := range sharedFiles() {
		if shared.loader == nil {
			continue
		}
		for _, variable := range shared.loader.variables {
			for entry := range strings.SplitSeq(getenv(variable), ":") {
				if !path.IsAbs(entry) || len(entry) > maxLength {
					continue
				}
				named := path.Clean(entry)
				if slices.Contains(shared.loader.Folders, named) {
					named = path.Join(named, shared.name)
				}
				if (File{Name: shared.name}).IsManifestName(path.Base(named)) && !slices.Contains(paths, named) && len(paths) < maxPaths {
					paths = append(paths, named)
				}
			}
		}
	}
	return paths
}
