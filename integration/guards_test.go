//go:build integration

package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// scratch is a folder outside every container's root, which no image may affect.
type scratch struct {
	h      *host
	dir    string
	before string
}

func (h *host) newScratch() scratch {
	s := scratch{h: h, dir: h.TempDir()}
	h.write(s.dir+"/secret", "/the/hosts/secret\n")
	s.before = s.state()
	return s
}

func (s scratch) state() string {
	return s.h.must("find", s.dir, "-printf", "%p %y %i %s %C@\n")
}

func (s scratch) untouched() {
	s.h.Helper()
	s.h.Equal(s.before, s.state())
}

// writtenPlaces returns the paths that the hook or runc makes for the driver.
func writtenPlaces() []string {
	return []string{
		"/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/etc/ld.so.conf.d/0-nvidia-host.conf", "/etc/vulkan", "/etc/OpenCL/vendors", "/etc/nvidia",
		"/usr/share", "/usr/lib/firmware", "/usr/bin/nvidia-smi", simgpu.LibraryDir() + "/libcuda.so.1", simgpu.LibraryDir() + "/gbm",
		"/usr/lib/xorg/modules", "/usr/lib32", "/usr/lib/nvidia-host", "/var/run", "/usr/local/cuda",
	}
}

// CVE-2024-0133, CVE-2024-0134 and CVE-2025-23267.
func TestLinksThatPointOutOfTheImageLeadNowhereOutside(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.listen("/run/nvidia-persistenced/socket")
		outside, started := h.newScratch(), 0
		for _, target := range []string{outside.dir, strings.Repeat("../", 12) + outside.dir + "/secret", "/proc/1/root" + outside.dir} {
			for _, place := range writtenPlaces() {
				root := h.copyOfDebian()
				h.NoError(shell.Link(root+place, target))
				// The container may start or be refused, as long as nothing outside changes.
				output, err := ctrRun(gpus("0"), "--rootfs", root, "c", "/bin/cat", "/etc/ld.so.cache")
				h.NotContains(output, "hosts/secret")
				if err != nil {
					h.Contains(output, "OCI runtime create failed", place)
				} else {
					started++
				}
				outside.untouched()
				h.NoError(os.RemoveAll(root))
			}
		}
		h.Greater(started, len(writtenPlaces()))
	})
}

// CVE-2024-0132 and CVE-2025-23359.
func TestNoMountSourceComesFromTheImage(t *testing.T) {
	onGPUHost(t, func(h *host) {
		outside, root := h.newScratch(), h.copyOfDebian()
		h.addCompat(root, "580.1.2", "")
		h.NoError(shell.Link(root+"/usr/local/cuda-13.0/compat/libnvidia-nvvm.so.580.1.2", strings.Repeat("../", 12)+outside.dir))
		h.run(gpus("0"), "--rm=false", "--detach", "--null-io", "--rootfs", root, "c", "/bin/sleep", "1000")

		var spec specs.Spec
		h.NoError(json.Unmarshal([]byte(h.read(bundles+"/c/config.json")), &spec))
		for _, mount := range spec.Mounts {
			h.NotContains(mount.Source, root)
		}
		pid := strings.TrimSpace(h.read(bundles + "/c/init.pid"))
		h.Contains(h.read("/proc/"+pid+"/root/etc/ld.so.cache"), "/usr/local/cuda/compat/libcuda.so.1")
		h.NotContains(h.read("/proc/"+pid+"/mountinfo"), filepath.Base(outside.dir)+" /usr")
		h.NotContains(h.read("/proc/"+pid+"/mountinfo"), "compat")
		outside.untouched()
	})
}

// CVE-2024-0135, CVE-2024-0136, CVE-2024-0137 and CVE-2025-23266.
func TestNothingOfTheImageRunsOnTheHost(t *testing.T) {
	onGPUHost(t, func(h *host) {
		outside, root := h.newScratch(), h.copyOfDebian()
		payload := fmt.Sprintf("#include <fcntl.h>\n__attribute__((constructor)) static void run(void) { creat(%q, 0600); }\nint main(void) {}", outside.dir+"/ran")
		h.NoError(shell.Compile(root+"/payload.so", payload, "-shared", "-fPIC"))
		for _, program := range []string{"/usr/sbin/ldconfig", "/usr/sbin/ldconfig.real", "/usr/bin/nvidia-smi", "/usr/bin/nvidia-modprobe", "/usr/bin/nvshim"} {
			h.NoError(shell.Compile(root+program, payload))
		}
		h.write(root+"/etc/ld.so.preload", "/payload.so\n")
		// The probe runs too, since this is the host's first GPU container.
		h.run(gpus("0"), env("LD_PRELOAD="+root+"/payload.so"), env("LD_LIBRARY_PATH="+root), env("PATH="+root+"/usr/bin:"+root+"/usr/sbin"),
			"--rm=false", "--detach", "--null-io", "--rootfs", root, "c", "/bin/sleep", "1000")
		outside.untouched()

		var spec specs.Spec
		h.NoError(json.Unmarshal([]byte(h.read(bundles+"/c/config.json")), &spec))
		hook := spec.Hooks.Prestart[0] //nolint:staticcheck // That is the kind of hook that the product adds.
		h.Equal(node.Shim, hook.Path)
		h.Equal([]string{"PATH=/nonexistent"}, hook.Env)
		// The only programs of the host's that the container sees are the driver's, read-only.
		_, err := os.OpenFile("/proc/"+strings.TrimSpace(h.read(bundles+"/c/init.pid"))+"/root/usr/lib/nvidia-host/bin/nvidia-smi", os.O_WRONLY, 0)
		h.ErrorIs(err, unix.EROFS)

		// Show that the test can fail: the payload does create its file when it runs on the host.
		h.must(root + "/usr/sbin/ldconfig")
		h.FileExists(outside.dir + "/ran")
	})
}

// CVE-2026-24260.
func TestAnImageThatChangesUnderTheHookCannotRedirectIt(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		outside, root := h.newScratch(), h.copyOfDebian()
		swapped := []string{"/etc/ld.so.conf.d", "/etc/vulkan", "/usr/share", "/usr/lib/firmware"}
		for _, folder := range swapped {
			h.NoError(os.MkdirAll(root+folder, 0o755))
			h.NoError(shell.Link(root+folder+".link", outside.dir))
		}
		stop := make(chan struct{})
		var swapper sync.WaitGroup
		swapper.Go(func() {
			for {
				for _, folder := range swapped {
					_ = unix.Renameat2(unix.AT_FDCWD, root+folder, unix.AT_FDCWD, root+folder+".link", unix.RENAME_EXCHANGE)
				}
				select {
				case <-stop:
					return
				default:
				}
			}
		})
		for range 15 {
			_, _ = ctrRun(gpus("0"), "--rootfs", root, "c", "/bin/true")
		}
		close(stop)
		swapper.Wait()
		outside.untouched()
		h.NotEmpty(h.must("find", root+"/etc", root+"/tmp", "-name", "*nvidia*"), "the hook ran")
	})
}

func TestSpecialAndHugeFilesAreRefusedQuickly(t *testing.T) {
	makeFifo := func(path string) error { return errors.Join(os.Remove(path), unix.Mkfifo(path, 0o644)) }
	makeHuge := func(path string) error { return os.Truncate(path, 1<<40) }
	for _, c := range []struct {
		name, file string
		damage     func(path string) error
		message    string
	}{
		{"a fifo as the cache is refused", "/etc/ld.so.cache", makeFifo, "is not a regular file"},
		{"a huge cache is refused", "/etc/ld.so.cache", makeHuge, "has 1099511627776 bytes, over the limit"},
		{"a huge configuration is refused", "/etc/ld.so.conf", makeHuge, "has 1099511627776 bytes, over the limit"},
	} {
		t.Run(c.name, func(t *testing.T) {
			onGPUHost(t, func(h *host) {
				root := h.copyOfDebian()
				h.NoError(c.damage(root + c.file))
				h.Contains(h.refused(gpus("0"), "--rootfs", root, "c", "/bin/true"), c.file+" "+c.message)
			})
		})
	}
}

func TestFifosInOptionalPlacesAreSkippedAndAHugeRequestIsRefused(t *testing.T) {
	onGPUHost(t, func(h *host) {
		root := h.copyOfDebian()
		h.NoError(os.MkdirAll(root+"/usr/local/cuda/compat", 0o755))
		h.must("mkfifo", root+"/usr/local/cuda/compat/libcuda.so.580.1.2", root+"/etc/ld.so.conf.d/0-nvidia-host.conf")
		h.Equal(driverLoaded, h.inRoot(root, "/bin/sh", "-c", loadDriver))
		h.Contains(h.refusal(gpus(strings.Repeat("0,", 5000))), "names 5000 devices, over the limit of 4096")
	})
}
