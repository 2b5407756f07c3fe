//go:build integration

package integration

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sys/unix"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

const cdiFile = "/var/run/cdi/nvshim.yaml"

// generateCDI has the CDI library read and validate the file.
func (h *host) generateCDI(path string) *cdi.Spec {
	h.Helper()
	h.must("nvshim", "cdi", "generate", "--output", path)
	spec, err := cdi.ReadSpec(path, 0)
	h.NoError(err)
	return spec
}

func cdiDevice(name string) string {
	return "--device=nvidia.com/gpu=" + name
}

func TestTheCDIFileNamesEachDeviceAtTheLowestVersion(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.Partition(1, slice4g, slice2g))
		spec := h.generateCDI(cdiFile)
		h.Equal("0.5.0", spec.Version, "names may begin with a digit from then on")
		h.Len(spec.Devices, 2*(4+2)+1)
		h.Equal(h.read(cdiFile), h.must("nvshim", "cdi", "generate"))

		for name, nodes := range map[string]string{"0": "nvidia2", simgpu.GPUs()[2].UUID: "nvidia0", "all": "nvidia0 nvidia1 nvidia2 nvidia3"} {
			h.Equal(nodes+"\n"+driverLoaded, h.sh(listGPUNodes+";"+loadDriver, onStockShim(cdiDevice(name))...))
		}
		own, allowed := tryCapabilities(slice2g, 1, "allowed")
		neighbours, denied := tryCapabilities(slice4g, 1, "denied (EPERM)")
		h.Equal(allowed+denied, h.sh(own+neighbours, onStockShim(cdiDevice("1:1"))...))

		h.Equal("0.5.0", h.generateCDI("/tmp/spec.json").Version)
		output, _ := exec.Command("nvshim", "cdi", "generate", "--output=/tmp/spec.txt").CombinedOutput()
		h.Contains(string(output), "engines read only CDI files named *.yaml or *.json")
	})
}

func TestCDIGivesWhatTheShimWould(t *testing.T) {
	for _, kind := range []string{"view", "one mount per file"} {
		t.Run(kind, func(t *testing.T) {
			onGPUHost(t, func(h *host) {
				if kind != "view" {
					h.NoError(sandbox.Mount("tmpfs", views, "tmpfs", unix.MS_NOEXEC, ""))
				}
				h.installFullDriver()
				h.NoError(simgpu.LoadDRM(renderGroup))
				h.generateCDI(cdiFile)
				const survey = "cd /dev; echo nvidia* dri/* dri/*/*; cat /etc/nvidia/*/* /proc/driver/nvidia/params; ldconfig -p; ls /usr/bin"
				throughCDI := []oci.SpecOpts{cdiopts.WithCDIDevices("nvidia.com/gpu=1")}
				running := h.start(task{id: "cdi", runtime: node.StockRuntime, spec: throughCDI})
				h.Equal(h.exec(h.start(task{id: "shim", spec: withGPUs("1")}), survey), h.exec(running, survey))
				h.manifestsResolve(running)

				confined := h.start(h.inUserNamespace(task{id: "userns", spec: throughCDI}))
				h.Equal(driverLoaded+"/dev/nvidia3: allowed\n", h.exec(confined, loadDriver+"; check open /dev/nvidia3"))
			})
		})
	}
}

// installOldPodman adds a program that answers like a Podman that cannot read groups in a CDI file.
func (h *host) installOldPodman() {
	h.write("/usr/local/bin/podman", "#!/bin/sh\necho podman version 4.9.3\n")
}

func TestCDILetsAnyUserOpenTheNodesOfAGroup(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(simgpu.LoadDRM(renderGroup))
		const (
			node    = "/dev/dri/renderD129"
			volume  = "--mount=type=bind,src=/dev/dri,dst=/dev/dri,options=rbind"
			warning = node + " is the host's own node, which needs the host's group 109: add that group"
		)
		open := func(flags ...string) string {
			return h.sh("check open "+node, onStockShim(append(flags, cdiDevice("1"), "--user=1000:1000")...)...)
		}
		h.runCase("new engines add the group, which serves in a volume too", func() {
			h.Equal("0.7.0", h.generateCDI(cdiFile).Version)
			h.Equal(node+": allowed\n", open())
			h.Equal(node+": allowed\n", open(volume))
		})
		h.runCase("a distribution's own containerd counts too", func() {
			const k3s = "/var/lib/rancher/k3s/data/current/bin/containerd"
			h.write(k3s, "#!/bin/sh\necho containerd github.com/k3s-io/containerd v1.7.11-k3s2\n")
			h.Equal("0.5.0", h.generateCDI(cdiFile).Version)
			h.NoError(os.Remove(k3s))
		})
		h.installOldPodman()
		h.runCase("beside an old engine, the hook opens the container's own node", func() {
			h.Equal("0.5.0", h.generateCDI(cdiFile).Version)
			h.Equal(node+": allowed\n", open())
			h.NotContains(h.containerdLog(), warning)
		})
		h.runCase("a node that the runtime makes in a volume has the host's mode", func() {
			h.NoError(os.Remove(node))
			output := open(volume)
			h.Equal("660\n", h.must("stat", "--format=%a", node))
			h.Equal(node+": Permission denied\n", output)
			h.eventuallyLogged(warning)
		})
		h.runCase("the host's /dev as a volume stays as it is", func() {
			h.Equal(node+": Permission denied\n", open("--mount=type=bind,src=/dev,dst=/dev,options=rbind"))
			h.Equal("660\n", h.must("stat", "--format=%a", node))
		})
		h.runCase("device_groups turns both ways off", func() {
			h.configure("device_groups = false")
			h.generateCDI(cdiFile)
			h.Equal(node+": Permission denied\n", open())
			h.NoError(os.Remove("/usr/local/bin/podman"))
			h.generateCDI(cdiFile)
			h.Equal(node+": Permission denied\n", open())
		})
	})
}

func TestTheCDIFileOfAnEarlierReleaseStillWorks(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.generateCDI(cdiFile)
		earlier := strings.NewReplacer("hookName: createRuntime", "hookName: createContainer", "-from-bundle", "-inside").Replace(h.read(cdiFile))
		h.Contains(earlier, "hookName: createContainer")
		h.Contains(earlier, "- -inside")
		h.write(cdiFile, earlier)
		// The variable would add the other GPUs if the shim did not recognise the file's hook.
		spec := append([]oci.SpecOpts{cdiopts.WithCDIDevices("nvidia.com/gpu=1")}, withGPUs("all")...)
		for _, container := range []task{{id: "plain", spec: spec}, h.inUserNamespace(task{id: "userns", spec: spec})} {
			h.Equal(driverLoaded+"nvidia3\n", h.exec(h.start(container), loadDriver+"; "+listGPUNodes))
		}
	})
}

func TestAContainerThatCameThroughCDIIsNotEditedAgain(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.generateCDI(cdiFile)
		// The variable is set after the CDI edits, which have made it "void".
		running := h.start(task{id: "c", spec: append([]oci.SpecOpts{cdiopts.WithCDIDevices("nvidia.com/gpu=0")}, withGPUs("all")...)})
		h.Equal("nvidia2\n", h.exec(running, listGPUNodes))
		stored, err := h.client.ContainerService().Get(h.ctx, "c")
		h.NoError(err)
		h.Equal(string(stored.Spec.GetValue()), h.read(bundles+"/c/config.json"))
	})
}

func TestTheWatchingCDIGeneratorFollowsTheDriver(t *testing.T) {
	onPlainHost(t, func(h *host) {
		_, command, _ := strings.Cut(h.read("../contrib/systemd/nvshim-cdi.service"), "\nExecStart=")
		command, _, _ = strings.Cut(command, "\n")
		var log buffer
		watcher := exec.Command("sh", "-c", "exec "+command)
		watcher.Stderr = &log
		h.NoError(watcher.Start())
		h.eventuallyPrints(&log, "no NVIDIA driver is loaded")
		follows := func(text string) {
			h.eventually("the file has "+text, func() bool {
				content, _ := os.ReadFile(cdiFile)
				return strings.Contains(string(content), text)
			})
		}
		h.NoError(simgpu.Boot())
		follows(simgpu.Version)
		h.NoError(errors.Join(simgpu.InstallDriver(newVersion, simgpu.LibraryDir()), simgpu.LoadModule(newVersion)))
		follows(newVersion)
		h.Contains(h.sh("nvidia-smi", onStockShim(cdiDevice("0"))...), "driver "+newVersion)
		h.NoError(simgpu.LoadUVM(499))
		follows("major: 499")
		h.NoError(simgpu.LoadDRM(renderGroup))
		follows("cdiVersion: 0.7.0")
		h.installOldPodman()
		follows("cdiVersion: 0.5.0")
		h.NoError(errors.Join(watcher.Process.Signal(syscall.SIGTERM), watcher.Wait()))
	})
}
