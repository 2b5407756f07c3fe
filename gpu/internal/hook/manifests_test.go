package hook

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/linker/platform"
	"nvshim/gpu/internal/ocispec"
)

const (
	etcICD   = "/etc/vulkan/icd.d/nvidia_icd.json"
	shareICD = "/usr/share/vulkan/icd.d/nvidia_icd.json"
	openCL   = "/etc/OpenCL/vendors/nvidia.icd"
	layers   = "/etc/vulkan/implicit_layer.d/nvidia_layers.json"
	egl      = "/usr/share/glvnd/egl_vendor.d/10_nvidia.json"
	gbm      = "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json"
)

func icdNaming(library string) string {
	return `{"file_format_version": "1.0.0", "ICD": {"library_path": "` + library + `", "api_version": "1.3.0"}}`
}

// planWithManifest returns the plan of a driver that has one manifest, whose usual path is given.
func planWithManifest(usual string, env ...string) hookargs.Plan {
	plan := planFor("1.2", "libGLX_nvidia", "libEGL_nvidia", "libnvidia-opencl")
	plan.Files = append(plan.Files, driver.File{Kind: driver.Shared, Name: filepath.Base(usual), Content: "ours"})
	plan.NamedManifests = driver.NamedManifests(ocispec.Env(env).Get)
	return plan
}

// linksToManifest returns the paths in the image that lead to the driver's manifest.
func (r tree) linksToManifest() []string {
	var links []string
	require.NoError(r, filepath.WalkDir(r.dir, func(path string, entry fs.DirEntry, err error) error {
		if content, _ := os.ReadFile(path); string(content) == "ours" && entry.Type() == fs.ModeSymlink {
			links = append(links, strings.TrimPrefix(path, r.dir))
		}
		return err
	}))
	return links
}

func TestWhereAManifestIsLinked(t *testing.T) {
	const archICD = "/usr/share/vulkan/icd.d/nvidia_icd." + platform.Arch + ".json"
	working := icdNaming("libGLX_nvidia.so.1")
	for _, c := range []struct {
		name, usual, env string
		// The image has one file with this content, if a path is given.
		file, content string
		links         []string
	}{
		{name: "in the toolkit's folder by default", usual: etcICD, links: []string{etcICD}},
		{name: "only at a named path that a scan finds", usual: etcICD, env: "VK_ICD_FILENAMES=" + shareICD, links: []string{shareICD}},
		{name: "under the name with the architecture", usual: etcICD, env: "VK_DRIVER_FILES=/opt/mesa.json:" + archICD, links: []string{archICD}},
		{name: "in a named folder that the loader scans", usual: etcICD, env: "VK_DRIVER_FILES=/usr/share/vulkan/icd.d/", links: []string{shareICD}},
		{name: "for a scan too if the named path is elsewhere", usual: etcICD, env: "VK_ICD_FILENAMES=/opt/nvidia_icd.json", links: []string{etcICD, "/opt/nvidia_icd.json"}},
		{name: "not at a path that names other drivers", usual: etcICD, env: "VK_ICD_FILENAMES=/opt/mesa:/opt/mesa.json:nvidia_icd.json", links: []string{etcICD}},
		{name: "nowhere if the image has one that works", usual: etcICD, file: shareICD, content: working},
		{name: "nowhere if the image has one under another name", usual: etcICD, file: "/usr/local/share/vulkan/icd.d/10_NVIDIA.json", content: working},
		{name: "not over one that chooses the library without X11", usual: etcICD, env: "VK_ICD_FILENAMES=" + etcICD, file: etcICD, content: icdNaming("libEGL_nvidia.so.1")},
		{name: "not over one that names the image's library folder", usual: etcICD, file: shareICD, content: icdNaming("/usr/lib64/libGLX_nvidia.so.1")},
		{name: "over one that names another host's folder", usual: etcICD, file: shareICD, content: icdNaming("/nix/libGLX_nvidia.so.1"), links: []string{shareICD}},
		{name: "over one that names another driver's version", usual: etcICD, file: shareICD, content: icdNaming("libGLX_nvidia.so.0.9"), links: []string{shareICD}},
		{name: "over a mount point that the toolkit left", usual: etcICD, file: shareICD, links: []string{shareICD}},
		{name: "beside a broken one under another name", usual: etcICD, file: "/usr/share/vulkan/icd.d/my_nvidia.json", content: "{", links: []string{etcICD}},
		{name: "at a named path although the image has another", usual: etcICD, env: "VK_ICD_FILENAMES=" + etcICD, file: shareICD, content: working, links: []string{etcICD}},

		{name: "OpenCL's not beside one of another name", usual: openCL, file: "/etc/OpenCL/vendors/nvidia64.icd", content: "libnvidia-opencl.so.1\n"},
		{name: "OpenCL's at a named path", usual: openCL, env: "OCL_ICD_VENDORS=/opt/nvidia.icd", links: []string{openCL, "/opt/nvidia.icd"}},
		{
			name: "the layers' at a named path", usual: layers, env: "VK_IMPLICIT_LAYER_PATH=/usr/share/vulkan/implicit_layer.d",
			links: []string{layers, "/usr/share/vulkan/implicit_layer.d/nvidia_layers.json"},
		},
		{
			name: "EGL's at a named path", usual: egl, env: "__EGL_VENDOR_LIBRARY_FILENAMES=/etc/glvnd/egl_vendor.d/10_nvidia.json",
			links: []string{"/etc/glvnd/egl_vendor.d/10_nvidia.json", egl},
		},
		{name: "EGL's not over the image's own", usual: egl, env: "__EGL_VENDOR_LIBRARY_FILENAMES=/opt/10_nvidia.json", file: "/opt/10_nvidia.json", content: "{}", links: []string{egl}},
		{
			name: "an EGL platform's at a named path", usual: gbm, env: "__EGL_EXTERNAL_PLATFORM_CONFIG_FILENAMES=/opt/15_nvidia_gbm.json",
			links: []string{"/opt/15_nvidia_gbm.json", gbm},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newTree(t)
			r.file("/opt/app", "")
			if c.file != "" {
				r.file(c.file, c.content)
			}
			// Some engines keep the root when they restart a container.
			for range 2 {
				r.install(planWithManifest(c.usual, c.env))
				require.Equal(t, c.links, r.linksToManifest())
			}
		})
	}
}

func TestWhichOfTheImagesManifestsStay(t *testing.T) {
	const named, libraries = "/opt/app/nvidia_icd.json", "/usr/lib/" + platform.Triplet
	for _, c := range []struct {
		name, manifest, library string
		links                   []string
	}{
		{name: "one that names its own library stays", manifest: named, library: "/opt/app/libwrapper.so", links: []string{etcICD}},
		{name: "one that names it by a relative path stays", manifest: named, library: "./libwrapper.so", links: []string{etcICD}},
		{name: "one that leaves the search for it to the linker stays", manifest: named, library: "libwrapper.so", links: []string{etcICD}},
		{name: "one that a scan finds stands in for ours", manifest: shareICD, library: "/opt/app/libwrapper.so"},
		{name: "one of another name does not stand in for ours", manifest: "/etc/vulkan/icd.d/nvidia_other.json", library: "/opt/app/libwrapper.so", links: []string{etcICD}},
		{name: "one whose library is missing goes", manifest: named, library: "/opt/app/libgone.so", links: []string{etcICD, named}},
		{name: "one whose library is an empty mount point goes", manifest: shareICD, library: "/opt/app/libEGL_nvidia.so.1", links: []string{shareICD}},
		{name: "one that leads to another driver's library goes", manifest: shareICD, library: "/opt/old/libGLX_nvidia.so.1", links: []string{shareICD}},
		{name: "one whose library is a loop of links goes", manifest: shareICD, library: "/opt/loop", links: []string{shareICD}},
		{name: "one that reaches the driver through a merged /usr stays", manifest: shareICD, library: "/lib/" + platform.Triplet + "/libGLX_nvidia.so.1"},
		{name: "one that reaches the driver through a link stays", manifest: "/etc/vulkan/icd.d/my_nvidia.json", library: "/opt/app/libdriver.so"},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newTree(t)
			r.link("/lib", "usr/lib")
			r.file(libraries+"/libc.so.6", "code")
			r.file("/opt/app/libwrapper.so", "code")
			r.file("/opt/app/libEGL_nvidia.so.1", "")
			r.link("/opt/app/libdriver.so", "../../lib/"+platform.Triplet+"/libGLX_nvidia.so.1")
			r.file("/opt/old/libGLX_nvidia.so.0.9", "code")
			r.link("/opt/old/libGLX_nvidia.so.1", "libGLX_nvidia.so.0.9")
			r.link("/opt/loop", "/opt/loop")
			r.file(c.manifest, icdNaming(c.library))
			var env []string
			if c.manifest == named {
				env = []string{"VK_DRIVER_FILES=" + named}
			}
			for range 2 {
				r.install(planWithManifest(etcICD, env...))
				require.Equal(t, c.links, r.linksToManifest())
			}
		})
	}
}

func TestANamedPathThatIsLinkedToAScannedFolderCountsForTheScan(t *testing.T) {
	r := newTree(t)
	r.link("/opt/icd.d", "../usr/share/vulkan/icd.d")
	for range 2 {
		r.install(planWithManifest(etcICD, "VK_DRIVER_FILES=/opt/icd.d/nvidia_icd.json"))
		require.Equal(t, []string{shareICD}, r.linksToManifest())
	}
}

func TestTheEnvironmentCannotMakeOtherFoldersThanTheLoaders(t *testing.T) {
	r := newTree(t)
	r.link("/opt/dangling", "/etc/nologin")
	warnings, err := r.tryInstall(planWithManifest(etcICD, "VK_DRIVER_FILES=/etc/nologin/nvidia_icd.json:/opt/dangling/nvidia_icd.json"))
	require.NoError(t, err)
	require.NoDirExists(t, r.dir+"/etc/nologin")
	require.Len(t, warnings, 2)
	require.ErrorContains(t, warnings[0], "/etc/nologin")
	require.Equal(t, []string{etcICD}, r.linksToManifest())
}

func TestAnEarlierRunsManifestIsNotFoundASecondTime(t *testing.T) {
	r := newTree(t)
	r.install(planWithManifest(etcICD))
	r.install(planWithManifest(etcICD, "VK_ICD_FILENAMES="+shareICD))
	require.Equal(t, []string{shareICD}, r.linksToManifest())

	r.file(etcICD, icdNaming("libGLX_nvidia.so.1"))
	r.install(planWithManifest(etcICD))
	require.Empty(t, r.linksToManifest())
}

func TestANamedPathThatCannotBeMadeCausesOnlyAWarning(t *testing.T) {
	r := newTree(t)
	r.link("/usr/share/vulkan", "vulkan")
	warnings, err := r.tryInstall(planWithManifest(etcICD, "VK_ICD_FILENAMES="+shareICD))
	require.NoError(t, err)
	require.Len(t, warnings, 1)
	require.Equal(t, []string{etcICD}, r.linksToManifest())
}

func TestTheEnvironmentCannotNameEndlessManifests(t *testing.T) {
	list := "/" + strings.Repeat("long", 100) + "/nvidia_icd.json"
	for depth := range 100 {
		list += ":" + strings.Repeat("/a", depth) + "/nvidia_icd.json"
	}
	named := planWithManifest(etcICD, "VK_ICD_FILENAMES="+list).NamedManifests
	require.Len(t, named, 32)
	require.Equal(t, "/nvidia_icd.json", named[0])
}
