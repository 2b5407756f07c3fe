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
	"nvshim/integration/internal/shell"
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
		h.must("systemd-analyze", "verify", "--man=no", "nvshim-cdi.service", "nvshim-device-plugin.service", "nvshim-dra.service")
		h.Contains(h.must("nvshim", "dra", "--help"), "--sharing")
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

		h.NoError(os.MkdirAll("/run/systemd/system", 0o755))
		h.write("/usr/local/bin/systemctl", "#!/bin/sh\necho \"$*\" >>/tmp/systemctl\n")
		installed := h.read(mainConfig)
		refusal, err := shell.Run("dpkg", "--remove", "containerd-shim-nvidia")
		h.Error(err)
		h.Regexp("container default/c +has GPUs(?s:.*)NVSHIM_FORCE_REMOVAL=1", refusal)
		h.Equal(installed, h.read(mainConfig))
		calls, _ := os.ReadFile("/tmp/systemctl")
		h.NotContains(string(calls), "disable")
		kubelet.restartUnder()
		h.Contains(h.exec(running, "nvidia-smi"), simgpu.GPUs()[0].UUID)

		h.must("env", "NVSHIM_FORCE_REMOVAL=1", "dpkg", "--remove", "containerd-shim-nvidia")
		h.Equal(criBase, h.read(mainConfig))
		h.Contains(h.read("/tmp/systemctl"), "disable --now nvshim-cdi.service nvshim-device-plugin.service nvshim-dra.service")
		h.must("sh", "-c", "dpkg --install /tmp/packages-next/*.deb && nvshim install --old-names")
		h.removeContainers()
		h.nothingLeft()

		// A pod can hold a claim without a running container.
		unprepare := h.replace("/var/lib/containerd-shim-nvidia/plugin/claims/a.claim.json", "{}")
		_, err = shell.Run("dpkg", "--remove", "containerd-shim-nvidia")
		h.ErrorContains(err, "could not end without nvshim-dra")
		unprepare()

		h.must("dpkg", "--remove", "containerd-shim-nvidia")
		h.Equal(criBase, h.read(mainConfig))
		h.Empty(h.must("find", "/usr/bin", "-name", "nvshim*", "-o", "-name", "nvidia-container*"))
	})
}

func TestTheRPMPackageStaysWhileAPodRunsUnderItsShim(t *testing.T) {
	onPlainHost(t, func(h *host) {
		// This host's database of RPMs is empty, so it does not list glibc.
		const rpm = "rpm --dbpath /tmp/rpmdb --nodeps "
		h.NoError(errors.Join(os.Remove(node.Shim), os.Remove(node.Nvshim), os.Remove(node.Wrapper)))
		h.must("sh", "-c", rpm+"--install "+programs.Product+"/packages/*.rpm")
		h.write(mainConfig, criBase)
		h.must("/usr/bin/nvshim", "install", "--default")
		installed := h.read(mainConfig)
		kubelet := h.restartWithCRI(installed)
		leftByDrain := kubelet.startPod("agent", "", "")

		refusal, err := shell.Run("sh", "-c", rpm+"--erase containerd-shim-nvidia")
		h.Error(err)
		h.Regexp("pod test/agent\n(?s:.*)Drain the node(?s:.*)nvshim uninstall --force --restart", refusal)
		h.Equal(installed, h.read(mainConfig))

		// These are the steps that the refusal gives.
		h.must("/usr/bin/nvshim", "uninstall", "--force")
		kubelet.restartUnder()
		h.NoError(leftByDrain.exec())
		leftByDrain.remove()
		recreated := kubelet.startPod("agent", "", "")
		h.must("sh", "-c", rpm+"--erase containerd-shim-nvidia")
		h.NoFileExists("/usr/bin/nvshim")
		h.Equal(criBase, h.read(mainConfig))
		kubelet.restartUnder()
		h.NoError(recreated.exec())
		recreated.remove()
	})
}
