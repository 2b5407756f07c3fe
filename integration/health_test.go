//go:build integration

package integration

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// The methods here are scenarios, which run on every driver. The tests need our own NVML.

const healthFile = "/var/lib/containerd-shim-nvidia/plugin/health.json"

// startWatchingPlugin returns when an Xid of any healthy GPU would reach the plugin.
func (h *host) startWatchingPlugin(flags ...string) (*fakeKubelet, plugin) {
	h.Helper()
	kubelet, p := h.startKubelet(), h.startPlugin(flags...)
	p.awaitReady()
	h.awaitWatched()
	return kubelet, p
}

func (h *host) awaitWatched() {
	h.Helper()
	h.eventually("the healthy GPUs are watched", func() bool {
		_, metrics := httpGet(pluginHTTP + "/metrics")
		healthy := 0
		for line := range strings.Lines(metrics) {
			if strings.HasPrefix(line, "nvshim_gpu_healthy{") && strings.HasSuffix(line, " 1\n") {
				healthy++
			}
		}
		return healthy > 0 && strings.Count(metrics, "nvshim_gpu_memory_used_bytes{") == healthy
	})
}

func (h *host) awaitUnheld(index int) {
	h.Helper()
	h.eventually("nobody holds the GPU", func() bool { return len(simgpu.GPUs()[index].Holders()) == 0 })
}

// staysOut checks the plugin's list after several more probes.
func (k *fakeKubelet) staysOut(expected string) {
	k.h.Helper()
	probes := simgpu.Inits()
	k.h.eventually("more probes have run", func() bool { return simgpu.Inits() > probes+3 })
	k.h.Equal(expected, k.health(gpuResource))
}

func (h *host) pluginLetsGoOfALostGPU() {
	kubelet, p := h.startWatchingPlugin("--probe-interval=1h")
	defer p.stop()
	h.NotEmpty(simgpu.GPUs()[1].Holders())
	h.NoError(simgpu.LostGPU.Set(1))
	kubelet.awaitHealth(gpuResource, "HUHH")
	h.awaitUnheld(1)

	h.NoError(simgpu.RaiseXid(3, 48))
	kubelet.awaitHealth(gpuResource, "HUHU")
	h.awaitUnheld(3)
	h.Empty(simgpu.GPUs()[1].Holders())
	h.NotEmpty(simgpu.GPUs()[2].Holders())
}

func (h *host) pluginFollowsADroppedGPU() {
	h.NoError(simgpu.Uninitialised.Set(1))
	kubelet, p := h.startWatchingPlugin("--probe-interval=1h", "--device-id-strategy=index")
	defer p.stop()
	indexOfThird := func() string {
		answer, err := kubelet.allocate(gpuResource, uuidsAt(2)...)
		h.NoError(err)
		return answer.GetEnvs()["NVIDIA_VISIBLE_DEVICES"]
	}
	kubelet.awaitHealth(gpuResource, "HHH")
	h.eventuallyPrints(p.log, "is not offered: NVML does not list 0000:3b:00.0")
	h.Equal("1", indexOfThird())
	h.NoError(simgpu.Uninitialised.Clear())
	kubelet.awaitHealth(gpuResource, "HHHH")
	h.Equal("2", indexOfThird())

	// A GPU that is dropped later stays listed, as an unhealthy one.
	h.NoError(simgpu.Drained.Set(1))
	h.NoError(errors.Join(simgpu.LoadModule(simgpu.ModuleVersion()), simgpu.LoadUVM(simgpu.UVMMajor)))
	kubelet.awaitHealth(gpuResource, "HUHH")
	h.Contains(h.nvshimFails(3, "health"), "NVML does not list")
	h.NoError(simgpu.Drained.Clear())
	kubelet.awaitHealth(gpuResource, "HHHH")
}

func (h *host) exclusionStaysWithItsGPU() {
	// The first plugin sees the GPU go, and the second has never seen it.
	for range 2 {
		kubelet, p := h.startWatchingPlugin("--exclude-devices=2")
		h.NoError(simgpu.Drained.Set(1))
		h.eventuallyPrints(p.log, "NVML does not list 0000:3b:00.0")
		h.eventually("the first and the last GPU are offered", func() bool {
			var offered []string
			for _, device := range kubelet.listed(gpuResource) {
				if device.GetHealth() == "Healthy" {
					offered = append(offered, device.GetID())
				}
			}
			return slices.Equal(uuidsAt(0, 3), offered)
		})
		p.stop()
		h.NoError(os.RemoveAll(healthFile))
	}
}

func (h *host) gpuIsResetAndReturns() {
	kubelet, p := h.startWatchingPlugin()
	output, err := shell.Run("nvidia-smi", "-r", "-i", "1")
	h.Error(err)
	h.Contains(output, "In use by another client", "a watched GPU cannot be reset")

	h.NoError(simgpu.RaiseXid(1, 95))
	kubelet.awaitHealth(gpuResource, "HUHH")
	kubelet.staysOut("HUHH")
	p.stop()

	// Without probes that open the GPU now and then, the first attempt has to succeed.
	kubelet, p = h.startWatchingPlugin("--probe-interval=1h")
	defer p.stop()
	kubelet.awaitHealth(gpuResource, "HUHH")
	h.Contains(h.must("nvidia-smi", "-r", "-i", "1"), "successfully reset")
	kubelet.awaitHealth(gpuResource, "HHHH")
	h.eventually("the GPU is watched again", func() bool { return len(pidsOf(uuidsAt(1)[0]+"=")) > 0 })
	h.awaitWatched()

	h.NoError(simgpu.RaiseXid(2, 119))
	kubelet.awaitHealth(gpuResource, "HHUH")
	h.NoError(simgpu.LoadModule(simgpu.ModuleVersion()))
	kubelet.awaitHealth(gpuResource, "HHHH")
}

func (h *host) operatorReturnsAGPU() {
	kubelet, p := h.startWatchingPlugin("--probe-interval=1h")
	h.Contains(h.must("nvshim", "health"), "keeps no GPU out")
	h.NoError(errors.Join(simgpu.RaiseXid(1, 95), simgpu.RaiseXid(2, 79), simgpu.RaiseXid(3, 62)))
	kubelet.awaitHealth(gpuResource, "HUUU")
	h.NoError(simgpu.LostGPU.Set(2))
	h.Regexp(`\n1 +`+uuidsAt(1)[0]+` +0000:3b:00.0 +\S+ +a reset +Xid 95\n2 .* a passed probe +Xid 79\n`, h.nvshimFails(3, "health"))
	h.Contains(h.diagnose(), "warn GPU health: the device plugin or DRA driver keeps out "+uuidsAt(1)[0]+" (Xid 95)")

	h.Contains(h.nvshimFails(1, "health", "clear", "0"), `no device named "0" is out of service`)
	h.Contains(h.nvshimFails(3, "health", "clear", "00000000:86:00.0"), "has failed a probe and stays out")
	h.Contains(h.nvshimFails(1, "health", "--health-file=/tmp/typo"), "no device plugin has used /tmp/typo")
	h.Contains(h.must("nvshim", "health", "clear", "gpu1"), uuidsAt(1)[0]+" is no longer kept out")
	kubelet.awaitHealth(gpuResource, "HHUU")
	h.Empty(h.must("ls", "-A", healthFile+".requests"))
	output, _ := shell.Run("setpriv", "--reuid=1000", "nvshim", "health", "clear", "3")
	h.Contains(output, "run this as root")
	p.stop()

	h.Contains(h.must("nvshim", "health", "clear", "GPU-3333"), "The next device plugin to start will probe it")
	kubelet, p = h.startKubelet(), h.startPlugin("--probe-interval=1h")
	defer p.stop()
	kubelet.awaitHealth(gpuResource, "HHUH")
}

func (h *host) xidCostsOnlyWhatItAffects() {
	h.NoError(simgpu.Partition(0, slice4g, slice2g))
	flags := []string{"--probe-interval=1h", "--mig-strategy=single"}
	kubelet, p := h.startWatchingPlugin(flags...)
	for _, xid := range []int{69, 69, 69, 63, 92, 137, 154} {
		h.NoError(simgpu.RaiseXid(1, xid))
	}
	h.eventuallyPrints(p.log, "raised Xid 154, which does not make it unhealthy")
	h.NoError(simgpu.RaiseXidIn(0, slice2g, 48))
	kubelet.awaitHealth(gpuResource, "HUHHH")
	_, err := kubelet.allocate(gpuResource, slice2g.UUID)
	h.ErrorContains(err, "is unhealthy (Xid 48)")
	p.stop()

	kubelet, p = h.startWatchingPlugin(flags...)
	defer p.stop()
	kubelet.awaitHealth(gpuResource, "HUHHH")
	h.must("nvshim", "health", "clear", "0:1")
	kubelet.awaitHealth(gpuResource, "HHHHH")
	h.NoError(simgpu.RaiseXidIn(0, slice2g, 48))
	kubelet.awaitHealth(gpuResource, "HUHHH")
	h.NoError(simgpu.RaiseXidIn(0, slice2g, 95))
	kubelet.awaitHealth(gpuResource, "UUHHH")
	h.Contains(h.nvshimFails(3, "health", "clear", "0:1"), "its GPU is still out (Xid 95)")
}

func TestProbesThatKeepFailingTakeAllGPUsOut(t *testing.T) {
	onGPUHost(t, func(h *host) {
		kubelet, p := h.startWatchingPlugin()
		defer p.stop()
		h.NoError(simgpu.Crash.Set(1))
		kubelet.awaitHealth(gpuResource, "UUUU")
		h.Contains(h.nvshimFails(3, "health", "clear", "1"), "has failed a probe")
		h.Contains(h.must("nvshim", "list"), "this is the result of an earlier probe")
		h.NoError(simgpu.Crash.Clear())
		kubelet.awaitHealth(gpuResource, "HHHH")
	})
}

func TestAFailedQueryIsNoReset(t *testing.T) {
	onGPUHost(t, func(h *host) {
		kubelet, p := h.startWatchingPlugin()
		defer p.stop()
		h.NoError(errors.Join(simgpu.RaiseXid(1, 95), simgpu.NeedsReset.Set(1)))
		kubelet.awaitHealth(gpuResource, "HUHH")
		kubelet.staysOut("HUHH")
		const timeout = 10
		query := simgpu.FailingCall("nvmlDeviceGetFieldValues")
		h.NoError(query.Set(timeout))
		kubelet.staysOut("HUHH")
		h.NoError(errors.Join(query.Clear(), simgpu.NeedsReset.Clear()))
		kubelet.awaitHealth(gpuResource, "HHHH")
	})
}

func TestAGPUThatNeedsAResetReturnsAfterABoot(t *testing.T) {
	onGPUHost(t, func(h *host) {
		kubelet, p := h.startWatchingPlugin("--probe-interval=1h")
		h.NoError(simgpu.RaiseXid(0, 95))
		kubelet.awaitHealth(gpuResource, "UHHH")
		p.stop()

		h.write("/tmp/boot_id", "the next boot\n")
		h.NoError(sandbox.Mount("/tmp/boot_id", "/proc/sys/kernel/random/boot_id", "", unix.MS_BIND, ""))
		kubelet, p = h.startKubelet(), h.startPlugin("--probe-interval=1h")
		defer p.stop()
		kubelet.awaitHealth(gpuResource, "HHHH")
	})
}

func TestAnIMEXDomainInRecoveryCostsNoCapacity(t *testing.T) {
	onGPUHost(t, func(h *host) {
		kubelet, p := h.startWatchingPlugin()
		defer p.stop()
		h.NoError(errors.Join(simgpu.RecoveryAction.Set(simgpu.RecoverIMEXDomain), simgpu.RaiseXid(0, 154)))
		h.eventuallyPrints(p.log, "GPU 3 stays in service, but the driver asks for its IMEX domain to be recovered")
		kubelet.staysOut("HHHH")
		h.NoFileExists(healthFile)
		h.Regexp("warn GPUs: for GPU 0, the driver asks for its IMEX domain to be recovered", h.diagnose())
	})
}

func TestTheHealthFileOfTheLastReleaseKeepsItsGPUOut(t *testing.T) {
	onGPUHost(t, func(h *host) {
		released, err := os.ReadFile("testdata/health-format1.json")
		h.NoError(err)
		h.write(healthFile, string(released))
		h.Regexp(`\n1 +`+uuidsAt(1)[0]+` .* Xid 79\n`, h.nvshimFails(3, "health"))
		// Ten years, since the file's fault has a fixed date.
		kubelet, p := h.startKubelet(), h.startPlugin("--probe-interval=87600h")
		defer p.stop()
		kubelet.awaitHealth(gpuResource, "HUHH")
		h.must("nvshim", "health", "clear", "1")
		kubelet.awaitHealth(gpuResource, "HHHH")
	})
}
