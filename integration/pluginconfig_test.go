//go:build integration

package integration

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"nvshim/integration/internal/simgpu"
)

const pluginConfigFile = "/tmp/plugin.yaml"

func (h *host) startPluginWith(config string) (*fakeKubelet, plugin) {
	h.Helper()
	h.write(pluginConfigFile, config)
	return h.startKubelet(), h.startPlugin("--config-file=" + pluginConfigFile)
}

func (p plugin) awaitUnready(reason string) {
	p.h.Helper()
	p.h.eventually("/healthz says "+reason, func() bool {
		status, body := httpGet(pluginHTTP + "/healthz")
		return status == http.StatusServiceUnavailable && strings.Contains(body, reason)
	})
}

func (k *fakeKubelet) ids(resource string) []string {
	var ids []string
	for _, device := range k.listed(resource) {
		ids = append(ids, device.GetID())
	}
	return ids
}

func TestATypoInTheSettingsIsNoHardwareFault(t *testing.T) {
	for _, c := range []struct{ claim, settings, reason string }{
		{"in a key", "load_module = false", `line 1: unknown key "load_module"`},
		{"in a value", `probe_timeout = "1us"`, "did not finish within 1µs"},
	} {
		t.Run(c.claim, func(t *testing.T) {
			onGPUHost(t, func(h *host) {
				// A stored fault would keep the GPUs out for an hour.
				kubelet, p := h.startWatchingPlugin("--probe-interval=1h")
				defer p.stop()
				h.configure(c.settings)
				kubelet.awaitHealth(gpuResource, "UUUU")
				p.awaitUnready(c.reason)
				_, err := kubelet.allocate(gpuResource, uuidsAt(0)...)
				h.ErrorContains(err, c.reason)
				h.NoFileExists(healthFile)

				h.configure("")
				kubelet.awaitHealth(gpuResource, "HHHH")
				p.awaitReady()
			})
		})
	}
}

func TestThePluginDoesNotProbeWithDefaultSettings(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.configure("load_module = false")
		probes := simgpu.Inits()
		kubelet, p := h.startKubelet(), h.startPlugin("--probe-interval=1h")
		defer p.stop()
		p.awaitUnready(`line 1: unknown key "load_module"`)
		h.Equal(probes, simgpu.Inits())
		h.configure("load_modules = true")
		kubelet.awaitHealth(gpuResource, "HHHH")
	})
}

func TestThePluginDropsNoRestrictionOfItsConfig(t *testing.T) {
	for _, c := range []scenario{
		{"a list in one item and a short PCI address are understood", func(h *host) {
			kubelet, p := h.startPluginWith(`exclude: ["0,2", "3b:00.0"]`)
			defer p.stop()
			h.eventually("kubelet has the list", func() bool { return kubelet.health(gpuResource) != "" })
			h.Equal(uuidsAt(3), kubelet.ids(gpuResource))
		}},
		{"a second document is refused", func(h *host) {
			h.write(pluginConfigFile, "version: v1\n---\nexclude: [0]\n")
			h.Contains(h.nvshimFails(1, "device-plugin", "--config-file="+pluginConfigFile), pluginConfigFile+", line 3, exclude: ")
		}},
		{"a pattern that matches nothing holds the GPUs back", func(h *host) {
			kubelet, p := h.startPluginWith("resources:\n  gpus:\n    - {pattern: Simulatd, name: reserved}\n")
			defer p.stop()
			p.awaitUnready(pluginConfigFile + ", line 3, resources.gpus.pattern")
			h.Empty(kubelet.listed(gpuResource))
		}},
	} {
		t.Run(c.claim, func(t *testing.T) { onGPUHost(t, c.run) })
	}
}

func TestTheManualsPluginConfigSharesEveryModel(t *testing.T) {
	onGPUHost(t, func(h *host) {
		manual, err := os.ReadFile("../docs/kubernetes.md")
		h.NoError(err)
		_, example, _ := strings.Cut(string(manual), "\n## The device plugin")
		_, example, _ = strings.Cut(example, "```yaml\n")
		example, _, _ = strings.Cut(example, "```")
		// The simulated GPUs stand for another model first, and then for A100s.
		for _, c := range []struct{ pattern, resource string }{{"*A100*", "gpu.shared"}, {"*Simulated*", "a100.shared"}} {
			kubelet, p := h.startPluginWith(strings.Replace(example, "*A100*", c.pattern, 1))
			p.awaitReady()
			h.eventually(c.resource+" has every replica", func() bool { return len(kubelet.listed("nvidia.com/"+c.resource)) == 4*len(allUUIDs()) })
			p.stop()
		}
	})
}

func TestAnXidDoesNotDependOnWritingTheCDIFile(t *testing.T) {
	onGPUHost(t, func(h *host) {
		kubelet, p := h.startWatchingPlugin("--probe-interval=1h", "--device-list-strategy=cdi-cri", "--cdi-file=/tmp/cdi/plugin.json")
		defer p.stop()
		h.NoError(os.RemoveAll("/tmp/cdi"))
		h.write("/tmp/cdi", "a file in the place of the folder")
		h.NoError(simgpu.RaiseXid(3, 48))
		h.eventually("one GPU is unhealthy", func() bool { return strings.Count(kubelet.health(gpuResource), "U") == 1 })
	})
}

// The fake kubelet has gRPC's default limit on the size of a message, as the real one has.
func TestReplicasAreOfferedUpToWhatKubeletCanReceive(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.Plug(8))
		for _, c := range []struct{ gpus, replicas int }{{1, 16384}, {8, 7168}} {
			kubelet, p := h.startPluginWith(fmt.Sprintf("sharing: {timeSlicing: {resources: [{name: gpu, rename: mib, devices: %d, replicas: %d}]}}", c.gpus, c.replicas))
			h.eventually("every replica is listed", func() bool { return len(kubelet.listed("nvidia.com/mib")) == c.gpus*c.replicas })
			// An init container's devices come back as both available and required.
			all := kubelet.ids("nvidia.com/mib")
			preferred := kubelet.preferOf("nvidia.com/mib", all, all[1:], int32(len(all)))
			h.Equal(len(all), len(preferred))
			answer, err := kubelet.allocate("nvidia.com/mib", preferred...)
			h.NoError(err)
			h.ElementsMatch(allUUIDs()[:c.gpus], strings.Split(answer.GetEnvs()["NVIDIA_VISIBLE_DEVICES"], ","))
			p.stop()
		}

		kubelet, p := h.startPluginWith("sharing: {timeSlicing: {resources: [{name: gpu, replicas: 16384}]}}")
		defer p.stop()
		p.awaitUnready("set replicas to 7168 or fewer")
		h.Empty(kubelet.listed(gpuResource))
	})
}
