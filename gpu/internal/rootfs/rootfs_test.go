package rootfs

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/fixture"
)

// tree is an open root. The folder above it stands for the host, and holds the file "outside".
type tree struct {
	*testing.T
	root      *Root
	dir, host string
}

func newTree(t *testing.T) tree {
	t.Helper()
	host, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	fixture.File(t, host+"/outside", "the host's")
	require.NoError(t, os.Mkdir(host+"/root", 0o755))
	root, err := Open("/", host+"/root")
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, root.Close())
		require.Equal(t, []string{"outside", "root"}, list(t, host))
		require.Equal(t, "the host's", read(t, host+"/outside"))
	})
	return tree{T: t, root: root, dir: host + "/root", host: host}
}

func (r tree) file(path, content string) { fixture.File(r.T, r.dir+path, content) }

func (r tree) link(path, target string) { fixture.Link(r.T, r.dir+path, target) }

func (r tree) makeDir(path string) *Dir {
	r.Helper()
	dir, err := r.root.MakeDir(path)
	require.NoError(r, err)
	r.Cleanup(func() { require.NoError(r, dir.Close()) })
	return dir
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}

func list(t *testing.T, folder string) []string {
	t.Helper()
	entries, err := os.ReadDir(folder)
	require.NoError(t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func TestReadsStayInsideTheRoot(t *testing.T) {
	for _, c := range []struct{ name, path string }{
		{"dot-dot stops at the root", "/../../outside"},
		{"a relative link stops at the root", "/relative"},
		{"an absolute link starts at the root", "/absolute"},
		{"a link to a folder stops at the root", "/up/outside"},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newTree(t)
			r.file("/outside", "the image's")
			r.file(r.host+"/outside", "the image's")
			r.link("/relative", "../outside")
			r.link("/absolute", r.host+"/outside")
			r.link("/up", "..")

			content, _, err := r.root.ReadFile(c.path, 100)
			require.NoError(t, err)
			require.Equal(t, "the image's", string(content))
			info, err := r.root.Stat(c.path)
			require.NoError(t, err)
			require.Len(t, content, int(info.Size()))
			resolved, err := r.root.HostPath(c.path)
			require.NoError(t, err)
			require.True(t, strings.HasPrefix(resolved, r.dir+"/"), resolved)
		})
	}
}

func TestOpenResolvesLinksInsideItsBase(t *testing.T) {
	r := newTree(t)
	r.file("/real/marker", "")
	r.link("/rootfs", "/real")
	inner, err := Open(r.dir, "/rootfs")
	require.NoError(t, err)
	defer inner.Close()
	names, err := inner.Names("/")
	require.NoError(t, err)
	require.Equal(t, []string{"marker"}, names)
}

func TestTheMagicLinksOfProcAreNotFollowed(t *testing.T) {
	root, err := Open("/", "/")
	require.NoError(t, err)
	defer root.Close()
	_, err = root.Stat("/proc/self/root")
	require.ErrorIs(t, err, unix.ELOOP)
}

func TestReadFileAcceptsOnlyRegularFilesWithinTheLimit(t *testing.T) {
	r := newTree(t)
	r.file("/four", "1234")
	r.file("/five", "12345")
	require.NoError(t, unix.Mkfifo(r.dir+"/fifo", 0o600))
	content, _, err := r.root.ReadFile("/four", 4)
	require.NoError(t, err)
	require.Equal(t, "1234", string(content))
	_, _, err = r.root.ReadFile("/five", 4)
	require.ErrorIs(t, err, ErrTooLarge)
	_, _, err = r.root.ReadFile("/absent", 4)
	require.ErrorIs(t, err, fs.ErrNotExist)

	// Opening the fifo would block, since it has no writer.
	for _, path := range []string{"/fifo", "/"} {
		_, _, err = r.root.ReadFile(path, 1<<20)
		require.EqualError(t, err, path+" is not a regular file")
	}
	_, err = r.root.Names("/fifo")
	require.ErrorIs(t, err, unix.ENOTDIR)
}

func TestReadFileReadsNoMoreThanAFileClaimsToHold(t *testing.T) {
	root, err := Open("/", "/proc")
	require.NoError(t, err)
	defer root.Close()
	content, _, err := root.ReadFile("/self/status", 1<<20)
	require.NoError(t, err)
	require.Empty(t, content)
}

func TestOpenPathFollowsNoLink(t *testing.T) {
	r := newTree(t)
	r.file("/folder/file", "content")
	r.link("/link", "folder")
	_, err := r.root.OpenPath("/link/file")
	require.ErrorIs(t, err, unix.ELOOP)

	handle, err := r.root.OpenPath("/folder/file")
	require.NoError(t, err)
	defer handle.Close()
	_, err = handle.Read(make([]byte, 1))
	require.ErrorIs(t, err, unix.EBADF)
}

func TestMakeDirCreatesWhatIsMissing(t *testing.T) {
	for _, c := range []struct{ name, link, target, path, made string }{
		{"several levels at once", "", "", "/a/b/c/", "/a/b/c"},
		{"the target of a dangling absolute link", "/a/link", "/b/c", "/a/link/d", "/b/c/d"},
		{"the target of a dangling relative link", "/a/link", "b", "/a/link", "/a/b"},
		{"inside the root, for a link that points above it", "/link", "../../b", "/link", "/b"},
		{"beside a link's target, for dot-dot after the link", "/link", "/a/b", "/link/../c", "/a/c"},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newTree(t)
			if c.link != "" {
				r.link(c.link, c.target)
			}
			require.NoError(t, r.makeDir(c.path).WriteFile("marker", nil))
			require.FileExists(t, r.dir+c.made+"/marker")
		})
	}
}

func TestMakeDirFailsOnLoopsAndFiles(t *testing.T) {
	for _, c := range []struct {
		name, path string
		want       error
	}{
		{"a link to itself", "/loop", unix.ELOOP},
		{"a link to itself through a missing folder", "/detour", unix.ELOOP},
		{"a file at the path", "/file", unix.ENOTDIR},
		{"a file above the path", "/file/folder", unix.ENOTDIR},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newTree(t)
			r.link("/loop", "loop")
			r.link("/detour", "missing/../detour")
			r.file("/file", "")
			_, err := r.root.MakeDir(c.path)
			require.ErrorIs(t, err, c.want)
		})
	}
}

func TestADirKeepsItsFolderWhenThePathIsReplaced(t *testing.T) {
	r := newTree(t)
	dir := r.makeDir("/etc")
	require.NoError(t, os.Rename(r.dir+"/etc", r.dir+"/moved"))
	r.link("/etc", r.host)
	require.NoError(t, dir.WriteFile("file", nil))
	require.NoError(t, dir.Link("link", "file"))
	require.Equal(t, []string{"file", "link"}, list(t, r.dir+"/moved"))
}

func TestRelativePathStartsFromWhereTheFolderReallyIs(t *testing.T) {
	r := newTree(t)
	r.link("/lib", "usr/lib")
	r.file("/opt/driver/file", "")
	target, err := r.root.HostPath("/opt/driver")
	require.NoError(t, err)
	text, err := r.makeDir("/lib").RelativePath(target)
	require.NoError(t, err)
	require.Equal(t, "../../opt/driver", text)
}

func TestLinkLosesNoContent(t *testing.T) {
	for _, c := range []struct {
		name    string
		prepare func(tree)
		// kept is where the earlier content must be afterwards.
		kept string
	}{
		{"a free name is taken", func(tree) {}, ""},
		{"the same link stays", func(r tree) { r.link("/name", "target") }, ""},
		{"another link is replaced", func(r tree) { r.link("/name", "../outside") }, ""},
		{"an empty file is replaced", func(r tree) { r.file("/name", "") }, ""},
		{"a file is moved aside", func(r tree) { r.file("/name", "content") }, "/.name.image"},
		{"a folder is moved aside", func(r tree) { r.file("/name/file", "content") }, "/.name.image/file"},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newTree(t)
			c.prepare(r)
			dir := r.makeDir("/")
			require.NoError(t, dir.Link("name", "target"))
			require.Equal(t, "target", dir.LinkTarget("name"))
			if c.kept == "" {
				require.Equal(t, []string{"name"}, list(t, r.dir))
			} else {
				require.Equal(t, "content", read(t, r.dir+c.kept))
			}
		})
	}
}

func TestWriteFileNeverWritesIntoAnExistingFile(t *testing.T) {
	for _, c := range []struct {
		name string
		link func(target, path string) error
	}{
		{"a symbolic link is replaced", os.Symlink},
		{"a hard link is replaced", os.Link},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newTree(t)
			require.NoError(t, c.link(r.host+"/outside", r.dir+"/name"))
			require.NoError(t, r.makeDir("/").WriteFile("name", []byte("new")))
			require.Equal(t, "new", read(t, r.dir+"/name"))
			require.Equal(t, []string{"name"}, list(t, r.dir))
		})
	}
}

func TestAFailedWriteLeavesNoTemporaryFile(t *testing.T) {
	r := newTree(t)
	r.file("/etc/name/file", "")
	require.EqualError(t, r.makeDir("/etc").WriteFile("name", nil), "write /etc/name: is a directory")
	require.Equal(t, []string{"name"}, list(t, r.dir+"/etc"))
}

func TestRemoveTakesTheLinkAndNotItsTarget(t *testing.T) {
	r := newTree(t)
	r.file("/file", "")
	r.link("/link", "file")
	require.NoError(t, r.makeDir("/").Remove("link"))
	require.Equal(t, []string{"file"}, list(t, r.dir))
}

// inMountNamespace runs the calling test again, in a mount namespace of its own.
// The result is true in that second run, where the test may mount.
func inMountNamespace(t *testing.T) bool {
	t.Helper()
	const marker = "ROOTFS_TEST_IN_NAMESPACE"
	if os.Getenv(marker) != "" {
		return true
	}
	cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), marker+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	output, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		t.Skipf("this needs root or user namespaces: %v", err)
	}
	require.NoError(t, err, string(output))
	return false
}

func (r tree) mount(source, path, kind string, flags uintptr) {
	r.Helper()
	require.NoError(r, unix.Mount(source, r.dir+path, kind, flags, ""))
	r.Cleanup(func() { require.NoError(r, unix.Unmount(r.dir+path, unix.MNT_DETACH)) })
}

func TestVolumesAreReadButNotWritten(t *testing.T) {
	if !inMountNamespace(t) {
		return
	}
	r := newTree(t)
	r.makeDir("/volume")
	r.mount("tmpfs", "/volume", "tmpfs", 0)
	r.link("/dangling", "/volume/new")
	for _, path := range []string{"/volume", "/volume/new", "/dangling"} {
		_, err := r.root.MakeDir(path)
		require.ErrorIs(t, err, ErrVolume, path)
	}
	require.Empty(t, list(t, r.dir+"/volume"))

	r.file("/file", "")
	r.mount(r.host+"/outside", "/file", "", unix.MS_BIND)
	top := r.makeDir("/")
	require.ErrorIs(t, top.WriteFile("file", nil), ErrVolume)
	require.ErrorIs(t, top.Link("file", "target"), ErrVolume)
	require.ErrorIs(t, top.Remove("file"), ErrVolume)
	content, _, err := r.root.ReadFile("/file", 100)
	require.NoError(t, err)
	require.Equal(t, "the host's", string(content))
}

func TestOwnMountTellsAPrivateTmpfsFromAVolume(t *testing.T) {
	if !inMountNamespace(t) {
		return
	}
	r := newTree(t)
	r.makeDir("/dev")
	r.mount("tmpfs", "/dev", "tmpfs", 0)
	// The runtime binds parts of the container's /dev elsewhere in the root, to mask files.
	r.makeDir("/masked")
	r.mount(r.dir+"/dev", "/masked", "", unix.MS_BIND)
	dev, err := r.root.OwnMount("/dev")
	require.NoError(t, err)
	defer dev.Close()
	tree{T: t, root: dev}.makeDir("/../new")
	require.Equal(t, []string{"new"}, list(t, r.dir+"/dev"))

	outside := tree{T: t, dir: t.TempDir()}
	outside.mount("tmpfs", "", "tmpfs", 0)
	outside.file("/part/file", "")
	for _, source := range []string{outside.dir, outside.dir + "/part", t.TempDir()} {
		r.mount(source, "/dev", "", unix.MS_BIND)
		_, err := r.root.OwnMount("/dev")
		require.ErrorIs(t, err, ErrVolume, source)
	}
}

func TestNamesRefusesAFolderOverTheLimit(t *testing.T) {
	if !inMountNamespace(t) {
		return
	}
	r := newTree(t)
	r.makeDir("/large")
	// A disk would take much longer to fill, and to empty.
	require.NoError(t, unix.Mount("tmpfs", r.dir+"/large", "tmpfs", 0, "nr_inodes=0"))
	defer func() { require.NoError(t, unix.Unmount(r.dir+"/large", unix.MNT_DETACH)) }()
	for i := range MaxNames {
		require.NoError(t, unix.Mknod(r.dir+"/large/"+strconv.Itoa(i), unix.S_IFREG, 0))
	}
	names, err := r.root.Names("/large")
	require.NoError(t, err)
	require.Len(t, names, MaxNames)

	r.file("/large/one-more", "")
	_, err = r.root.Names("/large")
	require.EqualError(t, err, "/large has over 262144 entries")
}
