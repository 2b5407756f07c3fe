//go:build integration

package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sys/unix"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

// withClaimsOf writes a CDI file like a DRA claim's for each of the GPUs, and gives a container them all.
func (h *host) withClaimsOf(indices ...string) oci.SpecOpts {
	h.Helper()
	var names []string
	for _, index := range indices {
		spec := h.generateCDI("/tmp/claim.json").Spec
		spec.Kind = "k8s.gpu.nvidia.com/claim"
		spec.Devices = slices.DeleteFunc(spec.Devices, func(d cdispec.Device) bool { return d.Name != index })
		hook := spec.ContainerEdits.Hooks[0]
		for _, node := range spec.Devices[0].ContainerEdits.DeviceNodes {
			hook.Args = append(hook.Args, "-claimed-node="+node.Path)
		}
		content, err := json.Marshal(spec)
		h.NoError(err)
		h.write(fmt.Sprintf("/var/run/cdi/claim-%s.json", index), string(content))
		names = append(names, spec.Kind+"="+index)
	}
	return cdiopts.WithCDIDevices(names...)
}

func TestAContainerKeepsItsClaimsBesideItsAllocation(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(simgpu.LoadDRM(renderGroup))
		gpu, claims := simgpu.GPUs()[1], h.withClaimsOf("0", "2")
		h.allocate(gpu, &api.ContainerAllocateResponse{Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": gpu.UUID}})
		// The node of GPU 3 stands for one in the plugin's answer that a reboot has given to another GPU.
		running := h.start(task{id: "c", spec: []oci.SpecOpts{asPod("default", "p"), withGPUs(gpu.UUID)[0], claims, oci.WithLinuxDevice(simgpu.GPUs()[3].Node(), "rw")}})
		h.Equal("0 2 3 driver\nrenderD128 renderD129 renderD130\n", h.exec(running, gpusAndDriver+"; cd /dev/dri; echo render*"))
		h.Equal(uuidsAt(0, 1, 2), uuidsIn(h.exec(running, "nvidia-smi -L")))
	})
}

func TestAContainerThatHasOnlyClaimsIsLeftAsItIs(t *testing.T) {
	onGPUHost(t, func(h *host) {
		claims := h.withClaimsOf("0", "2")
		h.allocate(simgpu.GPUs()[1], &api.ContainerAllocateResponse{})
		h.NoError(os.Remove("/run/containerd-shim-nvidia/inventory.json"))
		probes := simgpu.Inits()
		isUntouched := func(namespace, devices string) {
			defer h.removeContainers()
			variables := oci.WithEnv([]string{"NVIDIA_VISIBLE_DEVICES=" + devices, "NVIDIA_GDS=enabled", "NVIDIA_MIG_CONFIG_DEVICES=bad"})
			running := h.start(task{id: "c", spec: []oci.SpecOpts{asPod(namespace, "other"), claims, variables}})
			stored, err := h.client.ContainerService().Get(h.ctx, "c")
			h.NoError(err)
			h.Equal(string(stored.Spec.GetValue()), h.read(bundles+"/c/config.json"))
			h.Equal("0 2 driver\n", h.exec(running, gpusAndDriver))
			h.Equal(probes, simgpu.Inits())
		}
		isUntouched("default", "all")
		isUntouched("kube-system", managementDevice)
		h.write(checkpointFile, "{")
		isUntouched("default", "1")
		h.configure("typo = 1")
		isUntouched("kube-system", "all")
	})
}

// onEachDriverLayout runs test with the driver as a view, and with its files mounted on a tmpfs.
func (h *host) onEachDriverLayout(test func()) {
	h.installFullDriver()
	h.NoError(simgpu.LoadDRM(renderGroup))
	h.runCase("view", test)
	h.NoError(sandbox.Mount("tmpfs", views, "tmpfs", unix.MS_NOEXEC, ""))
	h.Contains(h.must("nvshim", "list"), "mounted one by one")
	h.runCase("one mount per file", test)
}

// twoClaimsGiveWhatOneCDIFileWould compares containers that container makes from the given options.
func (h *host) twoClaimsGiveWhatOneCDIFileWould(container func(oci.SpecOpts) task) {
	h.Helper()
	defer h.removeContainers()
	survey := strings.Join([]string{
		loadDriver, "cd /dev; echo nvidia* dri/* dri/*/*", "cat /etc/nvidia/*/* /proc/driver/nvidia/params /etc/ld.so.conf.d/*", "ldconfig -p",
		"ls -A /usr/bin /etc/vulkan/* /usr/lib/*/ /usr/lib/nvidia-host/*",
		"while read id parent number root place rest; do case $place in *nvidia-host*) echo $place;; esac; done </proc/self/mountinfo",
	}, "; ")
	h.generateCDI(cdiFile)
	expected := h.exec(h.start(container(cdiopts.WithCDIDevices("nvidia.com/gpu=0", "nvidia.com/gpu=2"))), survey)
	h.Contains(expected, "ModifyDeviceFiles: 0")
	h.Equal(expected, h.exec(h.start(container(h.withClaimsOf("0", "2"))), survey))
	h.NotContains(h.containerdLog(), "skipped a step")
}

func TestTheHookRunsOnceForEachClaim(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.onEachDriverLayout(func() {
			h.twoClaimsGiveWhatOneCDIFileWould(func(devices oci.SpecOpts) task {
				return task{id: nextExecID(), runtime: node.StockRuntime, spec: []oci.SpecOpts{devices, oci.WithRootFSReadonly()}}
			})
		})
	})
}
