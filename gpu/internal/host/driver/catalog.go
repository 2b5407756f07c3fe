package driver

import (
	"strings"

	"nvshim/gpu/internal/request/capability"
)

const (
	computing = capability.Compute | capability.Video
	rendering = capability.Graphics | capability.Display
)

// libraryUse returns the capabilities that need a library. It returns none for a library that is
// not listed here, such as one that a later driver adds.
func libraryUse(stem string) capability.Set {
	switch strings.TrimPrefix(stem, "libnvidia-") {
	case "ml", "cfg", "nscq", "libnvsdm", "sandboxutils":
		return capability.Utility
	case "libcuda", "libcudadebugger", "opencl", "ptxjitcompiler", "fatbinaryloader", "compiler",
		"pkcs11", "pkcs11-openssl3", "nvvm", "nvvm70", "tileiras", "libnvcuextend":
		return computing
	case "gpucomp", "allocator":
		return computing | rendering
	case "libvdpau_nvidia", "encode", "opticalflow", "libnvcuvid":
		return capability.Video
	case "eglcore", "glcore", "tls", "glsi", "fbc", "ifr", "rtcore", "libnvoptix", "glvkspirv", "cbl", "present", "api", "vksc-core",
		"libGLX_nvidia", "libEGL_nvidia", "libGLESv2_nvidia", "libGLESv1_CM_nvidia", "vulkan-producer",
		"egl-gbm", "egl-wayland", "egl-wayland2", "egl-xcb", "egl-xlib":
		return rendering
	case "ngx":
		return capability.NGX
	}
	return 0
}

// toolUse returns the capabilities that need a program. It returns none for a program that is not
// part of the driver.
func toolUse(name string) capability.Set {
	switch name {
	case "nvidia-smi", "nvidia-debugdump", "nvidia-persistenced", "nv-fabricmanager":
		return capability.Utility
	case "nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-imex", "nvidia-imex-ctl":
		return capability.Compute
	case "nvidia-xconfig":
		return rendering
	}
	return 0
}

// serves reports whether a container with the given capabilities needs the file.
func (f File) serves(capabilities capability.Set) bool {
	if capabilities == capability.All {
		return true
	}
	switch f.Kind {
	case Library:
		return capabilities.Any(libraryUse(f.stem()))
	case Library32:
		return capabilities.Any(capability.Compat32) && capabilities.Any(libraryUse(f.stem()))
	case Tool:
		return capabilities.Any(toolUse(f.Name))
	case Firmware:
		return true
	case Shared, XorgModule:
		if f.Name == openCLManifest {
			return capabilities.Any(computing)
		}
	}
	return capabilities.Any(rendering)
}

// matches reports whether a file of this name can belong to the given version.
func (k Kind) matches(name, version string) bool {
	switch k {
	case Library, Library32:
		stem, _, numbered := strings.Cut(name, ".so.")
		isLibrary := numbered && strings.HasPrefix(name, "lib") && stem != glxServer
		return isLibrary && (strings.HasSuffix(name, ".so."+version) || hasOwnVersion(stem))
	case Firmware:
		// Distributions may ship the images compressed, as .bin.xz or .bin.zst.
		return (strings.HasPrefix(name, "gsp") || strings.HasPrefix(name, "ucodes")) && strings.Contains(name, ".bin")
	case Tool:
		return toolUse(name) != 0
	case Shared:
		return name == vulkanManifest || name == vulkanArchManifest || name == vulkanLayers || name == optixData
	case XorgModule:
		return name == "nvidia_drv.so" || name == glxServer+".so."+version
	}
	return false
}

const glxServer = "libglxserver_nvidia"

// hasOwnVersion reports whether a library's file name may end in a version other than the
// driver's.
func hasOwnVersion(stem string) bool {
	switch stem {
	case "libnvidia-nvvm", "libnvidia-nvvm70", "libnvidia-api", "libGLX_nvidia":
		return true
	}
	return strings.HasPrefix(stem, "libnvidia-egl-")
}

// otherNames returns the names, other than its SONAME, by which programs load a library.
func otherNames(stem string) []string {
	switch stem {
	case "libcuda", "libnvidia-ml", "libnvidia-opticalflow", "libnvidia-encode", "libnvcuvid", "libnvidia-vulkan-producer", "libvdpau_nvidia", glxServer:
		return []string{stem + ".so"}
	case "libGLX_nvidia":
		return []string{"libGLX_indirect.so.0"}
	}
	return nil
}
