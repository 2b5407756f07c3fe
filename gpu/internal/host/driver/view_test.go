package driver

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/kernel"
)

const loaded, newer = "550.90.07", "550.107.02"

type host struct {
	*testing.T
	dir    string
	views  Views
	search Search
}

func newHost(t *testing.T) host {
	t.Helper()
	dir := t.TempDir()
	h := host{
		T: t, dir: dir,
		views:  Views{Dir: dir + "/views", Kernel: kernel.Root(dir)},
		search: Search{Root: "/", Places: map[Kind][]Place{}},
	}
	h.search.add(Library, "/", dir+"/absent", dir+"/lib32", dir+"/lib")
	h.search.add(Tool, "/", dir+"/bin")
	h.search.add(Firmware, "/", dir+"/firmware")
	h.search.add(Shared, "/", dir+"/share")
	h.install(loaded)
	return h
}

func (h host) install(version string) {
	fixture.Library(h.T, h.dir+"/lib/libnvidia-ml.so."+version, "libnvidia-ml.so.1")
	fixture.Library(h.T, h.dir+"/lib/libnvidia-glcore.so."+version, "libnvidia-glcore.so."+version)
	fixture.File(h.T, h.dir+"/bin/nvidia-smi", "smi "+version)
}

func (h host) assemble() Driver {
	h.Helper()
	d, err := h.views.Assemble(loaded, h.search)
	require.NoError(h, err)
	return d
}

func (h host) read(path string) string {
	h.Helper()
	content, err := os.ReadFile(path)
	require.NoError(h, err)
	return string(content)
}

func TestAViewHoldsTheLoadedVersionsFilesAsHardLinks(t *testing.T) {
	h := newHost(t)
	fixture.Library(t, h.dir+"/lib/libnvidia-ml.so."+newer, "libnvidia-ml.so.1")
	fixture.File(t, h.dir+"/lib32/libnvidia-ml.so."+loaded, "\x7fELF\x01 for another architecture")
	fixture.File(t, h.dir+"/firmware/gsp_ga10x.bin", "firmware")
	fixture.File(t, h.dir+"/bin/unrelated", "x")
	// As Debian's alternatives do.
	require.NoError(t, os.Rename(h.dir+"/bin/nvidia-smi", h.dir+"/real-smi"))
	require.NoError(t, os.Symlink(h.dir+"/real-smi", h.dir+"/bin/nvidia-smi"))

	d := h.assemble()
	view := h.dir + "/views/v1/" + loaded + "/1"
	require.Equal(t, Driver{Version: loaded, Root: "/", View: view, Files: []File{
		{Kind: Tool, Name: "nvidia-smi", Source: view + "/bin/nvidia-smi"},
		{Kind: Firmware, Name: "gsp_ga10x.bin", Source: view + "/firmware/gsp_ga10x.bin"},
		{Kind: Library, Name: "libnvidia-glcore.so." + loaded, Source: view + "/lib/libnvidia-glcore.so." + loaded},
		{Kind: Library, Name: "libnvidia-ml.so." + loaded, Aliases: []string{"libnvidia-ml.so.1", "libnvidia-ml.so"}, Source: view + "/lib/libnvidia-ml.so." + loaded},
	}}, d)
	for inView, original := range map[string]string{"/lib/libnvidia-ml.so.1": "/lib/libnvidia-ml.so." + loaded, "/bin/nvidia-smi": "/real-smi"} {
		a, err := os.Stat(view + inView)
		require.NoError(t, err)
		b, err := os.Stat(h.dir + original)
		require.NoError(t, err)
		require.True(t, os.SameFile(a, b), inView)
	}
	require.Equal(t, d, h.assemble(), "nothing changed, so the view stays")
}

func TestAnUpgradeUnderTheLoadedModuleChangesNothing(t *testing.T) {
	h := newHost(t)
	before := h.assemble()
	require.NoError(t, os.RemoveAll(h.dir+"/lib"))
	h.install(newer)
	require.Equal(t, before, h.assemble())
	require.Equal(t, "smi "+loaded, h.read(before.View+"/bin/nvidia-smi"))

	require.NoError(t, h.views.Prune(newer))
	_, err := h.views.Assemble(loaded, h.search)
	require.ErrorContains(t, err, "module is version "+loaded+", but the libraries in "+h.dir+"/lib are version "+newer)
}

func TestNewFilesMakeANewGenerationThatLosesNone(t *testing.T) {
	h := newHost(t)
	first := h.assemble()
	require.NoError(t, os.Remove(h.dir+"/lib/libnvidia-glcore.so."+loaded))
	fixture.Library(t, h.dir+"/lib/libcuda.so."+loaded, "libcuda.so.1")
	fixture.File(t, h.dir+"/bin/nvidia-smi", "reinstalled smi "+loaded)
	fixture.File(t, h.dir+"/views/v1/"+loaded+"/draft/lib/libcuda.so."+loaded, "left by a killed probe")

	second := h.assemble()
	require.NoError(t, h.views.Prune(loaded))
	require.Len(t, second.Files, len(first.Files)+1)
	require.Equal(t, "reinstalled smi "+loaded, h.read(second.View+"/bin/nvidia-smi"))
	require.Equal(t, "smi "+loaded, h.read(first.View+"/bin/nvidia-smi"), "containers may have the first mounted")
	require.Equal(t, []string{"1", "2"}, namesIn(h.dir+"/views/v1/"+loaded))
}

func TestADamagedViewIsReplaced(t *testing.T) {
	h := newHost(t)
	require.NoError(t, os.Remove(h.assemble().View+"/lib/libnvidia-ml.so.1"))
	require.FileExists(t, h.assemble().View+"/lib/libnvidia-ml.so.1")
}

func TestUnderSELinuxFilesComeFromWhereTheyAre(t *testing.T) {
	for _, mode := range []struct{ name, enforce string }{{"enforcing", "1"}, {"permissive", "0"}} {
		t.Run(mode.name, func(t *testing.T) {
			h := newHost(t)
			fixture.File(t, h.dir+"/sys/fs/selinux/enforce", mode.enforce)
			d := h.assemble()
			require.Empty(t, d.View)
			require.Contains(t, d.WhyNoView, "SELinux")
			require.NotContains(t, d.WhyNoView, "delete")
			require.Equal(t, h.dir+"/lib/libnvidia-ml.so."+loaded, d.Library(NVML))
			require.NoDirExists(t, h.views.Dir)
		})
	}
}

func TestUnderSELinuxAnEarlierViewIsNeitherUsedNorRemoved(t *testing.T) {
	h := newHost(t)
	earlier := h.assemble()
	fixture.File(t, h.dir+"/sys/fs/selinux/enforce", "0")
	d := h.assemble()
	require.Empty(t, d.View)
	require.Equal(t, h.dir+"/lib/libnvidia-ml.so."+loaded, d.Library(NVML))
	require.FileExists(t, earlier.Library(NVML), "containers may have the view mounted")
	require.Contains(t, d.WhyNoView, "delete "+h.views.Dir+"/v1 ")
}

func TestASonameLinkToAnotherDriverIsNotFollowed(t *testing.T) {
	h := newHost(t)
	fixture.Library(t, h.dir+"/lib/libGLX_nvidia.so."+newer, "libGLX_nvidia.so.0")
	require.NoError(t, os.Symlink("libGLX_nvidia.so."+newer, h.dir+"/lib/libGLX_nvidia.so.0"))
	require.Len(t, h.assemble().Files, 3)
}

func TestALibraryWithAVersionOfItsOwnIsReplacedByItsUpdate(t *testing.T) {
	h := newHost(t)
	for _, name := range []string{"libnvidia-egl-gbm.so.1.1.0", "libnvidia-egl-gbm.so.1.1.2"} {
		fixture.Library(t, h.dir+"/lib/"+name, "libnvidia-egl-gbm.so.1")
		view := h.assemble().View
		target, err := os.Readlink(view + "/lib/libnvidia-egl-gbm.so.1")
		require.NoError(t, err)
		require.Equal(t, name, target)
		require.Contains(t, h.read(view+"/share/15_nvidia_gbm.json"), `"libnvidia-egl-gbm.so.1"`)
		require.NoError(t, os.Remove(h.dir+"/lib/"+name))
		require.Equal(t, view, h.assemble().View)
	}
}

func TestAVulkanManifestThatCannotBeUsedIsMadeAnew(t *testing.T) {
	for _, manifest := range []string{"", "not JSON", `{"ICD": null}`, `{"ICD": {"library_path": "/lib/libgone.so"}}`} {
		h := newHost(t)
		fixture.File(t, h.dir+"/share/nvidia_icd.json", manifest)
		require.NoFileExists(t, h.assemble().View+"/share/nvidia_icd.json")
		fixture.Library(t, h.dir+"/lib/libGLX_nvidia.so."+loaded, "libGLX_nvidia.so.0")
		require.Contains(t, h.read(h.assemble().View+"/share/nvidia_icd.json"), `"library_path":"libGLX_nvidia.so.0"`, manifest)
	}
}
