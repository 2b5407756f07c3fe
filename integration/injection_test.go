//go:build integration

package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	manifests = "/etc/vulkan/*/*.json /etc/OpenCL/vendors/*.icd /usr/share/glvnd/egl_vendor.d/*.json /usr/share/egl/*/*.json"
	// renderGroup owns the simulated DRM nodes.
	renderGroup = 109
)

func (h *host) installFullDriver() {
	h.Helper()
	h.NoError(simgpu.Installer().Install(simgpu.Version))
}

// manifestsResolve loads, by the names that they give, the libraries of the
// manifests that a container sees. It returns those manifests.
func (h *host) manifestsResolve(running containerd.Task) string {
	h.Helper()
	text := h.exec(running, "cat "+manifests)
	libraries := regexp.MustCompile(`[^"\s]*lib[^"\s]*\.so[^"\s]*`).FindAllString(text, -1)
	h.Subset(libraries, []string{"libGLX_nvidia.so.0", "libEGL_nvidia.so.0", "libnvidia-opencl.so.1", "libnvidia-egl-gbm.so.1"})
	h.Equal(len(libraries), strings.Count(h.exec(running, "check load "+strings.Join(libraries, " ")), "=> /usr/lib/nvidia-host/lib/"))
	return text
}

func TestAContainerGetsAllOfTheDriver(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(simgpu.LoadDRM(renderGroup))
		running := h.start(task{id: "c", spec: withGPUs("0,2")})

		text := h.manifestsResolve(running)
		h.Contains(text, `"api_version":"1.3.277"`)
		h.Contains(text, "VK_LAYER_NV_present")
		h.NotContains(text, "libgone")
		h.exec(running, "check load libnvcuvid.so.1 libnvidia-encode.so libnvidia-ngx.so.1 libnvidia-nvvm70.so.4 libGLX_indirect.so.0 "+
			"libnvidia-vulkan-producer.so libnvidia-glcore.so."+simgpu.Version+" "+simgpu.LibraryDir()+"/gbm/nvidia-drm_gbm.so "+
			simgpu.LibraryDir()+"/vdpau/libvdpau_nvidia.so.1 libvdpau_nvidia.so libnvidia-ngx.so")
		h.Equal("simulated weights\n", h.exec(running, "cat /usr/share/nvidia/nvoptix.bin"))
		h.Contains(h.exec(running, "nvidia-cuda-mps-control"), "simulated")
		h.Contains(h.exec(running, "cat /usr/share/X11/xorg.conf.d/10-nvidia.conf; ls /usr/lib/nvidia-host/xorg"), "libglxserver_nvidia.so\n")
		// The GPUs have the minors 2 and 0.
		h.Contains(h.exec(running, "cat /etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"), `["EGLVisibleDGPUDevices",0x5]`)
		h.Equal(`/dev/nvidia-modeset: allowed
by-path/pci-0000:1a:00.0-card: allowed
by-path/pci-0000:1a:00.0-render: allowed
by-path/pci-0000:86:00.0-card: allowed
by-path/pci-0000:86:00.0-render: allowed
by-path card1 card3 renderD128 renderD130
`, h.exec(running, "cd /dev/dri; check open /dev/nvidia-modeset by-path/*; echo *"))
		h.Equal("505:129: denied (EPERM)\n", h.sh("check mknod 505:129", gpus("0")))

		volume := h.TempDir()
		h.Equal("505:128: allowed\n", h.sh("check mknod 505:128", gpus("0"), "--mount=type=bind,dst=/dev/dri,options=rbind:rw,src="+volume))
		h.Empty(h.must("ls", "-A", volume))
	})
}

func TestStrictCapabilitiesLeaveTheRestOut(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(simgpu.LoadDRM(renderGroup))
		const survey = `cd /usr/lib/nvidia-host; for f in lib/libcuda.so.1 bin/nvidia-smi lib/libnvcuvid.so.1 share/nvidia_icd.json lib/libnvidia-ngx.so.1 \
			/dev/nvidia-uvm /dev/dri/card1 /dev/nvidia-modeset; do test -e $f && printf '%s ' ${f##*/}; done; true`
		const everything = "libcuda.so.1 nvidia-smi libnvcuvid.so.1 nvidia_icd.json libnvidia-ngx.so.1 nvidia-uvm card1 nvidia-modeset "
		capabilities := func(list string) string { return env("NVIDIA_DRIVER_CAPABILITIES=" + list) }
		h.Equal(everything, h.sh(survey, gpus("0"), capabilities("utility,nonsense")))

		h.configure("strict_capabilities = true")
		for list, expected := range map[string]string{
			"":         "libcuda.so.1 nvidia-smi nvidia-uvm ",
			"utility":  "nvidia-smi ",
			"video":    "libcuda.so.1 libnvcuvid.so.1 nvidia-uvm ",
			"graphics": "nvidia_icd.json card1 ",
			"display":  "nvidia_icd.json card1 nvidia-modeset ",
			"ngx":      "libnvidia-ngx.so.1 ",
			"all":      everything,
		} {
			h.Equal(expected, h.sh(survey, gpus("0"), capabilities(list)), list)
		}
		h.manifestsResolve(h.start(task{id: "some", spec: append(withGPUs("0"), oci.WithEnv([]string{"NVIDIA_DRIVER_CAPABILITIES=compute,graphics"}))}))
		h.removeContainers()
		h.Contains(h.refusal(gpus("0"), capabilities("none")), `unknown driver capability "none"`)

		h.configure(`allowed_capabilities = ["utility"]`)
		h.Equal("nvidia-smi ", h.sh(survey, gpus("0"), capabilities("all")))
		h.configure("strict_capabilities = true\nallowed_capabilities = [\"utility\"]")
		h.Contains(h.refusal(gpus("0"), capabilities("video")), "asks for video: drop that, or add it to the allowed_capabilities setting")
	})
}

func TestA32BitProgramLoadsThe32BitDriver(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("the driver has 32-bit libraries for x86 only")
	}
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		root := h.copyOfDebian()
		if err := image.Add32Bit(root); err != nil {
			h.Skipf("this needs a 32-bit C library for gcc: %v", err)
		}
		const loaded = "libcuda.so.1 => /usr/lib/nvidia-host/lib32/libcuda.so.1\n"
		h.Equal(loaded+driverLoaded+loaded+driverLoaded, h.run(gpus("0"), h.importRoot(root), "c", "sh", "-c",
			"for pass in 1 2; do check32 load libcuda.so.1; "+loadDriver+"; ldconfig; done"))
	})
}

func TestProcShowsOnlyTheContainersGPUsAndForbidsMakingNodes(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const params = "/proc/driver/nvidia/params"
		plain := task{id: "c", spec: withGPUs("1")}
		inUserNamespace := h.inUserNamespace(task{id: "userns", spec: withGPUs("1")})
		for _, running := range []containerd.Task{h.start(plain), h.start(inUserNamespace)} {
			h.Equal("/proc/driver/nvidia/gpus/0000:3b:00.0/information\n", h.exec(running, "ls /proc/driver/nvidia/gpus/*/*"))
			h.Equal(strings.Replace(h.read(params), "ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0", 1), h.exec(running, "cat "+params))
			h.Contains(h.exec(running, "(: >"+params+") 2>&1; true"), "Read-only file system")

			var spec specs.Spec
			h.NoError(json.Unmarshal([]byte(h.read(filepath.Join(bundles, running.ID(), "config.json"))), &spec))
			simulated := []string{"/proc/driver", "/proc/devices", "/proc/sys/kernel/random/boot_id", "/sys/module", "/sys/bus"}
			declared := slices.Concat([]string{"/"}, simulated, spec.Linux.MaskedPaths, spec.Linux.ReadonlyPaths)
			for _, mount := range spec.Mounts {
				declared = append(declared, mount.Destination)
			}
			for line := range strings.Lines(h.exec(running, "cat /proc/self/mountinfo")) {
				// In a user namespace, runc binds the nodes.
				if point := strings.Fields(line)[4]; point != params && !strings.HasPrefix(point, "/dev/") {
					h.Contains(declared, point)
				}
			}
			h.Equal(1, strings.Count(h.exec(running, "cat /proc/self/mountinfo"), " /proc "))
		}
		h.Contains(h.read(params), "ModifyDeviceFiles: 1")
		h.NotContains(h.read("/proc/self/mountinfo"), params)
	})
}

func TestNodesOfAGroupOpenForAnyUser(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.LoadDRM(renderGroup))
		h.NoError(simgpu.MakeNode("/dev/nvidia2", simgpu.Major, 2, 44, 0o660))
		const open = "check open /dev/nvidia2 /dev/dri/renderD128"
		const allowed = "/dev/nvidia2: allowed\n/dev/dri/renderD128: allowed\n"
		h.Equal(allowed, h.sh(open, gpus("0"), "--user=1000:1000"))

		var output buffer
		process := shellProcess(open)
		process.User = specs.User{UID: 1000, GID: 1000}
		h.finish(h.startExec(h.start(task{id: "exec", spec: withGPUs("0")}), process, output.asOutput()))
		h.Equal(allowed, output.String())

		_, err := h.tryCreate(h.ctx, h.inUserNamespace(task{id: "unmapped", spec: withGPUs("0")}))
		h.ErrorContains(err, "/dev/nvidia2 is 0:44 with mode 0660, which shuts out the container's user namespace")
		h.NoError(os.Chown("/dev/nvidia2", 0, 100044))
		h.Equal("/dev/nvidia2: allowed\n/dev/dri/renderD128: absent\n", h.exec(h.start(h.inUserNamespace(task{id: "mapped", spec: withGPUs("0")})), open))

		h.configure("device_groups = false")
		h.Equal(2, strings.Count(h.sh(open, gpus("0"), "--user=1000:1000"), "Permission denied"))
		h.eventuallyLogged("user 1000 cannot open /dev/nvidia2")
	})
}

func (h *host) listen(socket string) {
	h.Helper()
	h.NoError(os.MkdirAll(filepath.Dir(socket), 0o755))
	daemon, err := net.Listen("unix", socket)
	h.NoError(err)
	h.Cleanup(func() { _ = daemon.Close() })
}

func TestEachDaemonsSocketCanBeLeftOut(t *testing.T) {
	onGPUHost(t, func(h *host) {
		sockets := []string{"/var/run/nvidia-persistenced/socket", "/var/run/nvidia-fabricmanager/socket", "/tmp/nvidia-mps/control"}
		for _, socket := range sockets {
			h.listen(socket)
		}
		dial := "check dial " + strings.Join(sockets, " ") + "; true"
		h.Equal(3, strings.Count(h.sh(dial, gpus("0"), "--mount=type=bind,dst=/tmp,options=rbind:rw,src="+h.TempDir()), "connected"))

		bundle := h.TempDir()
		h.write(bundle+"/config.json", `{"root": {"path": "."}, "process": {"env": ["NVIDIA_VISIBLE_DEVICES=0"],
			"rlimits": [{"type": "RLIMIT_NOFILE", "soft": 1073741816, "hard": 1073741816}]}}`)
		h.Contains(h.must("nvshim", "explain", bundle), `may open 1073741816 files: lower that limit, or take "persistenced" out of the sockets setting`)
		h.configure(`sockets = ["fabricmanager", "mps"]`)
		h.NotContains(h.must("nvshim", "explain", bundle), "persistenced")
		h.Regexp("persistenced/socket: No such file.*\n.*connected\n.*connected\n", h.sh(dial, gpus("0")))

		h.NoError(os.Chown("/tmp/nvidia-mps", 1000, 1000))
		h.Contains(h.sh(dial, gpus("0")), "control: No such file")
		h.eventuallyLogged("leaving out /tmp/nvidia-mps: it does not belong to root")
	})
}

func TestWhatVanishesDuringAStartIsLeftOut(t *testing.T) {
	onGPUHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		h.NoError(simgpu.LoadDRM(100000 + renderGroup))
		for i, vanishing := range []string{"/run/nvidia-persistenced", "/dev/dri"} {
			h.listen("/run/nvidia-persistenced/socket")
			var output buffer
			var created containerd.Task
			container := h.inUserNamespace(task{id: fmt.Sprint("c", i), script: "ls -d " + vanishing + " 2>/dev/null; echo started", spec: withGPUs("0"), io: output.asOutput()})
			result, release := runc.holdDuring("create", func() (err error) {
				created, err = h.tryCreate(h.ctx, container)
				return err
			})
			h.NoError(os.RemoveAll(vanishing))
			release()
			h.NoError(<-result)
			h.NoError(created.Start(h.ctx))
			h.finish(created)
			h.Equal("started\n", output.String())
		}
	})
}

// addCompat gives an image forward-compatibility libraries, behind an alternative.
func (h *host) addCompat(root, version, note string) {
	h.Helper()
	folder := root + "/usr/local/cuda-13.0/compat"
	source := "int compat;"
	if note != "" {
		source = fmt.Sprintf(`__attribute__((section(".note.cuda.fwd_compatibility"), aligned(4), used))
			static const struct { unsigned sizes[3]; char owner[20], text[%d]; } note = {{19, %[1]d, 1}, "NVIDIA Corporation", %q};`, (len(note)+4)&^3, note)
	}
	h.NoError(os.RemoveAll(folder))
	h.NoError(shell.Compile(folder+"/libcuda.so."+version, source, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"))
	h.NoError(shell.Link(folder+"/libcuda.so.1", "libcuda.so."+version))
	h.NoError(shell.Link(root+"/etc/alternatives/cuda", "/usr/local/cuda-13.0"))
	h.NoError(shell.Link(root+"/usr/local/cuda", "/etc/alternatives/cuda"))
}

func TestCompatLibrariesWinOnlyWhenNewerAndSupported(t *testing.T) {
	onGPUHost(t, func(h *host) {
		// One root serves all runs, so each also starts from what the last has left.
		root := h.copyOfDebian()
		usesCompat := func() bool {
			output := h.run(gpus("0"), "--rootfs", root, "c", "/bin/sh", "-c", "check load libcuda.so.1 libcuda.so; /sbin/ldconfig; check load libcuda.so.1")
			h.Contains([]int{0, 3}, strings.Count(output, "/usr/local/cuda/compat/"), output)
			return strings.Contains(output, "compat")
		}
		for _, c := range []struct {
			version, note, logged string
			wins                  bool
		}{
			{"580.1.2", "", "using /usr/local/cuda/compat/libcuda.so.580.1.2", true},
			{"535.1.2", "", "libcuda.so.535.1.2 is not newer", false},
			{"550.999.1", `{"Format":1,"Driver":[535,550]}`, "using /usr/local/cuda/compat/libcuda.so.550.999.1", true},
			{simgpu.Version, "", "libcuda.so.550.990.07 is not newer", false},
			{"550.999.2", "", "is of the same branch", false},
			{"580.1.3", `{"Format":1,"Driver":[535,570]}`, "runs only on the drivers [535 570]", false},
		} {
			h.addCompat(root, c.version, c.note)
			h.Equal(c.wins, usesCompat(), c.version)
			h.eventuallyLogged(c.logged)
		}

		h.addCompat(root, "580.1.2", "")
		h.Regexp(`Compat: +using /usr/local/cuda/compat`, h.must("nvshim", "explain", "--env=NVIDIA_VISIBLE_DEVICES=0", "--rootfs", root))
		h.configure("cuda_compat = false")
		h.False(usesCompat())
		h.configure("")
		h.NoError(simgpu.Brand.Set(simgpu.GeForce))
		h.must("nvshim", "probe")
		h.False(usesCompat())
		h.eventuallyLogged("GPU 0 is of the brand geforce")
	})
}
