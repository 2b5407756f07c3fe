//go:build integration

package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

const listNodes = "cd /dev; echo nvidia*"

func TestAContainerReachesItsGPUAndNotTheNeighbour(t *testing.T) {
	onEachCgroupVersion(t, func(h *host) {
		h.Equal("Simulated nvidia-smi 550.990.07, driver 550.990.07\nGPU 0: Simulated GPU (UUID: "+simgpu.GPUs()[0].UUID+")\n",
			h.run(gpus("0"), debianImage, "demo", "nvidia-smi"))

		// Index 0 has minor 2. Minor 3 is index 1, and minor 0 is index 2.
		h.Equal(`/dev/nvidia2: allowed
/dev/nvidiactl: allowed
/dev/nvidia-uvm: allowed
/dev/nvidia-uvm-tools: allowed
/dev/nvidia3: absent
/dev/nvidia0: absent
195:2: allowed
195:3: denied (EPERM)
195:0: denied (EPERM)
`, h.run(gpus("0"), debianImage, "demo", "sh", "-c",
			"check open /dev/nvidia2 /dev/nvidiactl /dev/nvidia-uvm /dev/nvidia-uvm-tools /dev/nvidia3 /dev/nvidia0; check mknod 195:2 195:3 195:0"))
	})
}

func TestEachSpellingOfARequestGetsItsNodes(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const uvm, control = "nvidia-uvm nvidia-uvm-tools ", "nvidiactl\n"
		uuid := simgpu.GPUs()[2].UUID
		for request, nodes := range map[string]string{
			"all":                 uvm + "nvidia0 nvidia1 nvidia2 nvidia3 " + control,
			"none":                uvm + control,
			"none,0":              uvm + control,
			"2":                   uvm + "nvidia0 " + control,
			uuid:                  uvm + "nvidia0 " + control,
			strings.ToUpper(uuid): uvm + "nvidia0 " + control,
			"1, 2,1," + uuid:      uvm + "nvidia0 nvidia3 " + control,
			"void":                "nvidia*\n",
			"":                    "nvidia*\n",
		} {
			h.Equal(nodes, h.run(gpus(request), debianImage, "c", "sh", "-c", listNodes), "request %q", request)
		}
		h.Equal("195:2: denied (EPERM)\nlibcuda.so.1 => /usr/lib/nvidia-host/lib/libcuda.so.1\n",
			h.run(gpus("none"), debianImage, "c", "sh", "-c", "check mknod 195:2; check load libcuda.so.1"))
	})
}

func TestAContainerWithoutARequestIsUntouched(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.NoError(os.Remove(node.Nvshim))
		h.configure("not even TOML")
		for id, spec := range map[string][]oci.SpecOpts{"unset": nil, "empty": withGPUs(""), "void": withGPUs("void")} {
			running := h.start(task{id: id, spec: spec})
			stored, err := h.client.ContainerService().Get(h.ctx, id)
			h.NoError(err)
			h.Equal(string(stored.Spec.GetValue()), h.read(filepath.Join(bundles, id, "config.json")))
			h.Equal("nvidia*\n", h.exec(running, listNodes))
		}
		h.NoDirExists("/run/containerd-shim-nvidia")
	})
}

func TestEveryNodeAndMountIsInTheSpec(t *testing.T) {
	onGPUHost(t, func(h *host) {
		plain := h.start(task{id: "plain"})
		running := h.start(task{id: "gpu", spec: withGPUs("1")})
		var spec specs.Spec
		h.NoError(json.Unmarshal([]byte(h.read(bundles+"/gpu/config.json")), &spec))

		h.Len(spec.Linux.Devices, 4)
		for _, device := range spec.Linux.Devices {
			h.Contains(spec.Linux.Resources.Devices, specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: &device.Major, Minor: &device.Minor, Access: "rwm"})
			// The host had just booted, and had neither the node nor the link.
			target, err := filepath.EvalSymlinks(fmt.Sprintf("/dev/char/%d:%d", device.Major, device.Minor))
			h.NoError(err)
			h.Equal(device.Path, target)
		}
		h.Equal("/usr/lib/nvidia-host", spec.Mounts[len(spec.Mounts)-1].Destination)
		mounts := func(t containerd.Task) int { return strings.Count(h.exec(t, "cat /proc/self/mountinfo"), "\n") }
		h.Equal(mounts(plain)+1+3+1, mounts(running), "the driver's folder, a mask over each other GPU, and the cover of params")
	})
}

func TestUpdatesKeepGPUAccessAsItWas(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.needController("cpu")
		running := h.start(task{id: "c", spec: append(withGPUs("0"), oci.WithCPUCFS(50000, 100000))})
		for i := range int64(20) {
			h.NoError(running.Update(h.ctx, containerd.WithResources(&specs.LinuxResources{CPU: &specs.LinuxCPU{Quota: new(60000 + i*1000), Cpus: "0"}})))
			process := shellProcess("check mknod 195:2 195:3")
			mknod := []string{"CAP_MKNOD"}
			process.Capabilities = &specs.LinuxCapabilities{Bounding: mknod, Effective: mknod, Permitted: mknod}
			var output buffer
			h.finish(h.startExec(running, process, output.asOutput()))
			h.Equal("195:2: allowed\n195:3: denied (EPERM)\n", output.String())
		}
	})
}

func TestAReloadedUVMModuleGetsItsNewNumber(t *testing.T) {
	onGPUHost(t, func(h *host) {
		major := func() string { return h.run(gpus("0"), debianImage, "c", "stat", "-c", "%t", "/dev/nvidia-uvm") }
		h.Equal(fmt.Sprintf("%x\n", simgpu.UVMMajor), major())
		h.NoError(simgpu.LoadUVM(0x1fb))
		h.Equal("1fb\n", major())
		h.Equal("1fb\n", h.must("stat", "-c", "%t", "/dev/nvidia-uvm"))
	})
}

func TestFirmwareAndDaemonSocketsReachTheContainer(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const socket = "/var/run/nvidia-persistenced/socket"
		h.Equal("simulated firmware 550.990.07\n", h.run(gpus("0"), debianImage, "c", "cat", "/lib/firmware/nvidia/550.990.07/gsp_ga10x.bin"))
		output, _ := ctrRun(gpus("0"), debianImage, "c", "check", "dial", socket)
		h.Contains(output, "No such file")

		h.NoError(os.Mkdir(filepath.Dir(socket), 0o755))
		daemon, err := net.Listen("unix", socket)
		h.NoError(err)
		running := h.start(task{id: "c", spec: withGPUs("0")})
		h.Equal(socket+": connected\n", h.exec(running, "check dial "+socket))
		h.Contains(h.exec(running, "(: >"+socket+".new) 2>&1; true"), "Read-only file system")

		h.NoError(daemon.Close())
		restarted, err := net.Listen("unix", socket)
		h.NoError(err)
		defer restarted.Close()
		h.Equal(socket+": connected\n", h.exec(running, "check dial "+socket))
		h.Equal(1, simgpu.Inits())
	})
}

func TestNoMountLeaksToTheHostThroughAVolume(t *testing.T) {
	onGPUHost(t, func(h *host) {
		run := h.TempDir()
		h.NoError(os.Mkdir("/run/nvidia-persistenced", 0o755))
		daemon, err := net.Listen("unix", "/run/nvidia-persistenced/socket")
		h.NoError(err)
		defer daemon.Close()

		for _, options := range []string{"rshared:rw", "ro"} {
			volume := func(destination string) string {
				return fmt.Sprintf("--mount=type=bind,src=%s,dst=%s,options=rbind:%s", run, destination, options)
			}
			h.run(gpus("0"), "--rootfs-propagation=rshared", volume("/run"), debianImage, "c", "nvidia-smi")
			h.Regexp(`at /usr/lib/nvidia-host, which is inside the "(rshared|ro)" volume at /usr: mount that volume elsewhere`,
				h.refused(gpus("0"), volume("/usr"), debianImage, "c", "true"))
		}
		h.eventuallyLogged("leaving out /var/run/nvidia-persistenced: it would land in the volume at")
		h.Empty(h.must("ls", "-A", run))
	})
}

// needController skips a test on a machine that lacks a cgroup controller.
func (h *host) needController(name string) {
	h.Helper()
	if !node.HasController(name) {
		h.Skipf("this machine does not delegate the %s cgroup controller", name)
	}
}
