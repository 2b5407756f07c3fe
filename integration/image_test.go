//go:build integration

package integration

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	loadDriver   = "env -i /usr/bin/check load libcuda.so.1 libcuda.so libnvidia-ml.so.1"
	driverLoaded = `libcuda.so.1 => /usr/lib/nvidia-host/lib/libcuda.so.1
libcuda.so => /usr/lib/nvidia-host/lib/libcuda.so
libnvidia-ml.so.1 => /usr/lib/nvidia-host/lib/libnvidia-ml.so.1
`
)

func (h *host) compileLibrary(path, soname string) {
	h.Helper()
	h.NoError(shell.Compile(path, "int demo;", "-shared", "-fPIC", "-Wl,-soname,"+soname))
}

func TestTheDriverLoadsByNameInADebianStyleImage(t *testing.T) {
	onGPUHost(t, func(h *host) {
		root := h.copyOfDebian()
		h.NoError(shell.Compile(root+"/usr/bin/linked", "int cuInit(unsigned); int main(void) { return cuInit(0) != 100; }", "-l:libcuda.so.1"))
		custom := h.importRoot(root)
		h.Equal(driverLoaded, h.run(gpus("0"), custom, "c", "sh", "-c", loadDriver+" && linked"))

		listing := h.run(gpus("0"), custom, "c", "ldconfig", "-p")
		for _, name := range []string{"libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"} {
			h.Regexp(`\t`+name+` \(libc6,\S+\) => /usr/lib/nvidia-host/lib/`+name+"\n", listing)
		}

		running := h.start(task{id: "c", spec: withGPUs("0")})
		h.Equal(driverLoaded, h.exec(running, loadDriver))
		h.Equal(driverLoaded, h.exec(running, "ldconfig && "+loadDriver), "after ldconfig has rebuilt the cache")
		h.Equal("/usr/bin/nvidia-smi\n", h.exec(running, "command -v nvidia-smi"))
		h.Contains(h.exec(running, "(: >/usr/lib/nvidia-host/lib/libcuda.so.1) 2>&1; true"), "Read-only file system")
	})
}

func TestTheImagesOwnLibrariesResolveAsBefore(t *testing.T) {
	onGPUHost(t, func(h *host) {
		for _, format := range []string{"old", "compat", "new"} {
			root := h.copyOfDebian()
			h.compileLibrary(root+"/usr/local/lib/libdemo.so.1", "libdemo.so.1")
			h.compileLibrary(root+simgpu.LibraryDir()+"/libdemo.so.1", "libdemo.so.1")
			h.compileLibrary(root+"/usr/local/lib/libcuda.so.1", "libcuda.so.1")
			h.compileLibrary(root+"/usr/local/lib/libfast.so.1", "libfast.so.1")
			if format == "new" && runtime.GOARCH == "amd64" {
				h.compileLibrary(root+"/usr/local/lib/glibc-hwcaps/x86-64-v2/libfast.so.1", "libfast.so.1")
			}
			h.NoError(image.Ldconfig(root, "-c", format))
			custom := h.importRoot(root)

			const script = "check load libdemo.so.1 libfast.so.1; ldconfig -p"
			without := strings.Split(h.run(custom, "c", "sh", "-c", script), "\n")
			h.Equal("libdemo.so.1 => /usr/local/lib/libdemo.so.1", without[0])
			var with []string
			for line := range strings.SplitSeq(h.run(gpus("0"), custom, "c", "sh", "-c", script), "\n") {
				if !strings.Contains(line, "nvidia-host") {
					with = append(with, line)
				}
			}
			const countLine = 2
			with[countLine] = without[countLine]
			h.Equal(without, with, "%s format", format)
			h.Equal(driverLoaded, h.run(gpus("0"), custom, "c", "sh", "-c", loadDriver), "%s format", format)
		}
	})
}

func TestLibrariesThatTheImageNeverIndexedAreFound(t *testing.T) {
	onGPUHost(t, func(h *host) {
		root := h.copyOfDebian()
		h.NoError(os.Remove(root + "/etc/ld.so.cache"))
		h.compileLibrary(root+"/usr/local/lib/libdemo.so.1.2", "libdemo.so.1")
		h.Equal("libdemo.so.1 => /usr/local/lib/libdemo.so.1.2\n"+driverLoaded,
			h.run(gpus("0"), h.importRoot(root), "c", "sh", "-c", "check load libdemo.so.1; "+loadDriver))
	})
}

func TestALibraryAddedAfterLdconfigIsFoundInAnImageWithOneTime(t *testing.T) {
	onGPUHost(t, func(h *host) {
		root := h.copyOfDebian()
		h.compileLibrary(root+"/usr/local/lib/libdemo.so.1", "libdemo.so.1")
		h.must("find", root, "-exec", "touch", "--no-dereference", "--date=2024-03-05", "{}", "+")
		h.Equal("libdemo.so.1 => /usr/local/lib/libdemo.so.1\n",
			h.run(gpus("0"), h.importRoot(root), "c", "check", "load", "libdemo.so.1"))
	})
}

func TestRestrictedContainersGetTheDriver(t *testing.T) {
	onGPUHost(t, func(h *host) {
		running := h.start(task{id: "locked", spec: append(withGPUs("0"), oci.WithRootFSReadonly(), oci.WithUIDGID(65532, 65532), oci.WithCapabilities(nil))})
		h.Equal(driverLoaded, h.exec(running, loadDriver))
		h.Contains(h.exec(running, "(: >/etc/new) 2>&1; true"), "Read-only file system")

		root := h.copyOfDebian()
		h.NoError(os.RemoveAll(root + "/etc"))
		h.Contains(h.run(gpus("0"), "--rootfs", root, "bare", "/usr/bin/nvidia-smi"), simgpu.GPUs()[0].UUID)
	})
}

func (h *host) inUserNamespace(t task) task {
	h.Helper()
	debian, err := h.client.GetImage(h.ctx, debianImage)
	h.NoError(err)
	mapping := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 100000, Size: 65536}}
	t.container = []containerd.NewContainerOpts{containerd.WithRemappedSnapshot(t.id, debian, 100000, 100000)}
	t.spec = append(t.spec, oci.WithUserNamespace(mapping, mapping))
	return t
}

func TestAUserNamespaceGetsItsGPU(t *testing.T) {
	onGPUHost(t, func(h *host) {
		var output buffer
		script := loadDriver + "; check open /dev/nvidia2 /dev/nvidia3; stat -c %u:%g /etc/ld.so.cache /usr/bin/nvidia-smi; echo reopened >/dev/stdout"
		h.Zero(h.finish(h.start(h.inUserNamespace(task{id: "c", script: script, spec: withGPUs("0"), io: output.asOutput()}))), output.String())
		h.Equal(driverLoaded+"/dev/nvidia2: allowed\n/dev/nvidia3: absent\n0:0\n0:0\nreopened\n", output.String())
	})
}

func TestVolumesAreNeverWritten(t *testing.T) {
	onGPUHost(t, func(h *host) {
		folder, file := h.TempDir(), h.TempDir()+"/nvidia-smi"
		h.write(file, "the user's\n")
		bind := func(source, destination string) string {
			return fmt.Sprintf("--mount=type=bind,src=%s,dst=%s,options=rbind:rw", source, destination)
		}
		h.Equal("the user's\n"+driverLoaded,
			h.run(gpus("0"), bind(folder, "/etc/ld.so.conf.d"), bind(file, "/usr/bin/nvidia-smi"), debianImage, "c", "sh", "-c", "cat /usr/bin/nvidia-smi; "+loadDriver))
		h.eventuallyLogged("/etc/ld.so.conf.d: a volume is mounted there")
		h.eventuallyLogged("/usr/bin/nvidia-smi: a volume is mounted there")

		// With a volume on /etc the hook cannot write the cache. The loader then finds the
		// driver through the links in the image's library folder.
		h.Contains(h.run(gpus("0"), bind(folder, "/etc"), debianImage, "c", "nvidia-smi"), simgpu.GPUs()[0].UUID)
		h.Empty(h.must("ls", "-A", folder))
	})
}
