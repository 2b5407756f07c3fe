package driver

import (
	"encoding/json"
	"fmt"
	"os"
	"path"
	"slices"

	"nvshim/gpu/internal/linker/platform"
)

const (
	vulkanManifest     = "nvidia_icd.json"
	vulkanArchManifest = "nvidia_icd." + platform.Arch + ".json"
	vulkanLayers       = "nvidia_layers.json"
	openCLManifest     = "nvidia.icd"
	optixData          = "nvoptix.bin"
	xorgConfig         = "10-nvidia.conf"

	vulkanLibrary = "libGLX_nvidia.so.0"
)

// sharedFile is a file of kind Shared.
type sharedFile struct {
	name string
	// A manifest has a loader. Any other file has a folder, in which programs look for it.
	loader *Loader
	folder string
	// eglLibrary is set for an EGL manifest, whose only content is this library's name.
	eglLibrary string
}

func sharedFiles() []sharedFile {
	return []sharedFile{
		{name: vulkanManifest, loader: vulkanDriverLoader},
		{name: vulkanLayers, loader: vulkanLayerLoader},
		{name: openCLManifest, loader: openCLLoader},
		{name: optixData, folder: "/usr/share/nvidia"},
		{name: xorgConfig, folder: "/usr/share/X11/xorg.conf.d"},
		{name: "10_nvidia.json", loader: eglVendorLoader, eglLibrary: "libEGL_nvidia.so.0"},
		{name: "09_nvidia_wayland2.json", loader: eglPlatformLoader, eglLibrary: "libnvidia-egl-wayland2.so.1"},
		{name: "10_nvidia_wayland.json", loader: eglPlatformLoader, eglLibrary: "libnvidia-egl-wayland.so.1"},
		{name: "15_nvidia_gbm.json", loader: eglPlatformLoader, eglLibrary: "libnvidia-egl-gbm.so.1"},
		{name: "20_nvidia_xcb.json", loader: eglPlatformLoader, eglLibrary: "libnvidia-egl-xcb.so.1"},
		{name: "20_nvidia_xlib.json", loader: eglPlatformLoader, eglLibrary: "libnvidia-egl-xlib.so.1"},
	}
}

// SharedFolders maps the name of each file of kind Shared to the folders in which programs look
// for it. Only a manifest has more than one.
func SharedFolders() map[string][]string {
	folders := map[string][]string{}
	for _, f := range sharedFiles() {
		folders[f.name] = []string{f.folder}
		if f.loader != nil {
			folders[f.name] = f.loader.Folders
		}
	}
	return folders
}

// writeManifests replaces the host's manifests with ones that name only libraries in the set.
// They name each library without a folder, because the host's paths do not exist in an image.
func (s fileSet) writeManifests() {
	set := func(name, content string) {
		file := File{Kind: Shared, Name: name, Content: content}
		delete(s, file.identity())
		if content != "" {
			s[file.identity()] = file
		}
	}
	onlyWith := func(library, content string) string {
		if !s.hasLibrary(library) {
			return ""
		}
		return content
	}

	icd := s.portableManifest(vulkanManifest)
	if icd == "" {
		// For an api_version of 1.1 or later, the Vulkan loader asks the library which version it
		// really supports.
		icd = onlyWith(vulkanLibrary, `{"ICD":{"api_version":"1.3.0","library_path":"`+vulkanLibrary+`"},"file_format_version":"1.0.0"}`+"\n")
	}
	set(vulkanManifest, icd)
	set(vulkanLayers, s.portableManifest(vulkanLayers))
	set(openCLManifest, onlyWith("libnvidia-opencl.so.1", "libnvidia-opencl.so.1\n"))
	for _, f := range sharedFiles() {
		if f.eglLibrary != "" {
			set(f.name, onlyWith(f.eglLibrary, fmt.Sprintf(`{"file_format_version":"1.0.0","ICD":{"library_path":%q}}`+"\n", f.eglLibrary)))
		}
	}
	if _, found := s[File{Kind: XorgModule, Name: "nvidia_drv.so"}.identity()]; found {
		set(xorgConfig, fmt.Sprintf("Section \"OutputClass\"\n\tIdentifier \"nvidia\"\n\tMatchDriver \"nvidia-drm\"\n\tDriver \"nvidia\"\n\tModulePath %q\nEndSection\n", XorgModule.Folder()))
	}
}

func (s fileSet) hasLibrary(name string) bool {
	file, found := s[File{Kind: Library, Name: name}.identity()]
	return found && slices.Contains(file.Names(), name)
}

type jsonObject map[string]json.RawMessage

// portableManifest rewrites one of the host's Vulkan manifests. It returns "" if
// there is none, or if it names no library of the set.
func (s fileSet) portableManifest(name string) string {
	text, _ := os.ReadFile(s[File{Kind: Shared, Name: name}.identity()].Source)
	var manifest jsonObject
	if json.Unmarshal(text, &manifest) != nil {
		return ""
	}
	usable := false
	// Marshal cannot fail below, because the values have just been decoded.
	for _, key := range []string{"ICD", "layer"} {
		var entry jsonObject
		if json.Unmarshal(manifest[key], &entry) == nil && s.makePortable(entry) {
			manifest[key], _ = json.Marshal(entry)
			usable = true
		}
	}
	var layers []jsonObject
	if json.Unmarshal(manifest["layers"], &layers) == nil {
		layers = slices.DeleteFunc(layers, func(layer jsonObject) bool { return !s.makePortable(layer) })
		manifest["layers"], _ = json.Marshal(layers)
		usable = len(layers) > 0
	}
	if !usable {
		return ""
	}
	text, _ = json.Marshal(manifest)
	return string(text) + "\n"
}

// makePortable replaces the library's path in a manifest's entry with a name that has no folder.
// It returns false, and changes nothing, if the library is not in the set.
func (s fileSet) makePortable(entry jsonObject) bool {
	var library string
	if json.Unmarshal(entry["library_path"], &library) != nil {
		return false
	}
	file, found := s[File{Kind: Library, Name: path.Base(library)}.identity()]
	if !found {
		return false
	}
	entry["library_path"], _ = json.Marshal(file.LoadNames()[0])
	// A name without a folder works for 32-bit programs too.
	delete(entry, "library_arch")
	return true
}
