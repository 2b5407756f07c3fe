//go:build integration

package integration

import (
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/simgpu"
)

func TestAManagementContainerCanChooseToStartWithoutADriver(t *testing.T) {
	onPlainHost(t, func(h *host) {
		optional := oci.WithEnv([]string{"NVIDIA_VISIBLE_DEVICES=" + managementDevice, "NVSHIM_DRIVER_OPTIONAL=true"})
		h.allocate(simgpu.GPU{UUID: "GPU-11111111-0000-0000-0000-000000000000"}, &api.ContainerAllocateResponse{})
		h.Equal("\n", h.reach(asPod("kube-system", "driver"), optional))
		h.eventuallyLogged("starting the container without the driver and the GPUs, because NVSHIM_DRIVER_OPTIONAL is set: no NVIDIA driver is loaded")

		for name, opts := range map[string][]oci.SpecOpts{
			"without the variable": {asPod("kube-system", "driver"), withGPUs(managementDevice)[0]},
			"with an allocation":   {asPod("kube-system", "p"), optional},
		} {
			_, err := h.tryCreate(h.ctx, task{id: "c", spec: opts})
			h.ErrorContains(err, "no NVIDIA driver is loaded", name)
			h.removeContainers()
		}

		h.NoError(simgpu.Boot())
		h.must("nvshim", "probe")
		h.Equal("0 1 2 3 driver\n", h.reach(asPod("kube-system", "driver"), optional))
	})
}
