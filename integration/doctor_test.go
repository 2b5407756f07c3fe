//go:build integration

package integration

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// nvidiasCDIFile is the smallest file for GPUs that an engine accepts.
const nvidiasCDIFile = `{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": "0", "containerEdits": {"env": ["A=b"]}}]}`

const checkpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"

// runCase runs one case of a table as a subtest, in the sandbox of the parent test.
func (h *host) runCase(name string, test func()) {
	parent, assertions := h.T, h.Assertions
	defer func() { h.T, h.Assertions = parent, assertions }()
	parent.Run(name, func(t *testing.T) {
		h.T, h.Assertions = t, require.New(t)
		test()
	})
}

// diagnose runs `nvshim doctor`, and returns a line for each warning and failure.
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

// replace changes a file until restore is called. Empty content removes the file.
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
		h.Empty(h.diagnose(), "a containerd without CRI needs no handler")
		h.restartWithCRI(criBase)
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
		for _, c := range []struct {
			name, finding string
			breakIt       func() (mend func())
		}{
			{"a mistyped setting", `fail settings: .*line 1: unknown key "probe_timout" => use probe_timeout`,
				replacing(settings, "probe_timout = 1")},
			{"a restriction that only NVIDIA's file has", `warn settings: the restriction .* stays in force.* => to lift it, write accept_env_when_unprivileged = true there`, func() func() {
				restoreOurs := h.replace(settings, "# accept_env_when_unprivileged = false")
				restoreNVIDIAs := h.replace("/etc/nvidia-container-runtime/config.toml", "accept-nvidia-visible-devices-envvar-when-unprivileged = false")
				return func() { restoreOurs(); restoreNVIDIAs() }
			}},
			{"a Tegra host", `fail kernel: a Tegra`,
				replacing("/etc/nv_tegra_release", "R36")},
			{"no driver", `fail kernel modules: no NVIDIA driver is loaded .* => install the driver`,
				replacing("/proc/driver/nvidia/version", "")},
			{"no nvidia-uvm", `fail kernel modules: CUDA needs the nvidia-uvm`, func() func() {
				h.NoError(simgpu.LoadModule(simgpu.Version))
				return h.replace("/usr/bin/nvidia-modprobe", "")
			}},
			{"no NVML", `fail libraries: .*libnvidia-ml.so.550.990.07 was not found`,
				withoutViews(library("libnvidia-ml"))},
			{"no CUDA library", `fail libraries: libcuda.so.550.990.07 was not found`,
				withoutViews(library("libcuda"))},
			{"libraries of another version", `warn libraries: the module is 550.990.07, .* of 551.1 => re`,
				replacing(simgpu.LibraryDir()+"/libnvidia-ml.so.551.1", "newer")},
			{"a lost GPU", `fail GPUs: GPU 2 is not usable \(GPU is lost\)`,
				func() func() { return h.fault(simgpu.LostGPU, 2) }},
			{"a GPU that needs a reset", `fail GPUs: GPU 1 is not usable \(the driver asks for a res`,
				func() func() { return h.fault(simgpu.NeedsReset, 1) }},
			{"no fabric manager", `fail fabric: .* has NVSwitches and no fabric manager is running`, func() func() {
				h.write("/proc/driver/nvidia-nvswitch/devices/0000:c0:00.0/information", "")
				return func() {
					h.NoError(shell.Copy("/tmp/nv-fabricmanager", debianRoot+"/usr/bin/sleep"))
					manager := exec.Command("/tmp/nv-fabricmanager", "1000")
					h.NoError(manager.Start())
					h.Regexp("ok +fabric +the fabric manager is running", h.must("nvshim", "doctor"))
					h.NoError(errors.Join(manager.Process.Kill(), os.RemoveAll("/proc/driver/nvidia-nvswitch")))
					_ = manager.Wait()
				}
			}},
			{"a damaged health file", `fail GPU health: cannot read .*health.json`,
				replacing(healthFile, "{")},
			{"a folder in place of a node", `fail device nodes: /dev/nvidia-uvm is not the device`, func() func() {
				h.NoError(errors.Join(os.Remove("/dev/nvidia-uvm"), os.Mkdir("/dev/nvidia-uvm", 0o755)))
				return func() { h.NoError(os.Remove("/dev/nvidia-uvm")) }
			}},
			{"a file in place of a /dev/char link", `fail device nodes: /dev/char/195:2 does not lead to /dev/nvidia2`,
				replacing("/dev/char/195:2", "a file")},
			{"a node for root only", `warn device nodes: only root can open /dev/nvidia3`, func() func() {
				h.NoError(os.Chmod("/dev/nvidia3", 0o600))
				return func() { h.NoError(os.Chmod("/dev/nvidia3", 0o666)) }
			}},
			{"persistence mode off", `warn persistence mode: it is off for GPU 3, .* => run systemctl`,
				func() func() { return h.fault(simgpu.NotPersistent, 3) }},
			{"no shim", `fail shim: containerd-shim-nvidia-v2 was not found`,
				replacing(node.Shim, "")},
			{"a shim of another release", `fail shim: .* => install both from one release`,
				replacing(node.Shim, "#!/bin/sh\necho io.containerd.nvidia.v2 0.0.1\n")},
			{"a broken runc", `fail runc: .*runc does not run`,
				replacing(node.Runc, "#!/bin/sh\nexit 1\n")},
			{"no cgroups", `fail cgroups: .* cannot be isolated`, func() func() {
				h.NoError(sandbox.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, ""))
				return func() { h.NoError(unix.Unmount("/sys/fs/cgroup", 0)) }
			}},
			{"a broken containerd config", `(?s)fail containerd: containerd cannot use .* as it is.*warn pod policy: .*cannot be checked`,
				replacing(mainConfig, "[")},
			{"NVIDIA's handler in place of ours", `fail containerd: .* belongs to another runtime => run nvshim install -`,
				replacing(mainConfig, criBase+nvidiasHandler)},
			{"CRI disabled", `fail containerd: .* disables the CRI plugin`,
				replacing(mainConfig, strings.Replace(config, "nri.v1.nri", "grpc.v1.cri", 1))},
			{"a missing runtime_path", `fail containerd: the handler nvidia runs /gone, which is missing`,
				replacing(mainConfig, config+"runtime_path = \"/gone\"\n")},
			{"a config newer than containerd", `warn containerd: .* has changed since it started => run systemctl restart containerd`, func() func() {
				restore := h.replace(mainConfig, config)
				h.NoError(os.Chtimes(mainConfig, time.Time{}, time.Now().Add(time.Minute)))
				return restore
			}},
			{"a stopped containerd", `fail containerd: containerd is not running`, func() func() {
				h.daemon.Kill()
				return func() { h.startContainerd(config) }
			}},
			{"pods in the cgroups of another driver", `warn CRI: kubelet uses the cgroup driver systemd, but containerd will tell it cgroupfs`, func() func() {
				h.NoError(sandbox.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, ""))
				h.NoError(os.Mkdir("/sys/fs/cgroup/kubepods.slice", 0o755))
				return func() { h.NoError(unix.Unmount("/sys/fs/cgroup", 0)) }
			}},
			{"NVIDIA's hook in a handler's base spec", `warn pod policy: .* through the handler hooked.* => run nvshim install --replace-all`, func() func() {
				h.write("/etc/hooked.json", `{"hooks": {"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook"}]}}`)
				return h.replace(mainConfig, config+"["+criV2+".runtimes.hooked]\nruntime_type = \"io.containerd.runc.v2\"\nbase_runtime_spec = \"/etc/hooked.json\"\n")
			}},
			{"two CDI files in one folder", `fail CDI files: .* both describe`,
				replacing("/var/run/cdi/nvidia.json", nvidiasCDIFile)},
			{"CDI files in two folders", `warn CDI files: .* both describe nvidia.com/gpu`,
				replacing("/etc/cdi/nvidia.json", nvidiasCDIFile)},
			{"a CDI file with a missing path", `fail CDI files: .* is stale: /old/550.990.07/1 is gone`,
				replacing(cdiFile, strings.Replace(h.read(cdiFile), views+"/v1", "/old", 1))},
			{"a CDI file with an old major", `fail CDI files: .* nvidia-uvm has the major number 508, not`,
				replacing(cdiFile, strings.ReplaceAll(h.read(cdiFile), "major: 508", "major: 499"))},
			{"a CDI file with an old minor", `fail CDI files: .* the device "0" is gone, or has another`,
				replacing(cdiFile, strings.ReplaceAll(h.read(cdiFile), "/dev/nvidia2", "/dev/nvidia3"))},
			{"a stopped kubelet", `fail device plugin: kubelet does not answer`,
				replacing("/var/lib/kubelet/device-plugins/kubelet.sock", "")},
			{"a stopped plugin", `fail device plugin: no NVIDIA device plugin answers`,
				replacing("/var/lib/kubelet/device-plugins/nvidia-gpu.sock", "left over")},
			{"no healthy device", `fail device plugin: kubelet knows no healthy`,
				replacing(checkpoint, `{"Data": {}}`)},
			{"a damaged checkpoint", `fail pod policy: .* is unreadable`,
				replacing(checkpoint, "{")},
			{"trust in every pod", `warn pod policy: .* because trust_pod_env is set`,
				replacing(settings, "trust_pod_env = true")},
			{"NVIDIA's handler beside ours", `warn pod policy: .* through the handler theirs`,
				replacing(mainConfig, config+strings.ReplaceAll(nvidiasHandler, ".nvidia", ".theirs"))},
			{"trust in a pod's name in any namespace", `warn pod policy: anybody who can create a pod named exporter-\* `,
				replacing(settings, `trusted_pods = ["*/exporter-*"]`)},
			{"trust in namespaces that match a wildcard", `warn pod policy: .* in a namespace that matches team-\? `,
				replacing(settings, `trusted_pods = ["team-?/exporter"]`)},
			{"a kubelet_dir that does not exist", `warn pod policy: .*/var/lib/kublet, which does not exist`,
				replacing(settings, `kubelet_dir = "/var/lib/kublet"`)},
		} {
			h.runCase(c.name, func() {
				mend := c.breakIt()
				defer mend()
				h.Regexp(c.finding, h.diagnose())
			})
		}
		h.Empty(h.diagnose())
		output, _ := shell.Run("setpriv", "--reuid=1000", "nvshim", "doctor")
		h.Contains(output, "need root")
	})
}

func TestWithAMistakeInTheSettingsNoCommandActsOnTheDefaults(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.LoadModule(simgpu.Version))
		h.configure("load_modules = false\nprobe_timout = \"5s\"\n")
		for _, command := range [][]string{{"list"}, {"probe"}, {"install", "--cdi"}} {
			h.Contains(h.nvshimFails(1, command...), `unknown key "probe_timout"`, command)
		}
		broken := h.nvshimFails(3, "doctor")
		h.NotContains(h.read("/proc/devices"), "nvidia-uvm", "a command loaded the module")
		for _, check := range []string{"kernel modules", "GPUs", "device plugin", "pod policy"} {
			h.Regexp("skip +"+check+" +the settings have a mistake", broken)
		}
		h.Regexp("ok +shim", broken)

		h.configure("")
		checks := regexp.MustCompile(`"check": ".*"`)
		mended := h.must("nvshim", "doctor", "--json")
		h.Contains(h.read("/proc/devices"), "nvidia-uvm")
		h.configure("not TOML")
		h.Equal(checks.FindAllString(mended, -1), checks.FindAllString(h.nvshimFails(3, "doctor", "--json"), -1), "every check is still listed")
	})
}

func TestDoctorSaysWhetherTheDevicePluginsPodIsTrusted(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(os.MkdirAll("/var/lib/kubelet/device-plugins", 0o755))
		const trusted = `ok +pod policy .*whoever creates a trusted namespace that does not exist yet gets every GPU`
		const onlyMonitoring = `trusted_namespaces = ["monitoring"]`
		const bundle = "/run/containerd/io.containerd.runtime.v2.task/k8s.io/plugin"
		spec := func(deviceRules string) string {
			return `{"process": {}, "root": {"path": "rootfs"}, "linux": {"resources": {"devices": [` + deviceRules + `]}}, "annotations": {
				"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.container-name": "main", "io.kubernetes.cri.sandbox-uid": "1",
				"io.kubernetes.cri.sandbox-namespace": "gpus", "io.kubernetes.cri.sandbox-name": "nvidia-device-plugin-x7k2p"}}`
		}
		for _, c := range []struct{ name, settings, logFolder, spec, finding string }{
			{name: "a node without the pod is fine", finding: trusted},
			{name: "the defaults trust kube-system", logFolder: "kube-system_nvshim-device-plugin-x7k2p_1/plugin", finding: trusted},
			{name: "another list of namespaces ends that trust", settings: onlyMonitoring, logFolder: "kube-system_nvshim-device-plugin-x7k2p_1/plugin",
				finding: `warn +pod policy .*kube-system/nvshim-device-plugin-x7k2p is not trusted.*\n.*"kube-system/nvshim-device-plugin-\*" to trusted_pods`},
			{name: "a warning does not hide the risk of a missing namespace", settings: onlyMonitoring, logFolder: "kube-system_nvshim-device-plugin-x7k2p_1/plugin",
				finding: `warn +pod policy .*whoever creates a trusted namespace that does not exist yet gets every GPU`},
			{name: "the advised pattern restores it", settings: onlyMonitoring + "\ntrusted_pods = [\"kube-system/nvshim-device-plugin-*\"]",
				logFolder: "kube-system_nvshim-device-plugin-x7k2p_1/plugin", finding: trusted},
			{name: "a Helm release may have any name", logFolder: "gpus_prod-device-plugin-x7k2p_1/plugin", finding: "gpus/prod-device-plugin-x7k2p is not trusted"},
			{name: "the DRA driver needs the same trust", logFolder: "gpus_nvshim-dra-x7k2p_1/driver", finding: "the DRA driver's pod gpus/nvshim-dra-x7k2p is not trusted"},
			{name: "another vendor's plugin needs no trust", logFolder: "net_sriov-device-plugin-x7k2p_1/kube-sriovdp", finding: trusted},
			{name: "a bundle shows the pod if the logs are elsewhere", spec: spec(""), finding: "gpus/nvidia-device-plugin-x7k2p is not trusted"},
			{name: "a privileged pod is trusted anywhere", logFolder: "gpus_nvidia-device-plugin-x7k2p_1/main", spec: spec(`{"allow": true, "access": "rwm"}`), finding: trusted},
		} {
			h.runCase(c.name, func() {
				defer func() { h.NoError(errors.Join(os.RemoveAll("/var/log/pods"), os.RemoveAll(filepath.Dir(bundle)))) }()
				h.configure(c.settings)
				h.NoError(os.MkdirAll("/var/log/pods/"+c.logFolder, 0o755))
				if c.spec != "" {
					h.write(bundle+"/config.json", c.spec)
				}
				output, _ := nvshim("doctor")
				h.Regexp(c.finding, output)
			})
		}
	})
}
