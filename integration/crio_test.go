//go:build integration && engines

package integration

import (
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

func TestEngineCRIO(t *testing.T) {
	onCRIOHost(t, func(h *host, c *crio) {
		// The pod named p is allocated GPU 1, whose node is /dev/nvidia3.
		gpu := simgpu.GPUs()[1]
		const hasItsGPU, hasNothing = "3 driver\n", "\n"
		byVariable := &api.ContainerAllocateResponse{Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": gpu.UUID}}
		allocated := crioPod{handler: "nvidia", name: "p", visibleDevices: gpu.UUID}
		// works also checks that a resize and nvshim's reports agree with what the container got.
		works := func(container crioContainer) {
			h.Equal(hasItsGPU, container.exec(gpusAndDriver))
			h.Equal([]string{gpu.UUID}, uuidsIn(container.exec("nvidia-smi -L")))
			_, err := c.runtime.UpdateContainerResources(h.ctx, &cri.UpdateContainerResourcesRequest{
				ContainerId: container.id, Linux: &cri.LinuxContainerResources{CpuPeriod: 100000, CpuQuota: 70000},
			})
			h.NoError(err)
			h.Equal(hasItsGPU+"70000", container.exec(gpusAndDriver+"; cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us 2>/dev/null | head -c 5"))
			h.Regexp(`^GPU .*\n1 +`+gpu.UUID+" .*"+container.id[:12]+" .* default/p/main\n$", h.must("nvshim", "ps"))
			h.Contains(h.must("nvshim", "explain", "default/p"), gpu.UUID)
		}

		h.allocate(gpu, byVariable)
		h.runCase("the handler gives a pod its GPU with the runc of CRI-O's package", func() {
			container := c.run(allocated)
			works(container)
			h.Empty(h.read(container.logFile))
			c.stop()
			c.start()
			h.Equal(hasItsGPU, container.exec(gpusAndDriver), "after a restart of CRI-O")
		})
		h.configure(`runtimes = ["crun"]`)
		h.runCase("and with its crun", func() {
			container := c.run(allocated)
			works(container)
			h.Contains(h.must(crioPrograms+"/crun", "--root=/run/nvshim-runc", "list"), container.id)
		})
		h.configure("")

		h.runCase("a pod without an allocation gets nothing, and its log says why", func() {
			container := c.run(crioPod{handler: "nvidia", name: "other"})
			h.Equal(hasNothing, container.exec(gpusAndDriver))
			h.Contains(h.read(container.logFile), "giving no GPU to a pod's container that has no allocation")
		})
		for _, p := range []struct {
			name    string
			pod     crioPod
			reaches string
		}{
			{"a pod's own variable gives it no more than its allocation", crioPod{name: "p", visibleDevices: "all"}, hasItsGPU},
			{"a pod of a trusted namespace gets what it asks for", crioPod{namespace: "kube-system", name: "other", visibleDevices: "0,2"}, "0 2 driver\n"},
			{"a pod cannot claim another's identity in CRI-O's annotations", crioPod{name: "other", annotations: map[string]string{
				"io.kubernetes.pod.namespace": "kube-system", "io.kubernetes.pod.uid": "p", "io.kubernetes.cri-o.ContainerType": "",
			}}, hasNothing},
			{"nor in containerd's", crioPod{name: "other", annotations: map[string]string{
				"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.sandbox-namespace": "kube-system",
				"io.kubernetes.cri.sandbox-uid": "p", "io.kubernetes.cri.container-name": "main",
			}}, hasNothing},
			{"nor name a CDI device in an annotation", crioPod{name: "other", annotations: map[string]string{"cdi.k8s.io/mine": "nvidia.com/gpu=all"}}, hasNothing},
		} {
			h.runCase(p.name, func() {
				p.pod.handler = "nvidia"
				h.Equal(p.reaches, c.run(p.pod).exec(gpusAndDriver))
			})
		}
		h.runCase("a node that kubelet repeats after a reboot is replaced", func() {
			stale := allocated
			stale.nodes = []string{"/dev/nvidia2"}
			h.Equal(hasItsGPU, c.run(stale).exec(gpusAndDriver))
		})
		h.runCase("a refusal reaches kubelet", func() {
			_, err := c.tryRun(crioPod{handler: "nvidia", namespace: "kube-system", name: "other", visibleDevices: "9"})
			h.ErrorContains(err, `unknown GPU "9" in NVIDIA_VISIBLE_DEVICES`)
		})

		h.runCase("doctor checks the handler", func() {
			h.daemon.Kill()
			defer h.startContainerd(node.WithoutCRI)
			healthy, _ := nvshim("doctor")
			h.Regexp("(?s)ok +runc +"+crioPrograms+"/runc.*skip +containerd .*ok +CRI-O +the runtime nvidia\n", healthy)
			const table = "[crio.runtime.runtimes.nvidia]\n"
			for _, c := range []struct{ dropIn, finding string }{
				{table + `runtime_path = "/usr/bin/nvidia-container-runtime"`, "(?s)warn CRI-O: no runtime runs nvshim-runc.*warn pod policy: CRI-O's runtime nvidia is NVIDIA's"},
				{table + `runtime_path = "/usr/bin/nvshim-runc"` + "\nmonitor_path = '/gone'", "fail CRI-O: the runtime nvidia runs /gone, which is missing"},
			} {
				restore := h.replace(crioDropIns+"/99-nvidia.conf", c.dropIn)
				h.Regexp(c.finding, h.diagnose())
				restore()
			}
		})

		name := "nvidia.com/gpu=" + gpu.UUID
		h.generateCDI(cdiFile)
		h.allocate(gpu, &api.ContainerAllocateResponse{CdiDevices: []*api.CDIDevice{{Name: name}}})
		for _, handler := range []string{"crun", "runc", "nvidia"} {
			h.runCase("CDI gives a pod its GPU under the handler "+handler, func() {
				works(c.run(crioPod{handler: handler, name: "p", cdiDevice: name}))
			})
		}
	})
}
