//go:build integration

package integration

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/simgpu"
	"nvshim/internal/pluginstatus"
)

const (
	pluginStatusFile = "/tmp/plugin/status.json"
	twoReplicasEach  = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}"
)

func (p plugin) awaitStatus(what string, holds func(pluginstatus.Status) bool) {
	p.h.Helper()
	p.h.eventually("the status file says "+what, func() bool {
		status, err := pluginstatus.Read(pluginStatusFile)
		return err == nil && holds(status)
	})
}

func (p plugin) hangUp() {
	p.h.Helper()
	p.h.NoError(p.cmd.Process.Signal(syscall.SIGHUP))
}

func TestThePluginReloadsItsConfigAndKeepsTheLastGoodOne(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.write(pluginConfigFile, "version: v1")
		kubelet := h.startKubelet()
		p := h.startPlugin("--config-file="+pluginConfigFile, "--exclude-devices=3", "--status-file="+pluginStatusFile, "--labels-file=")
		kubelet.awaitHealth(gpuResource, "HHH")
		h.write(pluginConfigFile, twoReplicasEach)
		kubelet.awaitHealth(gpuResource, "HHHHHH")
		p.awaitStatus("two replicas", func(s pluginstatus.Status) bool { return s.Labels["nvidia.com/gpu.replicas"] == "2" })

		h.write(pluginConfigFile, "sharng: {}")
		p.awaitStatus("what is wrong", func(s pluginstatus.Status) bool { return strings.Contains(s.ConfigError, "line 1, sharng") })
		p.awaitReady()
		_, err := kubelet.allocate(gpuResource, allUUIDs()[0]+"::1")
		h.NoError(err)

		// Only SIGHUP loads a file that is still open for writing.
		file, err := os.Create(pluginConfigFile)
		h.NoError(err)
		defer file.Close()
		_, err = file.WriteString("exclude: [0]")
		h.NoError(err)
		p.hangUp()
		kubelet.awaitHealth(gpuResource, "HH")

		p.stop()
		p.awaitStatus("that it has stopped", func(s pluginstatus.Status) bool { return s.Stopped })
		h.Equal(1, strings.Count(p.log.String(), "sharng"))
		h.Equal(1, strings.Count(p.log.String(), "registered nvidia.com/gpu"))
	})
}

func TestARestartedPluginWithholdsAGPUThatIsHeldUnderAnOldID(t *testing.T) {
	onGPUHost(t, func(h *host) {
		kubelet := h.startKubelet()
		h.allocate(simgpu.GPUs()[1], &api.ContainerAllocateResponse{})
		h.write(pluginConfigFile, twoReplicasEach)
		p := h.startPlugin("--config-file=" + pluginConfigFile)
		defer p.stop()
		kubelet.awaitHealth(gpuResource, "HHUUHHHH")
		h.eventuallyPrints(p.log, fmt.Sprintf("a pod still holds %s as nvidia.com/gpu", allUUIDs()[1]))
		p.awaitReady()
		h.write(checkpointFile, `{"Data":{}}`)
		kubelet.awaitHealth(gpuResource, "HHHHHHHH")
	})
}

func TestThePluginChecksTheHostsSettingsUnderAnotherPath(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const settings = "/tmp/host/config.toml"
		h.write(settings, "load_module = false")
		kubelet, p := h.startKubelet(), h.startPlugin("--host-settings="+settings, "--status-file="+pluginStatusFile)
		defer p.stop()
		const reason = settings + `, line 1: unknown key "load_module"`
		p.awaitUnready(reason)
		p.awaitStatus(reason, func(s pluginstatus.Status) bool { return strings.Contains(s.NotReady, reason) && !s.Starting })
		h.Empty(kubelet.listed(gpuResource))

		// The values are the host's, and no probe could succeed with this one.
		h.write(settings, `probe_timeout = "1us"`)
		kubelet.awaitHealth(gpuResource, "HHHH")

		h.NoError(os.Symlink("/only/on/the/host", settings+".new"))
		h.NoError(os.Rename(settings+".new", settings))
		h.eventuallyPrints(p.log, "cannot check the host's settings")
		// Without a config file, the signal has no effect.
		p.hangUp()
		p.awaitReady()
	})
}

func TestDoctorFindsThePluginAndASecondPluginWaitsForIt(t *testing.T) {
	onGPUHost(t, func(h *host) {
		kubelet, first := h.startKubelet(), h.startPlugin()
		first.awaitReady()
		h.write(checkpointFile, `{"Data":{"RegisteredDevices":{"nvidia.com/gpu":["a"]}}}`)
		// doctor's finding is that the runtime is not installed.
		h.Regexp(`ok +device plugin +1 nvidia.com/gpu`, h.nvshimFails(3, "doctor"))

		second := h.startPlugin("--listen=", "--exclude-devices=0")
		h.eventuallyPrints(second.log, "another nvshim device-plugin serves nvidia.com/gpu")
		h.NoError(first.cmd.Process.Kill())
		h.Error(first.cmd.Wait())
		kubelet.awaitHealth(gpuResource, "HHH")
		second.stop()
		h.Equal("kubelet.sock\nkubelet_internal_checkpoint\n", h.must("env", "LC_ALL=C", "ls", api.DevicePluginPath))
	})
}
