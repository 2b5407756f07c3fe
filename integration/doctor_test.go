//go:build integration

package integration

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const checkpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"

// diagnose returns the findings that are neither ok nor skipped, as lines.
func (h *host) diagnose() string {
	h.Helper()
	output, status := nvshim("doctor", "--json")
	var report struct {
		Findings []struct{ Check, Status, Found, Fix string }
	}
	h.NoError(json.Unmarshal([]byte(output), &report), output)
	var problems strings.Builder
	for _, f := range report.Findings {
		if f.Status == "warn" || f.Status == "fail" {
			h.NotEmpty(f.Fix)
			problems.WriteString(f.Status + " " + f.Check + ": " + f.Found + " => " + f.Fix + "\n")
		}
	}
	h.Equal(strings.Contains("\n"+problems.String(), "\nfail "), status == 3, output)
	return problems.String()
}

// replace gives a file other content, or none, until the returned function is called.
func (h *host) replace(path, content string) (restore func()) {
	h.Helper()
	existed := os.Rename(path, path+".aside") == nil
	if content != "" {
		h.write(path, content)
	}
	return func() {
		h.NoError(os.RemoveAll(path))
		if existed {
			h.NoError(os.Rename(path+".aside", path))
		}
	}
}

func (h *host) fault(f simgpu.Fault, value int) (mend func()) {
	h.NoError(f.Set(value))
	return func() { h.NoError(f.Clear()) }
}

func TestDoctorNamesEachBreakOfTheChainAndItsFix(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.Regexp("^warn containerd: .* has no handler for this runtime => run nvshim install\n$", h.diagnose())
		config := criBase + h.read("../contrib/containerd/nvidia-v2.toml")
		h.restartWithCRI(config)
		h.generateCDI(cdiFile)
		h.startKubelet()
		h.listen("/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
		h.write(checkpoint, `{"Data": {"RegisteredDevices": {"nvidia.com/gpu": ["a"]}}}`)
		h.Empty(h.diagnose())
		h.Regexp(`ok +GPUs +4, all answering`, h.must("nvshim", "doctor"))

		const settings = "/etc/containerd-shim-nvidia/config.toml"
		library := func(stem string) string { return simgpu.LibraryDir() + "/" + stem + ".so." + simgpu.Version }
		replacing := func(path, content string) func() func() { return func() func() { return h.replace(path, content) } }
		withoutViews := func(path string) func() func() {
			return func() func() {
				restoreViews, restoreFile := h.replace(views, ""), h.replace(path, "")
				return func() { restoreViews(); restoreFile() }
			}
		}
		for expected, breakIt := range map[string]func() (mend func()){
			`fail settings: .*line 1: unknown key "probe_timout" => use probe_timeout`: replacing(settings, "probe_timout = 1"),
			`fail kernel: a Tegra`: replacing("/etc/nv_tegra_release", "R36"),
			`fail kernel modules: no NVIDIA driver is loaded .* => install the driver`: replacing("/proc/driver/nvidia/version", ""),
			`fail kernel modules: CUDA needs the nvidia-uvm`: func() func() {
				h.NoError(simgpu.LoadModule(simgpu.Version))
				return h.replace("/usr/bin/nvidia-modprobe", "")
			},
			`fail libraries: .*libnvidia-ml.so.550.990.07 was not found`:  withoutViews(library("libnvidia-ml")),
			`fail libraries: libcuda.so.550.990.07 was not found`:         withoutViews(library("libcuda")),
			`warn libraries: the module is 550.990.07, .* of 551.1 => re`: replacing(simgpu.LibraryDir()+"/libnvidia-ml.so.551.1", "newer"),
			`fail GPUs: GPU 2 is not usable \(GPU is lost\)`:              func() func() { return h.fault(simgpu.LostGPU, 2) },
			`fail GPUs: GPU 1 is not usable \(the driver asks for a res`:  func() func() { return h.fault(simgpu.NeedsReset, 1) },
			`fail fabric: .* has NVSwitches and no fabric manager is running`: func() func() {
				h.write("/proc/driver/nvidia-nvswitch/devices/0000:c0:00.0/information", "")
				return func() {
					h.NoError(shell.Copy("/tmp/nv-fabricmanager", debianRoot+"/usr/bin/sleep"))
					manager := exec.Command("/tmp/nv-fabricmanager", "1000")
					h.NoError(manager.Start())
					h.Regexp("ok +fabric +the fabric manager is running", h.must("nvshim", "doctor"))
					h.NoError(errors.Join(manager.Process.Kill(), os.RemoveAll("/proc/driver/nvidia-nvswitch")))
					_ = manager.Wait()
				}
			},
			`fail GPU health: cannot read .*health.json`: replacing(healthFile, "{"),
			`fail device nodes: /dev/nvidia-uvm is not the device`: func() func() {
				h.NoError(errors.Join(os.Remove("/dev/nvidia-uvm"), os.Mkdir("/dev/nvidia-uvm", 0o755)))
				return func() { h.NoError(os.Remove("/dev/nvidia-uvm")) }
			},
			`fail device nodes: /dev/char/195:2 does not lead to /dev/nvidia2`: replacing("/dev/char/195:2", "a file"),
			`warn device nodes: only root can open /dev/nvidia3`: func() func() {
				h.NoError(os.Chmod("/dev/nvidia3", 0o600))
				return func() { h.NoError(os.Chmod("/dev/nvidia3", 0o666)) }
			},
			`warn persistence mode: it is off for GPU 3, .* => run systemctl`: func() func() { return h.fault(simgpu.NotPersistent, 3) },
			`fail shim: containerd-shim-nvidia-v2 was not found`:              replacing(node.Shim, ""),
			`fail shim: .* => install both from one release`:                  replacing(node.Shim, "#!/bin/sh\necho io.containerd.nvidia.v2 0.0.1\n"),
			`fail runc: .*runc does not run`:                                  replacing(node.Runc, "#!/bin/sh\nexit 1\n"),
			`fail cgroups: .* cannot be isolated`: func() func() {
				h.NoError(sandbox.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, ""))
				return func() { h.NoError(unix.Unmount("/sys/fs/cgroup", 0)) }
			},
			`fail containerd: containerd cannot read`:                          replacing(mainConfig, "["),
			`fail containerd: .* is another runtime's => run nvshim install -`: replacing(mainConfig, criBase+nvidiasHandler),
			`fail containerd: .* disables the CRI plugin`:                      replacing(mainConfig, strings.Replace(config, "nri.v1.nri", "grpc.v1.cri", 1)),
			`fail containerd: the handler nvidia runs /gone, which is missing`: replacing(mainConfig, config+"runtime_path = \"/gone\"\n"),
			`warn containerd: .* has changed since it started => run systemctl restart containerd`: func() func() {
				restore := h.replace(mainConfig, config)
				h.NoError(os.Chtimes(mainConfig, time.Time{}, time.Now().Add(time.Minute)))
				return restore
			},
			`fail containerd: containerd is not running`: func() func() {
				h.daemon.Kill()
				return func() { h.startContainerd(config) }
			},
			`fail CDI files: .* both describe`:                            replacing("/var/run/cdi/nvidia.json", `{"kind": "nvidia.com/gpu"}`),
			`warn CDI files: .* both describe nvidia.com/gpu`:             replacing("/etc/cdi/nvidia.json", `{"kind": "nvidia.com/gpu"}`),
			`fail CDI files: .* is stale: /old/550.990.07/1 is gone`:      replacing(cdiFile, strings.Replace(h.read(cdiFile), views+"/v1", "/old", 1)),
			`fail CDI files: .* nvidia-uvm has the major number 508, not`: replacing(cdiFile, strings.ReplaceAll(h.read(cdiFile), "major: 508", "major: 499")),
			`fail CDI files: .* the device "0" is gone, or has another`:   replacing(cdiFile, strings.ReplaceAll(h.read(cdiFile), "/dev/nvidia2", "/dev/nvidia3")),
			`fail device plugin: kubelet does not answer`:                 replacing("/var/lib/kubelet/device-plugins/kubelet.sock", ""),
			`fail device plugin: no NVIDIA device plugin answers`:         replacing("/var/lib/kubelet/device-plugins/nvidia-gpu.sock", "left over"),
			`fail device plugin: kubelet knows no healthy`:                replacing(checkpoint, `{"Data": {}}`),
			`fail pod policy: .* is unreadable`:                           replacing(checkpoint, "{"),
			`warn pod policy: .* because trust_pod_env is set`:            replacing(settings, "trust_pod_env = true"),
			`warn pod policy: .* through the handler theirs`:              replacing(mainConfig, config+strings.ReplaceAll(nvidiasHandler, ".nvidia", ".theirs")),
		} {
			mend := breakIt()
			h.Regexp(expected, h.diagnose())
			mend()
		}
		h.Empty(h.diagnose())
		output, _ := shell.Run("setpriv", "--reuid=1000", "nvshim", "doctor")
		h.Contains(output, "need root")
	})
}
