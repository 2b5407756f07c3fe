package simgpu

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"nvshim/integration/internal/shell"
)

// Layout says where one kind of installation puts the driver's files. Its folders are under
// Root.
type Layout struct {
	Root                   string
	Libraries, Libraries32 string
	// GraphicsLibraries and VDPAU default to Libraries.
	GraphicsLibraries, VDPAU string
	Tools, Firmware          string
	// Shared holds vulkan/ and nvidia/.
	Shared, Xorg string
	// VulkanLibrary is the library that the Vulkan manifests name. The default is
	// libGLX_nvidia.so.0.
	VulkanLibrary string
	// VulkanManifest is the file name of the Vulkan manifest. The default is
	// nvidia_icd.json.
	VulkanManifest string
	// ToolFlags are added when nvidia-smi is linked.
	ToolFlags []string
}

// Installer is the layout of NVIDIA's own installer on a Debian-style host.
func Installer() Layout {
	return Layout{
		Libraries: LibraryDir(), Libraries32: "/usr/lib/i386-linux-gnu", Tools: "/usr/bin", Firmware: "/lib/firmware",
		VDPAU: LibraryDir() + "/vdpau", Shared: "/usr/share", Xorg: "/usr/lib/xorg/modules/drivers",
	}
}

func (l Layout) path(elements ...string) string {
	return filepath.Join("/", l.Root, filepath.Join(elements...))
}

// The libraries of a full driver besides NVML and libcuda, as "stem:SONAME's suffix".
// V stands for the driver's version.
const (
	computeLibraries = `libcudadebugger:1 libnvidia-cfg:1 libnvidia-nscq:2 libnvidia-opencl:1 libnvidia-gpucomp:V libnvidia-ptxjitcompiler:1
		libnvidia-allocator:1 libnvidia-pkcs11:V libnvidia-pkcs11-openssl3:V libnvidia-nvvm:4 libnvidia-tileiras:V libnvidia-ifr:1
		libnvidia-encode:1 libnvidia-opticalflow:1 libnvcuvid:1 libnvidia-ngx:1`
	graphicsLibraries = `libnvidia-eglcore:V libnvidia-glcore:V libnvidia-tls:V libnvidia-glsi:V libnvidia-fbc:1 libnvidia-rtcore:V libnvoptix:1
		libGLX_nvidia:0 libEGL_nvidia:0 libGLESv2_nvidia:2 libGLESv1_CM_nvidia:1 libnvidia-glvkspirv:V libnvidia-present:V`
)

// Install installs a driver of the usual size, with over 50 files. Except for the core files
// that InstallDriver also writes, they are stubs, which load and do nothing.
func (l Layout) Install(version string) error {
	graphics := cmp.Or(l.GraphicsLibraries, l.Libraries)
	native, err := newStub()
	errs := []error{err, l.installCore(version, nil), l.installManifests(version)}
	for folder, list := range map[string]string{l.Libraries + "/": computeLibraries, graphics: graphicsLibraries} {
		for entry := range strings.FieldsSeq(list) {
			stem, suffix, _ := strings.Cut(entry, ":")
			errs = append(errs, native.install(l.path(folder), stem+".so."+version, stem+".so."+strings.Replace(suffix, "V", version, 1)))
		}
	}
	errs = append(errs,
		native.install(l.path(l.Libraries), "libnvidia-nvvm70.so.4", "libnvidia-nvvm70.so.4"),
		native.install(l.path(cmp.Or(l.VDPAU, l.Libraries)), "libvdpau_nvidia.so."+version, "libvdpau_nvidia.so.1"),
		shell.Link(l.path(l.Libraries, "libnvidia-ngx.so"), "libnvidia-ngx.so."+version),
		native.install(l.path(graphics), "libnvidia-vulkan-producer.so."+version, ""),
		shell.WriteFile(l.path(l.Firmware, "nvidia", version, "gsp_tu10x.bin"), "simulated firmware\n", 0o644))
	for _, platform := range []string{"gbm", "wayland", "xcb", "xlib"} {
		errs = append(errs, native.install(l.path(graphics), "libnvidia-egl-"+platform+".so.1.1.3", "libnvidia-egl-"+platform+".so.1"))
	}
	for _, tool := range []string{"nvidia-debugdump", "nvidia-persistenced", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"} {
		errs = append(errs, shell.WriteFile(l.path(l.Tools, tool), "#!/bin/sh\necho simulated "+tool+" "+version+"\n", 0o755))
	}
	if l.Xorg != "" {
		errs = append(errs, native.install(l.path(l.Xorg), "nvidia_drv.so", ""), native.install(l.path(l.Xorg), "libglxserver_nvidia.so."+version, ""))
	}
	if l.Libraries32 != "" && runtime.GOARCH == "amd64" {
		narrow, err := newStub("-m32")
		errs = append(errs, err)
		for _, stem := range []string{"libcuda", "libnvidia-ml", "libnvidia-encode"} {
			errs = append(errs, narrow.install(l.path(l.Libraries32), stem+".so."+version, stem+".so.1"))
		}
	}
	return errors.Join(errs...)
}

func (l Layout) installManifests(version string) error {
	if l.Shared == "" {
		return nil
	}
	library := cmp.Or(l.VulkanLibrary, "libGLX_nvidia.so.0")
	return errors.Join(
		shell.WriteFile(l.path(l.Shared, "vulkan/icd.d", cmp.Or(l.VulkanManifest, "nvidia_icd.json")),
			fmt.Sprintf(`{"file_format_version": "1.0.1", "ICD": {"library_path": %q, "api_version": "1.3.277"}}`, library), 0o644),
		shell.WriteFile(l.path(l.Shared, "vulkan/implicit_layer.d/nvidia_layers.json"),
			fmt.Sprintf(`{"file_format_version": "1.0.1", "layers": [{"name": "VK_LAYER_NV_optimus", "library_path": %q},
			{"name": "VK_LAYER_NV_present", "library_path": "libnvidia-present.so.%s"}, {"name": "gone", "library_path": "libgone.so.1"}]}`, library, version), 0o644),
		shell.WriteFile(l.path(cmp.Or(strings.TrimSuffix(l.Shared, "/"), "/usr/share"), "nvidia/nvoptix.bin"), "simulated weights\n", 0o644))
}

// Stubs puts count libraries that do nothing in folder, each with its SONAME link.
func Stubs(folder string, count int) error {
	s, err := newStub()
	for i := 0; i < count && err == nil; i++ {
		soname := fmt.Sprintf("libfiller%d.so.1", i)
		err = s.install(folder, soname+".0", soname)
	}
	return err
}

// stub is a library whose SONAME is a placeholder. Patching it is far quicker than
// running gcc for each file.
type stub string

var sonamePlaceholder = strings.Repeat("#", 64)

func newStub(flags ...string) (stub, error) {
	const path = "/tmp/stub.so"
	defer os.Remove(path)
	err := shell.Compile(path, "int stub;", append(flags, "-shared", "-fPIC", "-nostdlib", "-s", "-Wl,-z,noseparate-code,-z,max-page-size=4096", "-Wl,-soname,"+sonamePlaceholder)...)
	content, readErr := os.ReadFile(path)
	return stub(content), cmp.Or(err, readErr)
}

// write puts the stub at path. If soname is empty, the library has no SONAME.
func (s stub) write(path, soname string) error {
	if soname == "" {
		return shell.Compile(path, "int stub;", "-shared", "-fPIC", "-nostdlib")
	}
	padded := soname + strings.Repeat("\x00", len(sonamePlaceholder)-len(soname))
	return shell.WriteFile(path, strings.Replace(string(s), sonamePlaceholder, padded, 1), 0o755)
}

// install writes the stub into folder. If soname differs from name, it also creates the
// SONAME link.
func (s stub) install(folder, name, soname string) error {
	err := s.write(filepath.Join(folder, name), soname)
	if soname == "" || soname == name {
		return err
	}
	return errors.Join(err, shell.Link(filepath.Join(folder, soname), name))
}
