//go:build integration

package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// install puts a driver's files in place. If a folder is named, it becomes a read-only mount.
func (h *host) install(layout simgpu.Layout, readOnlyTree string) {
	h.Helper()
	h.NoError(layout.Install(simgpu.Version))
	if readOnlyTree != "" {
		h.NoError(sandbox.Mount(readOnlyTree, readOnlyTree, "", unix.MS_BIND, ""))
		h.NoError(sandbox.Mount("", readOnlyTree, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	}
}

const cloudPrefix = "/usr/local/nvidia"

// inPrefix is the layout of a driver that has a folder to itself.
func inPrefix(root string) simgpu.Layout {
	return simgpu.Layout{Root: root, Libraries: "lib64", Tools: "bin", Firmware: "firmware", Shared: "share"}
}

func (h *host) addToLinkerCache(folder string) {
	h.Helper()
	h.write("/etc/ld.so.conf.d/driver.conf", folder+"\n")
	h.must("ldconfig")
}

// installAsDebian splits the libraries, and reaches files through alternatives.
func (h *host) installAsDebian(root string) {
	h.Helper()
	current := simgpu.LibraryDir() + "/nvidia/current"
	h.install(simgpu.Layout{
		Root: root, Libraries: current, GraphicsLibraries: simgpu.LibraryDir(), Libraries32: "/usr/lib/i386-linux-gnu/nvidia/current",
		Tools: "/usr/lib/nvidia/current", Xorg: "/usr/lib/nvidia/current", Firmware: "/lib/firmware", Shared: "/usr/share",
	}, "")
	const manifest = "/usr/share/vulkan/icd.d/nvidia_icd.json"
	h.NoError(os.Rename(root+manifest, root+"/usr/lib/nvidia/current/nvidia_icd.json"))
	for link, target := range map[string]string{
		"/usr/bin/nvidia-smi":                 "/usr/lib/nvidia/current/nvidia-smi",
		simgpu.LibraryDir() + "/libcuda.so.1": current + "/libcuda.so.1",
		manifest:                              "/usr/lib/nvidia/current/nvidia_icd.json",
	} {
		alternative := "/etc/alternatives/nvidia--" + filepath.Base(link)
		h.NoError(errors.Join(shell.Link(root+link, alternative), shell.Link(root+alternative, target)))
	}
}

func (h *host) installAsNixOS() {
	h.Helper()
	store := func(name string) string { return "/nix/store/" + strings.Repeat(name[:1], 32) + "-" + name }
	driver, glibc := store("nvidia-x11"), store("glibc")
	loader, err := image.Loader()
	h.NoError(errors.Join(err,
		shell.Copy(glibc+"/lib/ld.so", loader),
		shell.Copy(glibc+"/lib/libc.so.6", strings.TrimSpace(h.must("gcc", "-print-file-name=libc.so.6")))))
	h.install(simgpu.Layout{
		Root: driver, Libraries: "lib", Tools: "bin", Firmware: "firmware", Shared: "share",
		VulkanLibrary: driver + "/lib/libGLX_nvidia.so." + simgpu.Version,
		ToolFlags:     []string{"-Wl,--dynamic-linker=" + glibc + "/lib/ld.so", "-Wl,-rpath=" + driver + "/lib:" + glibc + "/lib"},
	}, "/nix/store")
	h.NoError(errors.Join(shell.Link("/run/opengl-driver", driver), shell.Link("/run/current-system/sw/bin", driver+"/bin")))
	h.write("/sys/module/firmware_class/parameters/path", driver+"/firmware\n")
}

func TestEachHostLayoutServesADebianStyleImage(t *testing.T) {
	for _, c := range []struct {
		name    string
		install func(h *host)
	}{
		{"NVIDIA's installer", (*host).installFullDriver},
		{"Debian", func(h *host) { h.installAsDebian("") }},
		{"Ubuntu", func(h *host) {
			layout := simgpu.Installer()
			layout.Xorg = simgpu.LibraryDir() + "/nvidia/xorg"
			h.install(layout, "")
		}},
		{"RHEL", func(h *host) {
			h.install(simgpu.Layout{
				Libraries: "/usr/lib64", Libraries32: "/usr/lib", Tools: "/usr/bin", Firmware: "/lib/firmware", Shared: "/usr/share",
				Xorg: "/usr/lib64/xorg/modules/drivers", VulkanLibrary: "/usr/lib64/libGLX_nvidia.so.0", VulkanManifest: "nvidia_icd." + image.Arch() + ".json",
			}, "")
			// Some packages ship the library under its SONAME only.
			h.NoError(os.Rename("/usr/lib64/libGLX_nvidia.so."+simgpu.Version, "/usr/lib64/libGLX_nvidia.so.0"))
		}},
		{"driver container", func(h *host) {
			const root = "/run/nvidia/driver"
			h.installAsDebian(root)
			h.NoError(simgpu.MakeNode(root+"/dev/nvidia2", simgpu.Major, 2, 44, 0o660))
			h.listen(root + "/run/nvidia-persistenced/socket")
			h.Equal("44\n/run/nvidia-persistenced/socket: connected\n", h.sh("stat -c %g /dev/nvidia2; check dial /run/nvidia-persistenced/socket", gpus("0")))
		}},
		{"GKE", func(h *host) {
			const root = "/home/kubernetes/bin/nvidia"
			h.install(simgpu.Layout{Root: root, Libraries: "lib64", Tools: "bin", Firmware: "firmware", Shared: "/", VulkanLibrary: "/usr/local/nvidia/lib64/libGLX_nvidia.so.0"}, root)
		}},
		{"a root named in NVIDIA's settings", func(h *host) {
			const root = "/opt/nvidia"
			h.install(inPrefix(root), root)
			h.Contains(h.refusal(gpus("0")), "say where they are in the driver_root or search_paths setting")
			h.write("/etc/nvidia-container-runtime/config.toml", fmt.Sprintf("[nvidia-container-cli]\nroot = %q\n", root))
		}},
		{"a mount at /usr/local/nvidia", func(h *host) { h.install(inPrefix(cloudPrefix), cloudPrefix) }},
		{"a mount at /usr/local/nvidia, in the linker cache", func(h *host) {
			h.install(inPrefix(cloudPrefix), cloudPrefix)
			h.addToLinkerCache(cloudPrefix + "/lib64")
		}},
		{"a read-only filesystem at /usr/local/nvidia, with another owner", func(h *host) {
			h.NoError(sandbox.Mount("tmpfs", cloudPrefix, "tmpfs", 0, "uid=1000"))
			h.install(inPrefix(cloudPrefix), "")
			h.NoError(sandbox.Mount("", cloudPrefix, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		}},
		{"another prefix in the linker cache", func(h *host) {
			h.install(inPrefix("/opt/nvidia"), "")
			h.addToLinkerCache("/opt/nvidia/lib64")
		}},
		{"another prefix whose libraries are in search_paths", func(h *host) {
			h.install(inPrefix("/opt/nvidia"), "")
			h.configure(`search_paths = ["/opt/nvidia/lib64"]`)
		}},
		{"Talos", func(h *host) {
			h.install(simgpu.Layout{Libraries: "/usr/local/glibc/usr/lib", Tools: "/usr/local/bin", Firmware: "/usr/lib/firmware", Shared: "/usr/local/share"}, "/usr/local")
			h.NoError(errors.Join(simgpu.LoadUVM(simgpu.UVMMajor), os.Remove("/usr/bin/nvidia-modprobe"), os.Remove("/etc/ld.so.cache"), os.Remove("/bin/sh")))
		}},
		{"NixOS", (*host).installAsNixOS},
	} {
		t.Run(c.name, func(t *testing.T) {
			onPlainHost(t, func(h *host) {
				h.NoError(simgpu.LoadModule(simgpu.Version))
				c.install(h)
				running := h.start(task{id: "c", spec: withGPUs("0")})
				h.Equal(driverLoaded, h.exec(running, loadDriver))
				h.Contains(h.exec(running, "nvidia-smi"), simgpu.GPUs()[0].UUID)
				h.Contains(h.exec(running, "cat /lib/firmware/nvidia/*/gsp_ga10x.bin"), simgpu.Version)
				h.Contains(h.manifestsResolve(running), "1.3.277")
				h.sh("true", gpus("1"))
				h.Equal(1, simgpu.Inits())
			})
		})
	}
}

func TestAPrefixIsSearchedOnlyWhereRootAloneCanWrite(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.NoError(simgpu.LoadModule(simgpu.Version))
		h.install(inPrefix(cloudPrefix), "")
		for _, c := range []struct{ culprit, loosen, tighten string }{
			{cloudPrefix, "chown 1000", "chown 0"},
			{"/usr/local", "chmod g+w", "chmod g-w"},
			{cloudPrefix + "/lib64", "chmod o+w", "chmod o-w"},
			{cloudPrefix + "/lib64/libnvidia-ml.so." + simgpu.Version, "chown 1000", "chown 0"},
		} {
			h.must("sh", "-c", c.loosen+" "+c.culprit)
			h.Contains(h.refusal(gpus("0")), "is not used, because users other than root can write to "+c.culprit+":")
			h.must("sh", "-c", c.tighten+" "+c.culprit)
		}
		// The owner of a folder can still write to it behind a read-only bind mount.
		h.must("chown", "1000", cloudPrefix)
		h.must("mount", "--bind", "--read-only", cloudPrefix, cloudPrefix)
		h.Contains(h.refusal(gpus("0")), "users other than root can write to "+cloudPrefix+":")
		h.must("umount", cloudPrefix)
		h.must("chown", "0", cloudPrefix)
		h.Zero(simgpu.Inits())

		h.must("chown", "1000", cloudPrefix+"/bin/nvidia-smi")
		h.Contains(h.diagnose(), "warn libraries: nvidia-smi was not found, so containers will lack it")
		h.configure(`driver_root = "` + cloudPrefix + `"`)
		h.Contains(h.smi("0"), simgpu.GPUs()[0].UUID, "a folder that a setting names is used without the check")
	})
}

func TestLibrariesWithUnusualNamesAreInjected(t *testing.T) {
	onGPUHost(t, func(h *host) {
		for file, soname := range map[string]string{
			"libnvcuextend.so." + simgpu.Version: "libnvcuextend.so", "libnvidia-vksc-core.so." + simgpu.Version: "libnvidia-vksc-core.so.1",
			"libnvidia-nvvm.so.4.0.0": "libnvidia-nvvm.so.4", "libnvidia-nvvm.so.535.1.2": "libnvidia-nvvm.so.4",
			"libnvsdm.so.1": "libnvsdm.so.1", "libibmad.so.5": "libibmad.so.5", "libibumad.so.3": "libibumad.so.3",
		} {
			h.compileLibrary(simgpu.LibraryDir()+"/"+file, soname)
		}
		const forManagement = "check load libnvsdm.so.1 libibmad.so.5 libibumad.so.3"
		h.Equal(3, strings.Count(h.sh(forManagement, gpus("management.nvidia.com/gpu=all"), sysAdmin), "=> /usr/lib/nvidia-host/lib/"))
		h.Equal(3, strings.Count(h.sh("ldconfig; "+forManagement+"; true", gpus("all")), "cannot open"))

		h.configure("strict_capabilities = true")
		h.Contains(h.sh("check load libnvcuextend.so libnvidia-nvvm.so.4; ls /usr/lib/nvidia-host/lib", gpus("0")), "libnvidia-nvvm.so.4.0.0")
		h.sh("check load libnvidia-vksc-core.so.1", gpus("0"), env("NVIDIA_DRIVER_CAPABILITIES=graphics"))
	})
}

func TestAFullDriverSurvivesAnUpgradeUnderItsModule(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		const list = "ls -iL /usr/lib/nvidia-host/*"
		before := h.sh(list, gpus("0"))
		h.NoError(simgpu.Installer().Install(newVersion))
		h.Equal(before, h.sh(list, gpus("0")))
		h.NoError(simgpu.RemoveDriver(simgpu.Version, simgpu.LibraryDir()))
		h.Equal(before, h.sh(list, gpus("0")))
		h.Contains(h.manifestsResolve(h.start(task{id: "c", spec: withGPUs("0")})), "libnvidia-present.so."+simgpu.Version)
	})
}

func TestWithoutAnEarlierViewTheToolsOfAnUpgradeAreLeftOut(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(simgpu.Installer().Install(newVersion))
		h.NotContains(h.sh("ls /usr/lib/nvidia-host/*; "+loadDriver, gpus("0")), "nvidia-smi")
		h.eventuallyLogged("nvidia-smi: they belong to a driver upgrade")
	})
}

func TestWSL2AndTegraAreRefusedByName(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.write("/etc/nv_tegra_release", "# R36\n")
		h.Contains(h.refusal(gpus("all")), "a Tegra (Jetson) host is not supported")
		h.NoError(simgpu.MakeNode("/dev/dxg", 504, 0, 0, 0o666))
		h.Contains(h.refusal(gpus("all")), "WSL2 is not supported")
		h.sh("true")
	})
}

func TestModulesAreNotLoadedIfTheSettingsForbidIt(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.configure("load_modules = false")
		h.Contains(h.refusal(gpus("0")), "nvidia-uvm kernel module, which does not load (the load_modules setting is false)")
		h.NoError(simgpu.LoadUVM(simgpu.UVMMajor))
		h.sh("true", gpus("0"))
	})
}

func TestAGPUIsUsableWhicheverOptionalCallIsMissing(t *testing.T) {
	onGPUHost(t, func(h *host) {
		optional := strings.Fields(`nvmlSystemGetCudaDriverVersion_v2 nvmlDeviceGetName nvmlDeviceGetMemoryInfo nvmlDeviceGetPciInfo_v3 nvmlDeviceGetBrand
			nvmlDeviceGetCudaComputeCapability nvmlDeviceGetMigMode nvmlDeviceGetNvLinkState nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlDeviceGetTopologyCommonAncestor`)
		for _, symbol := range optional {
			h.NoError(simgpu.FailingCall(symbol).Set(simgpu.NotSupported))
			h.Equal(4, strings.Count(h.must("nvshim", "probe"), "/dev/nvidia"), symbol)
			h.NoError(simgpu.FailingCall(symbol).Clear())
		}
		h.NoError(simgpu.InstallDriver(simgpu.Version, simgpu.LibraryDir(), optional...))
		h.Regexp(`unknown +unknown +0000:1a:00.0 +0 +/dev/nvidia2`, h.must("nvshim", "list"))
		h.Equal("nvidia2\n", h.sh(listGPUNodes, gpus("0000:1a:00.0")))
	})
}
