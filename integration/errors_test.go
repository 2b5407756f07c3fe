//go:build integration

package integration

import (
	"os"
	"testing"

	"nvshim/integration/internal/simgpu"
)

func TestAnUnknownGPUIsNamedBesideThoseThatExist(t *testing.T) {
	onGPUHost(t, func(h *host) {
		for request, culprit := range map[string]string{"9": "9", "0,GPU-nonsense": "GPU-nonsense", "-1": "-1"} {
			message := h.refused(gpus(request), debianImage, "c", "true")
			h.Contains(message, `unknown GPU "`+culprit+`" in NVIDIA_VISIBLE_DEVICES: use "all", "none", or an index or UUID from 0 (`)
			for _, gpu := range simgpu.GPUs() {
				h.Contains(message, gpu.UUID)
			}
		}
	})
}

func TestARequestOnAHostWithoutADriverSaysSo(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.Regexp(`no NVIDIA driver is loaded \(.*\): install the driver on this host, or set NVIDIA_VISIBLE_DEVICES=void`,
			h.refused(gpus("all"), debianImage, "c", "true"))
		h.Equal("fine\n", h.run(debianImage, "c", "sh", "-c", "echo fine"))

		h.NoError(simgpu.Boot())
		h.Contains(h.smi("0"), simgpu.GPUs()[0].UUID, "once the driver has arrived")
	})
}

func TestAHungProbeTimesOut(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.configure(`probe_timeout = "500ms"`)
		h.NoError(simgpu.InitDelay.Set(600_000))
		h.Contains(h.refused(gpus("0"), debianImage, "c", "true"), "the GPU probe did not finish within 500ms: check that nvidia-smi answers")
		h.NoFileExists("/run/containerd-shim-nvidia/inventory.json")

		h.configure("")
		h.NoError(simgpu.InitDelay.Clear())
		h.Contains(h.smi("0"), simgpu.GPUs()[0].UUID)
	})
}

func TestACrashInNVMLIsReported(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.Crash.Set(1))
		h.Regexp(`the GPU probe .* ended without a result, saying "SIGSEGV.*": check that nvidia-smi works`, h.refused(gpus("0"), debianImage, "c", "true"))
	})
}

func TestABadSettingsFileIsReportedByFileLineAndKey(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.configure("version = 1\n\nprobe_timout = \"5s\"\n")
		h.Contains(h.refused(gpus("0"), debianImage, "c", "true"),
			`/etc/containerd-shim-nvidia/config.toml, line 3: unknown key "probe_timout": use probe_timeout`)
	})
}

func TestAMissingUVMModuleIsReported(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(os.Remove("/usr/bin/nvidia-modprobe"))
		h.write("/sbin/modprobe", "#!/bin/sh\necho \"modprobe: FATAL: Module $1 not found\" >&2\nexit 1\n")
		h.Contains(h.refused(gpus("0"), debianImage, "c", "true"),
			"CUDA needs the nvidia-uvm kernel module, which does not load (modprobe: FATAL: Module nvidia-uvm not found): reinstall")
	})
}

func TestLibrariesOfAnotherVersionAreReportedWithBothVersions(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.RemoveDriver(simgpu.Version, simgpu.LibraryDir()))
		h.NoError(simgpu.InstallDriver(newVersion, simgpu.LibraryDir()))
		h.Regexp(`module is version 550.990.07, but the libraries in \S+ are version 550.999.02: reboot or reload the module`,
			h.refused(gpus("0"), debianImage, "c", "true"))
	})
}

func TestAMissingProgramIsReportedInRuncsWords(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.Regexp(`OCI runtime create failed: .*"nonesuch": executable file not found`, h.refused(gpus("0"), debianImage, "c", "nonesuch"))
	})
}
