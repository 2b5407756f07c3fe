//go:build integration && package

package integration

import (
	"errors"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

var sysroot = flag.String("sysroot", "", "the old glibc that the packages were linked against, if they were")

func TestThePackageInstallsUpgradesUnderAContainerAndLeaves(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.must("cp", "-r", programs.Product+"/packages", programs.Product+"/packages-next", "/tmp")
		h.must("sh", "-c", "cd /tmp/packages && ls *.deb *.rpm *.tar.gz && sha256sum --check SHA256SUMS")
		h.must("sh", "-c", "mkdir /tmp/unpacked && tar -xzf /tmp/packages/*.tar.gz -C /tmp/unpacked")
		if *sysroot != "" {
			loaders, _ := filepath.Glob(*sysroot + "/lib64/ld-linux*")
			h.Contains(h.must(loaders[0], "--library-path", *sysroot+"/lib64", "/tmp/unpacked/bin/nvshim", "--version"), "nvshim version")
		}
		// Hide the programs that were built in the checkout, so that only the package's can run.
		h.NoError(errors.Join(os.Remove(node.Shim), os.Remove(node.Nvshim), os.Remove(node.Wrapper), sandbox.Mount("tmpfs", programs.Product, "tmpfs", unix.MS_RDONLY, "")))
		h.Chdir("/")

		h.must("sh", "-c", "dpkg --install /tmp/packages/*.deb")
		for file := range strings.FieldsSeq(h.must("find", "/tmp/unpacked", "!", "-type", "d", "-printf", "%P\n")) {
			h.must("cmp", "/tmp/unpacked/"+file, "/usr/"+file)
		}
		h.must("systemd-analyze", "verify", "--man=no", "nvshim-cdi.service", "nvshim-device-plugin.service")
		h.write(mainConfig, criBase)
		h.must("nvshim", "install", "--old-names")
		kubelet := h.restartWithCRI(h.read(mainConfig))
		h.must("nvshim", "doctor")
		running := h.start(task{id: "c", spec: withGPUs("0")})

		h.must("sh", "-c", "dpkg --install /tmp/packages-next/*.deb")
		h.Contains(h.must("nvshim", "--version"), "999.0.0")
		h.Contains(h.exec(running, "nvidia-smi"), simgpu.GPUs()[0].UUID)
		h.Equal([]string{"c:0"}, h.holders())
		log, err := kubelet.runPod("nvidia", "1", "nvidia-smi")
		h.NoError(err)
		h.Contains(log, simgpu.GPUs()[1].UUID)
		h.removeContainers()
		h.nothingLeft()

		h.must("dpkg", "--remove", "containerd-shim-nvidia")
		h.Equal(criBase, h.read(mainConfig))
		h.Empty(h.must("find", "/usr/bin", "-name", "nvshim*", "-o", "-name", "nvidia-container*"))
	})
}
