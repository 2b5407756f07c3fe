package hook

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/linker/ldcache"
	"nvshim/gpu/internal/linker/platform"
	"nvshim/gpu/internal/rootfs"
)

func planFor(version string, libraries ...string) hookargs.Plan {
	plan := hookargs.Plan{Rootfs: "/r", DriverVersion: version, Files: []driver.File{
		{Kind: driver.Tool, Name: "nvidia-smi", Aliases: []string{}},
		{Kind: driver.Firmware, Name: "gsp.bin", Aliases: []string{}},
	}}
	for _, stem := range append(libraries, "libcuda") {
		plan.Files = append(plan.Files, driver.File{Kind: driver.Library, Name: stem + ".so." + version, Aliases: []string{stem + ".so.1"}})
	}
	return plan
}

// tree is a root filesystem.
type tree struct {
	*testing.T
	dir string
}

func newTree(t *testing.T) tree {
	t.Helper()
	return tree{T: t, dir: t.TempDir()}
}

func (r tree) file(path, content string) { fixture.File(r.T, r.dir+path, content) }

func (r tree) link(path, target string) { fixture.Link(r.T, r.dir+path, target) }

// read follows links as the host does. That works for the hook's links, which are relative.
func (r tree) read(path string) string {
	r.Helper()
	content, err := os.ReadFile(r.dir + path)
	require.NoError(r, err)
	return string(content)
}

// tryInstall puts plain files where runc would mount the driver, and runs the hook.
func (r tree) tryInstall(plan hookargs.Plan) ([]error, error) {
	require.NoError(r, os.RemoveAll(r.dir+driver.Folder))
	for _, f := range plan.Files {
		r.file(driver.Folder+"/"+f.Path(), f.Name)
	}
	plan.FillFolder = true
	root, err := rootfs.Open("/", r.dir)
	require.NoError(r, err)
	defer root.Close()
	m := image{root: root, plan: plan}
	err = m.install()
	return m.warnings, err
}

func (r tree) install(plan hookargs.Plan) {
	r.Helper()
	warnings, err := r.tryInstall(plan)
	require.NoError(r, err)
	require.Empty(r, warnings)
}

func (r tree) cache() []string {
	r.Helper()
	cache, err := ldcache.Parse([]byte(r.read(cachePath)))
	require.NoError(r, err)
	var lines []string
	for _, entry := range cache.Entries {
		lines = append(lines, entry.Name+" "+entry.Path)
	}
	return lines
}

// setTime sets the modification time of the given paths.
func (r tree) setTime(modified time.Time, paths ...string) {
	for _, path := range paths {
		require.NoError(r, os.Chtimes(r.dir+path, time.Time{}, modified))
	}
}

// writeCache writes a linker cache that has each library under its file's name.
func (r tree) writeCache(libraries ...string) {
	var cache ldcache.Cache
	for _, library := range libraries {
		cache.Prefer([]ldcache.Entry{ldcache.Native(filepath.Base(library), library)})
	}
	r.file(cachePath, string(cache.Marshal()))
}

// buildTime is when the tests' images ran ldconfig.
var buildTime = time.Date(2024, time.March, 5, 12, 0, 0, 0, time.UTC)

const cudaEntry = "libcuda.so.1 /usr/lib/nvidia-host/lib/libcuda.so.1"

func TestAPlanSurvivesItsTripThroughArguments(t *testing.T) {
	plan := planFor("1.2")
	plan.Log, plan.FillFolder = "/a b/log", true
	plan.CompatVeto, plan.CoverParams, plan.MountLabel, plan.EGLMask, plan.DRMLinks = "-a reason", true, "u:r:t:s0:c1,c2", "0x5", []string{"a/b"}
	plan.NamedManifests = []string{"/a b/nvidia_icd.json"}
	plan.Files = append(plan.Files, driver.File{Kind: driver.Shared, Name: "a.json", Content: "{\"a/b\": 1}\n"})
	entry := plan.Hook("/shim")
	require.True(t, hookargs.IsOurs(entry))
	parsed, err := hookargs.Parse(entry.Args[2:])
	require.NoError(t, err)
	require.Equal(t, plan, parsed)
}

func TestLinksGoWhereTheImageLooks(t *testing.T) {
	for _, folder := range []string{"/usr/lib/" + platform.Triplet, "/usr/lib64"} {
		r := newTree(t)
		r.file(folder+"/libc.so.6", "")
		r.install(planFor("1.2"))
		require.Equal(t, "libcuda.so.1.2", r.read(folder+"/libcuda.so.1"))
		require.Equal(t, "nvidia-smi", r.read("/usr/bin/nvidia-smi"))
		require.Equal(t, "gsp.bin", r.read("/lib/firmware/nvidia/1.2/gsp.bin"))
		require.Equal(t, "/usr/lib/nvidia-host/lib\n", r.read("/etc/ld.so.conf.d/0-nvidia-host.conf"))
		require.Equal(t, []string{cudaEntry}, r.cache())
	}
}

func TestLinksInTheImageResolveInsideIt(t *testing.T) {
	outside := t.TempDir()
	for _, target := range []string{outside, "../../../../../../.." + outside, "hop/../" + outside} {
		r := newTree(t)
		r.link("/hop", "/dangling")
		r.link("/lib", target)
		r.install(planFor("1.2"))
		require.Equal(t, "gsp.bin", r.read(outside+"/firmware/nvidia/1.2/gsp.bin"), target)
		left, err := os.ReadDir(outside)
		require.NoError(t, err)
		require.Empty(t, left)
	}

	r := newTree(t)
	r.link("/lib", "/lib")
	_, err := r.tryInstall(planFor("1.2"))
	require.EqualError(t, err, "open /lib/firmware/nvidia/1.2: too many levels of symbolic links")
}

func TestAnEarlierRunIsReplacedAndTheImagesFilesAreKept(t *testing.T) {
	r := newTree(t)
	r.file("/usr/bin/nvidia-smi", "the image's")
	r.file("/usr/lib64/libcuda.so.1.2", "") // as NVIDIA's toolkit leaves it
	r.link("/usr/lib64/libcuda.so.1", "libcuda.so.0.9")
	r.link("/usr/lib64/libmine.so", "elsewhere")
	r.install(planFor("1.2", "libgone"))
	r.install(planFor("1.3"))

	require.Equal(t, []string{cudaEntry}, r.cache())
	require.Equal(t, "libcuda.so.1.3", r.read("/usr/lib64/libcuda.so.1"))
	require.Equal(t, "nvidia-smi", r.read("/usr/bin/nvidia-smi"))
	require.Equal(t, "the image's", r.read("/usr/bin/.nvidia-smi.image"))
	names, err := filepath.Glob(r.dir + "/usr/lib64/*lib*")
	require.NoError(t, err)
	require.Equal(t, "libcuda.so.1 libcuda.so.1.3 libmine.so", strings.ReplaceAll(strings.Join(names, " "), r.dir+"/usr/lib64/", ""))
}

func TestFoldersNewerThanTheCacheAreIndexedAndOlderOnesAreNot(t *testing.T) {
	r := newTree(t)
	r.file("/etc/ld.so.conf", "include ld.so.conf.d/*.conf /etc/ld.so.conf\n /old # comment\nrelative\n")
	r.file("/etc/ld.so.conf.d/new.conf", "/new/\n/absent")
	r.file("/etc/ld.so.conf.d/ignored.txt", "/ignored")
	for path, soname := range map[string]string{
		"/old/libold.so.1": "libold.so.1", "/ignored/libignored.so.1": "libignored.so.1",
		"/new/libknown.so.1": "libknown.so.1", "/new/libplain.so": "", "/new/libcuda.so.1": "libcuda.so.1",
		"/new/liba.so.1.9": "liba.so.1", "/new/liba.so.1.10": "liba.so.1", "/new/libb.so.2.0": "libb.so.2",
	} {
		fixture.Library(t, r.dir+path, soname)
	}
	r.file("/usr/libknown.so.1", "")
	r.link("/new/libb.so.2", "libb.so.2.0")
	r.link("/new/libb.so", "libb.so.2")
	r.file("/new/libscript.so", "INPUT(-lc)")
	require.NoError(t, unix.Mkfifo(r.dir+"/new/libfifo.so", 0o600))
	r.writeCache("/usr/libknown.so.1")
	r.setTime(buildTime.Add(-time.Second), "/old", confPath)
	r.setTime(buildTime, cachePath)

	r.install(planFor("1.2"))
	require.Equal(t, []string{
		"libplain.so /new/libplain.so",
		"libknown.so.1 /usr/libknown.so.1",
		cudaEntry,
		"libcuda.so.1 /new/libcuda.so.1",
		"libb.so.2 /new/libb.so.2",
		"libb.so /new/libb.so",
		"liba.so.1 /new/liba.so.1.10",
	}, r.cache())
}

func TestAStaleCacheDoesNotHideMovedOrNewlyConfiguredLibraries(t *testing.T) {
	r := newTree(t)
	r.file("/etc/ld.so.conf", "/old\n")
	fixture.Library(t, r.dir+"/old/libmoved.so.1", "libmoved.so.1")
	r.writeCache("/gone/libmoved.so.1")
	r.setTime(buildTime.Add(-time.Second), "/old")
	r.setTime(buildTime, cachePath)
	r.install(planFor("1.2"))
	require.Equal(t, "libmoved.so.1 /old/libmoved.so.1", r.cache()[0])
}

func TestALibraryAddedAfterLdconfigIsFoundWhenTimesProveNothing(t *testing.T) {
	epoch, earlier := time.Unix(0, 0), buildTime.Add(-time.Hour)
	for _, c := range []struct {
		name                string
		cache, conf, folder time.Time
	}{
		{"all files have one time", buildTime, buildTime, buildTime},
		{"all files have the time zero", epoch, epoch, epoch},
		{"only the times of new files were clamped", buildTime, earlier, buildTime},
		{"the folder was configured at the cache's time", buildTime, buildTime, earlier},
		{"the last layer has the time zero", buildTime, earlier, epoch},
		{"the last layer is dated 2000", buildTime, earlier, time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)},
		{"the layer with the configuration has the time zero", buildTime, epoch, earlier},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newTree(t)
			r.file(confPath, "/usr/local/lib\n")
			// A link named libdemo.so says nothing about the files whose names begin so.
			fixture.Library(t, r.dir+"/usr/local/lib/libdemo.so.2.0", "libdemo.so.2")
			r.file("/usr/local/lib/libdemo.so", "")
			r.writeCache("/usr/local/lib/libdemo.so")
			r.setTime(c.cache, cachePath)
			r.setTime(c.conf, confPath)
			r.setTime(c.folder, "/usr/local/lib")

			r.install(planFor("1.2"))
			require.Contains(t, r.cache(), "libdemo.so.2 /usr/local/lib/libdemo.so.2.0")
		})
	}
}

// Image layers keep times in whole seconds, so an ordinary image often has a folder
// with the cache's time. Opening each library there would slow every start.
func TestAFolderWithTheCachesTimeIsNotReadLibraryByLibrary(t *testing.T) {
	const system = "/usr/lib/" + platform.Triplet
	r := newTree(t)
	r.file(confPath, "/opt/lib\n"+system+"\n/lib/"+platform.Triplet)
	r.link("/lib", "usr/lib")
	// Either SONAME would be in the cache if the hook had opened the file.
	fixture.Library(t, r.dir+system+"/libsystem.so.1", "libopened.so.1")
	fixture.Library(t, r.dir+"/opt/lib/liba.so.1.2.3", "libopened.so.2")
	r.link("/opt/lib/liba.so.1", "liba.so.1.2.3")
	r.writeCache("/opt/lib/liba.so.1")
	r.setTime(buildTime, cachePath, confPath, system, "/opt/lib")

	r.install(planFor("1.2"))
	require.Equal(t, []string{cudaEntry, "liba.so.1 /opt/lib/liba.so.1"}, r.cache())
}

func TestFilesInThePlaceOfOptionalFoldersOnlyCauseWarnings(t *testing.T) {
	r := newTree(t)
	r.file("/lib/firmware", "a file")
	r.file(dropInFolder, "a file")
	r.link(confPath, confPath)
	warnings, err := r.tryInstall(planFor("1.2"))
	require.NoError(t, err)
	require.Len(t, warnings, 2)
	require.Equal(t, []string{cudaEntry}, r.cache())
}

func TestHooksCanShareARoot(t *testing.T) {
	r := newTree(t)
	r.install(planFor("1.2"))
	root, err := rootfs.Open("/", r.dir)
	require.NoError(t, err)
	defer root.Close()
	var hooks sync.WaitGroup
	for range 8 {
		hooks.Go(func() {
			for range 25 {
				m := image{root: root, plan: planFor("1.2")}
				assert.NoError(t, m.install())
				assert.Empty(t, m.warnings)
			}
		})
	}
	hooks.Wait()
}

func TestAMalformedCacheIsReplacedAndAHugeOneRefused(t *testing.T) {
	r := newTree(t)
	r.file(cachePath, "rubbish")
	warnings, err := r.tryInstall(planFor("1.2"))
	require.NoError(t, err)
	require.Len(t, warnings, 1)
	require.Equal(t, []string{cudaEntry}, r.cache())

	require.NoError(t, os.Truncate(r.dir+cachePath, 1<<40))
	_, err = r.tryInstall(planFor("1.2"))
	require.ErrorContains(t, err, "over the limit")
}
