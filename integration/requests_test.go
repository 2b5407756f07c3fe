//go:build integration

package integration

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"nvshim/integration/internal/simgpu"
)

const (
	listGPUNodes = "cd /dev; echo nvidia[0-9]*"
	sysAdmin     = "--cap-add=CAP_SYS_ADMIN"
)

func env(entry string) string {
	return "--env=" + entry
}

// sh runs a script in the Debian-style image. Flags of `ctr run` follow it.
func (h *host) sh(script string, flags ...string) string {
	h.Helper()
	return h.run(append(flags, debianImage, "sh", "sh", "-c", script)...)
}

// refusal returns why a container with these flags does not start.
func (h *host) refusal(flags ...string) string {
	h.Helper()
	return h.refused(append(flags, debianImage, "refused", "true")...)
}

func listedByMount(name string) string {
	return "--mount=type=bind,src=/dev/null,dst=/var/run/nvidia-container-devices/" + name + ",options=rbind:ro"
}

func TestEveryWayToNameAGPUGivesThatGPU(t *testing.T) {
	onGPUHost(t, func(h *host) {
		uuid := simgpu.GPUs()[1].UUID
		for _, id := range []string{"GPU-1111", "0000:3b:00.0", "00000000:3B:00.0", "nvidia.com/gpu=1", " 1 , nvidia.com/gpu=" + uuid} {
			h.Equal("nvidia3\n", h.sh(listGPUNodes, gpus(id)), id)
		}
		const all = "nvidia0 nvidia1 nvidia2 nvidia3\n"
		h.Equal(all, h.sh(listGPUNodes, gpus("ALL")))
		h.Equal(all, h.sh(listGPUNodes, env("CUDA_VERSION=8.0.61")), "a legacy image")
		h.Equal("nvidia[0-9]*\n", h.sh(listGPUNodes, env("CUDA_VERSION=12.4.1"), env("NVIDIA_REQUIRE_CUDA=cuda>=12.4")))
		h.Contains(h.refusal(gpus("GPU-")), `unknown GPU "GPU-"`)
		h.Contains(h.refusal(gpus("example.com/gpu=0")), `unknown GPU "example.com/gpu=0"`)
	})
}

func TestSettingsDecideWhoMayNameGPUs(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.Equal("nvidia2\n", h.sh(listGPUNodes, gpus("0"), listedByMount("1")))
		h.eventuallyLogged("the accept_volume_mounts setting is false")

		restricted := func() {
			h.Equal("nvidia0 nvidia3\n", h.sh(listGPUNodes, gpus("all"), listedByMount("1"), listedByMount("cdi/nvidia.com/gpu/2")))
			h.Equal("nvidia[0-9]*\n", h.sh(listGPUNodes, gpus("all")))
			h.Equal("nvidia1\n", h.sh(listGPUNodes, gpus("all"), env("DOCKER_RESOURCE_GPU=3"), sysAdmin))
		}
		h.write("/etc/nvidia-container-runtime/config.toml", `accept-nvidia-visible-devices-envvar-when-unprivileged = false
accept-nvidia-visible-devices-as-volume-mounts = true
swarm-resource = "DOCKER_RESOURCE_GPU"
[nvidia-container-cli]
ldconfig = "@/sbin/ldconfig"
`)
		restricted()
		h.eventuallyLogged("the accept_env_when_unprivileged setting is false")

		h.write("/etc/nvidia-container-runtime/config.toml", "accept-nvidia-visible-devices-envvar-when-unprivileged = no\n")
		h.Contains(h.refusal(gpus("0")), "/etc/nvidia-container-runtime/config.toml, line 1")
		h.configure("\ufeffaccept_env_when_unprivileged = false\r\naccept_volume_mounts = true\r\nswarm_variables = [\"DOCKER_RESOURCE_GPU\"]\r\n")
		restricted()
	})
}

func TestRequirementsAreWarnedOfOrEnforced(t *testing.T) {
	onGPUHost(t, func(h *host) {
		tooNew, malformed := env("NVIDIA_REQUIRE_CUDA=cuda>=12.10"), env("NVIDIA_REQUIRE_CUDA=cuda>=")
		h.sh("true", gpus("0"), tooNew)
		h.eventuallyLogged("found cuda=12.4 driver=550.990.07 arch=8.0 brand=tesla")

		h.configure(`requirements = "enforce"`)
		h.Contains(h.refusal(gpus("0"), tooNew), `unsatisfied condition: cuda>=12.10, found cuda=12.4`)
		h.Contains(h.refusal(gpus("none"), tooNew), "unsatisfied condition")
		h.Contains(h.refusal(gpus("0"), malformed), `malformed term "cuda>=" (the value is not a version)`)
		h.Contains(h.refusal(env("CUDA_VERSION=13.0.1")), `"CUDA_VERSION" is not met (unsatisfied condition: cuda>=13.0`)
		h.sh("true", gpus("0"), env("NVIDIA_REQUIRE_CUDA=cuda>=99.0 brand=tesla,driver>=550,driver<551"))
		h.sh("true", gpus("0"), tooNew, env("NVIDIA_DISABLE_REQUIRE=1"))
	})
}

var (
	slice4g = simgpu.Slice{UUID: "MIG-44444444-5151-5000-8000-000000000004", GPUInstance: 1, Size: 4}
	slice2g = simgpu.Slice{UUID: "MIG-22222222-5151-5000-8000-000000000002", GPUInstance: 5, Size: 2}
	slice1g = simgpu.Slice{UUID: "MIG-11111111-5151-5000-8000-00000000000a", GPUInstance: 5, Size: 1}
	other1g = simgpu.Slice{UUID: "MIG-11111111-5151-5000-8000-00000000000b", GPUInstance: 6, Size: 1}
)

// tryCapabilities returns a script that makes and opens a slice's nodes, and what it
// prints if they get the verdict.
func tryCapabilities(s simgpu.Slice, gpu int, verdict string) (script, output string) {
	outer, inner := s.Minors(simgpu.GPUs()[gpu])
	return fmt.Sprintf("check mknod %d:%d %[1]d:%[3]d;", simgpu.CapsMajor, outer, inner),
		fmt.Sprintf("%d:%d: %s\n%[1]d:%[4]d: %[3]s\n", simgpu.CapsMajor, outer, verdict, inner)
}

func TestAMIGDeviceGetsItsOwnCapabilitiesAlone(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.Partition(1, slice4g, slice2g))
		own, allowed := tryCapabilities(slice2g, 1, "allowed")
		neighbours, denied := tryCapabilities(slice4g, 1, "denied (EPERM)")
		for _, id := range []string{"1:1", slice2g.UUID, "mig-2222", "MIG-" + simgpu.GPUs()[1].UUID + "/5/0"} {
			h.Equal("nvidia-cap453 nvidia-cap454\nnvidia3\n"+allowed+denied,
				h.sh("cd /dev/nvidia-caps; echo *;"+listGPUNodes+";"+own+neighbours, gpus(id)), id)
		}
		h.Equal("4\n", h.sh("set -- /dev/nvidia-caps/*; echo $#", gpus("all")))
		h.Regexp(`1:1 +`+slice2g.UUID+` +MIG 2g.4gb +4096 MiB`, h.must("nvshim", "list"))

		// The same instance numbers now belong to another device.
		h.NoError(simgpu.Partition(1, slice4g, slice1g))
		h.Contains(h.refusal(gpus(slice2g.UUID)), `unknown GPU "`+slice2g.UUID)
		h.Equal(allowed, h.sh(own, gpus(slice1g.UUID)))

		h.NoError(simgpu.Partition(1, slice4g, slice1g, other1g))
		h.Contains(h.refusal(gpus("MIG-1111")), `ambiguous GPU "MIG-1111" in NVIDIA_VISIBLE_DEVICES: write more of `+slice1g.UUID+" or "+other1g.UUID)
		h.NoError(simgpu.Partition(1))
		h.Contains(h.refusal(gpus("1:0")), `unknown GPU "1:0"`)
	})
}

func TestAMIGProfileIsNamedByItsIDs(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.LoadDRM(0))
		// As on driver 470, the name does not tell the profile.
		h.NoError(simgpu.FailingCall("nvmlDeviceGetName").Set(simgpu.NotSupported))
		for _, variant := range []string{"", "+gfx", "-me", "+me.all"} {
			slice := slice2g
			slice.Variant = variant
			h.NoError(simgpu.Partition(0, slice))
			h.Equal(variant == "+gfx", h.sh("test -e /dev/dri/card1 && printf renders; true", gpus("0:0")) == "renders", variant)
			h.Equal("2g.4gb"+variant, h.listed()[0].MIG[0].Profile)
		}

		h.NoError(errors.Join(simgpu.FailingCall("nvmlDeviceGetName").Clear(), simgpu.FailingCall("nvmlDeviceGetGpuInstanceById").Set(simgpu.NotSupported)))
		h.Contains(h.must("nvshim", "probe"), "MIG 2g.4gb ", "the name is the last resort")
	})
}

func TestManagingMIGNeedsPrivilegeAndCoversOnlyTheGrantedGPUs(t *testing.T) {
	onGPUHost(t, func(h *host) {
		config := env("NVIDIA_MIG_CONFIG_DEVICES=all")
		h.NoError(simgpu.Partition(0, slice4g))
		h.Contains(h.refusal(gpus("0"), config), "NVIDIA_MIG_CONFIG_DEVICES needs CAP_SYS_ADMIN")
		h.Contains(h.refusal(gpus("0:0"), config, sysAdmin), "names MIG devices")

		h.Equal("/dev/nvidia-caps/nvidia-cap282: allowed\n", h.sh("check open /dev/nvidia-caps/nvidia-cap282", gpus("0"), config, sysAdmin))
		future, allowed := tryCapabilities(slice2g, 0, "allowed")
		foreign, denied := tryCapabilities(slice2g, 1, "denied (EPERM)")
		h.Equal("/dev/nvidia-caps/nvidia-cap1: allowed\n507:2: denied (EPERM)\n"+allowed+denied,
			h.sh("check open /dev/nvidia-caps/nvidia-cap1; check mknod 507:2;"+future+foreign, gpus("0"), config, sysAdmin))
		h.Equal("/dev/nvidia-caps/nvidia-cap1: denied (EPERM)\n/dev/nvidia-caps/nvidia-cap2: allowed\n",
			h.sh("check open /dev/nvidia-caps/*[p][12]", gpus("all"), env("NVIDIA_MIG_MONITOR_DEVICES=all"), sysAdmin))
	})
}

func TestIMEXChannelsAreGivenByNumber(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const list = "echo /dev/nvidia-caps-imex-channels/*; check mknod 506:7 506:8"
		channels := func(list string) string { return env("NVIDIA_IMEX_CHANNELS=" + list) }
		const seven = "/dev/nvidia-caps-imex-channels/channel7\n506:7: allowed\n506:8: denied (EPERM)\n"
		const nothing = "/dev/nvidia-caps-imex-channels/*\n506:7: denied (EPERM)\n506:8: denied (EPERM)\n"
		h.Equal(seven, h.sh(list, gpus("0"), channels("7, 7")))
		for _, value := range []string{"all", "none"} {
			h.Equal(nothing, h.sh(list, gpus("0"), channels(value)), value)
		}
		h.Contains(h.refusal(gpus("0"), channels("1048576")), `unknown IMEX channel "1048576"`)
		h.Contains(h.refusal(gpus("0"), channels("5000")), "the driver has no IMEX channel 5000: use one from 0 to 2047")
		h.NoFileExists("/dev/nvidia-caps-imex-channels/channel5000")

		h.configure(`imex_channels = "existing"`)
		h.Equal(seven, h.sh(list, gpus("0"), channels("7")))
		h.Contains(h.refusal(gpus("0"), channels("8")), "IMEX channel 8 does not exist")
		h.configure(`imex_channels = "ignore"`)
		h.Equal(nothing, h.sh(list, gpus("0"), channels("7")))
	})
}

func TestOtherModulesNodesComeOnlyWhenEnabled(t *testing.T) {
	onGPUHost(t, func(h *host) {
		nodes := map[string][]string{
			"GDS":      {"/dev/nvidia-fs0", "/dev/nvidia-fs1"},
			"MOFED":    {"/dev/infiniband/rdma_cm", "/dev/infiniband/uverbs0"},
			"NVSWITCH": {"/dev/nvidia-nvswitch0", "/dev/nvidia-nvswitchctl"},
			"GDRCOPY":  {"/dev/gdrdrv"},
		}
		h.sh("true", gpus("0"), env("NVIDIA_GDS=enabled"))
		h.eventuallyLogged("NVIDIA_GDS has no effect")
		var all []string
		for _, paths := range nodes {
			for _, path := range paths {
				h.NoError(simgpu.MakeNode(path, 504, len(all), 0, 0o666))
				all = append(all, path)
			}
		}
		h.write("/etc/cufile.json", "{}\n")
		h.NoError(os.Mkdir("/run/udev", 0o755))

		for name, paths := range nodes {
			output := h.sh("check open "+strings.Join(all, " "), gpus("none"), env("NVIDIA_"+name+"=enabled"))
			h.Equal(len(paths), strings.Count(output, "allowed"), output)
			h.Contains(output, paths[0]+": allowed")
		}
		h.NotContains(h.sh("check open "+strings.Join(all, " "), gpus("0"), env("NVIDIA_GDS=true")), "allowed")
		h.Equal("{}\n/run/udev\n", h.sh("cat /etc/cufile.json; ls -d /run/udev", gpus("0"), env("NVIDIA_GDS=enabled")))
	})
}
