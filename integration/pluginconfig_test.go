//go:build integration

package integration

import (
	"net/http"
	"strings"
	"testing"

	"nvshim/integration/internal/simgpu"
)

func (p plugin) awaitUnready(reason string) {
	p.h.Helper()
	p.h.eventually("/healthz says "+reason, func() bool {
		status, body := httpGet(pluginHTTP + "/healthz")
		return status == http.StatusServiceUnavailable && strings.Contains(body, reason)
	})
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
