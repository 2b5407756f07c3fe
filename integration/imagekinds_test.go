//go:build integration

package integration

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// inRoot runs a command in a GPU container whose root is the given folder.
func (h *host) inRoot(root string, command ...string) string {
	h.Helper()
	return h.run(append([]string{gpus("0"), "--rootfs", root, "c"}, command...)...)
}

func TestARHELStyleImageGetsItsLinksInLib64(t *testing.T) {
	onGPUHost(t, func(h *host) {
		for _, format := range []string{"old", "compat", "new"} {
			root := h.copyOfDebian()
			h.NoError(image.MakeRHELStyle(root, format))
			h.Equal(driverLoaded+"/usr/lib64/libcuda.so.1\n"+driverLoaded,
				h.inRoot(root, "/bin/sh", "-c", loadDriver+"; ls -L /usr/lib*/libcuda.so.1; /sbin/ldconfig; "+loadDriver), format)
		}
	})
}

func TestAMuslImageLoadsTheDriverAndItsOwnLibraries(t *testing.T) {
	if _, err := exec.LookPath("musl-gcc"); err != nil {
		t.Skip("this needs musl-gcc")
	}
	pathFile := "/etc/ld-musl-" + image.Arch() + ".path"
	for _, c := range []struct{ name, folder, paths string }{
		{"the default folders are kept", "/usr/local/lib", ""},
		{"the folders of a path file are kept", "/opt/lib", "/lib\n/opt/lib"},
	} {
		t.Run(c.name, func(t *testing.T) {
			onGPUHost(t, func(h *host) {
				root := h.TempDir()
				h.NoError(image.Musl(root))
				h.compileLibrary(root+c.folder+"/libdemo.so.1", "libdemo.so.1")
				if c.paths != "" {
					h.write(root+pathFile, c.paths)
				}
				for range 2 {
					h.Equal("libcuda.so.1 => /usr/lib/nvidia-host/lib/libcuda.so.1\nlibdemo.so.1 => "+c.folder+"/libdemo.so.1\n",
						h.inRoot(root, "/bin/check", "load", "libcuda.so.1", "libdemo.so.1"))
				}
				h.Equal(1, strings.Count(h.read(root+pathFile), "nvidia-host"))
			})
		})
	}
}

func TestMinimalImagesStart(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		distroless := h.TempDir()
		h.NoError(image.Distroless(distroless))
		h.Equal(driverLoaded, h.inRoot(distroless, "/check", "load", "libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"))

		static := h.TempDir()
		h.NoError(shell.Compile(static+"/open", "#include <unistd.h>\nint main(void) { return access(\"/dev/nvidia2\", F_OK); }", "-static"))
		h.inRoot(static, "/open")
	})
}

func TestNixStyleLinksResolveInsideTheImage(t *testing.T) {
	onGPUHost(t, func(h *host) {
		outside := h.TempDir()
		for _, target := range []string{"/nix/store/abc-root/lib", outside} {
			root := h.TempDir()
			h.NoError(errors.Join(shell.Compile(root+"/true", "int main(void) {}", "-static"), shell.Link(root+"/lib", target), shell.Link(root+"/etc", target+"-etc")))
			h.inRoot(root, "/true")
			h.Contains(h.must("readlink", root+target+"/firmware/nvidia/"+simgpu.Version+"/gsp_ga10x.bin"), "usr/lib/nvidia-host/firmware")
			h.Contains(h.must("readlink", root+"/usr/lib64/libcuda.so.1"), "nvidia-host/lib")

			h.NoError(shell.Link(root+"/lib", "/lib"))
			h.Contains(h.refused(gpus("0"), "--rootfs", root, "c", "/true"), "too many levels of symbolic links): repair that path in the image")
		}
		h.Empty(h.must("ls", "-A", outside))
		h.NoDirExists(outside + "-etc")
	})
}

func TestARootThatIsMountedReadOnlyIsRefusedWithTheReason(t *testing.T) {
	onGPUHost(t, func(h *host) {
		root := h.copyOfDebian()
		h.inRoot(root, "/bin/true") // so that runc finds its mount points
		h.NoError(sandbox.Mount(root, root, "", unix.MS_BIND, ""))
		h.NoError(sandbox.Mount("", root, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		h.Contains(h.refused(gpus("0"), "--rootfs", root, "c", "/bin/true"), "read-only file system): give it a writable snapshot")
		h.NoError(unix.Unmount(root, 0))
	})
}

func TestAnImageSavedFromAGPUContainerRunsOnAnotherDriver(t *testing.T) {
	onGPUHost(t, func(h *host) {
		root := h.copyOfDebian()
		// NVIDIA's toolkit leaves its mount points, and the links and cache that ldconfig made.
		h.compileLibrary(root+simgpu.LibraryDir()+"/libcuda.so.535.1.2", "libcuda.so.1")
		h.NoError(errors.Join(image.Ldconfig(root), os.Truncate(root+simgpu.LibraryDir()+"/libcuda.so.535.1.2", 0)))
		h.write(root+"/usr/bin/nvidia-smi", "")
		h.installFullDriver()
		h.inRoot(root, "/bin/true")
		saved := h.importRoot(root)

		h.must("find", "/usr/lib", "-name", "lib*nvidia*.so*", "-delete")
		h.NoError(errors.Join(simgpu.InstallDriver(newVersion, simgpu.LibraryDir()), simgpu.LoadModule(newVersion)))
		output := h.run(gpus("0"), saved, "c", "sh", "-c", loadDriver+"; nvidia-smi; ldconfig -p; ls -A /etc/vulkan/icd.d "+simgpu.LibraryDir())
		h.Contains(output, driverLoaded+"Simulated nvidia-smi "+newVersion)
		for _, stale := range []string{simgpu.Version, "libEGL_nvidia", "nvidia_icd.json"} {
			h.NotContains(output, stale)
		}
		h.run(saved, "c", "true")
	})
}
