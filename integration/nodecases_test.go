//go:build integration && node

package integration

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/guest"
	"nvshim/integration/internal/simgpu"
)

// nodeCases run both without and with SELinux.
var nodeCases = []nodeCase{
	{"each pod gets only its own GPU", podsAreIsolated},
	{"a pod keeps its GPU through daemon-reload", gpuSurvivesDaemonReload},
	{"a pod keeps its GPU through a CPU update", gpuSurvivesResize},
	{"an OOM kill is reported", oomKillIsReported},
	{"statistics reach kubelet", statisticsReachKubelet},
	{"a pod outlives a restart of containerd", podOutlivesContainerd},
	{"kubelet keeps the systemd cgroup driver", kubeletKeepsSystemd},
	{"the plugin's pod shares its files with the node", pluginPodSharesFiles},
	{"doctor finds nothing wrong", doctorIsContent},
	{"the CDI unit keeps its file current", cdiUnitKeepsFileCurrent},
	{"the plugin unit can replace the DaemonSet", pluginUnitOffersGPUs},
	{"a package upgrade disturbs no pod", upgradeDisturbsNoPod},
	{"the package stays while pods need it", packageStaysUnderPods},
	{"everything is back after a reboot", everythingSurvivesReboot},
}

func TestNodeWithoutSELinux(t *testing.T) {
	onEmulatedNode(t, false, slices.Concat(nodeCases, []nodeCase{
		{"a pod in a user namespace reaches its GPU", userNamespaceReachesGPU},
		{"replacing the only handler keeps the cgroup driver", replacingOnlyHandlerKeepsSystemd},
	}))
}

const (
	cdiUnit    = "nvshim-cdi.service"
	pluginUnit = "nvshim-device-plugin.service"
	// unitsCDIFile is the file that cdiUnit writes.
	unitsCDIFile = "/var/run/cdi/nvshim.yaml"
)

// scopeOf returns the unit that runc has made for a pod's container.
func (n emulatedNode) scopeOf(name string) string {
	return "cri-containerd-" + n.containerID(name) + ".scope"
}

func podsAreIsolated(n emulatedNode) {
	n.apply(pod{name: "no-limit", container: setsAll}.String())
	first := n.startGPUPod(pod{name: "greedy", container: setsAll})
	second := n.startGPUPod(pod{name: "plain"})
	n.NotEqual(first, second)
	n.Empty(n.reportOf("no-limit"))

	gpus := simgpu.GPUs()
	own := gpus[slices.IndexFunc(gpus, func(gpu simgpu.GPU) bool { return gpu.Node() == "/dev/nvidia"+first[:1] })]
	listing := n.exec("greedy", "nvidia-smi")
	n.Contains(listing, own.UUID)
	n.Equal(1, strings.Count(listing, "UUID"), listing)
	n.Contains(n.exec("greedy", "check load libcuda.so.1; cat /proc/driver/nvidia/params"), "ModifyDeviceFiles: 0")
	n.Contains(n.sh("nvshim ps"), "default/greedy/main")

	// Debian's policy lets no container create a node, so the node is created from outside. That
	// leaves the decision to the device cgroup.
	n.sh(fmt.Sprintf("cd /proc/$(head -n 1 /sys/fs/cgroup$(systemctl show --value --property=ControlGroup %s)/cgroup.procs)/root/dev; mknod --mode=666 other c 195 %s",
		n.scopeOf("greedy"), second[:1]))
	n.Equal("/dev/other: denied (EPERM)", n.exec("greedy", "check open /dev/other"))
}

func userNamespaceReachesGPU(n emulatedNode) {
	granted := n.startGPUPod(pod{name: "userns", spec: "hostUsers: false,", container: setsAll})
	n.sh("systemctl daemon-reload")
	n.Equal(granted, n.exec("userns", report))
}

// On a reload, systemd replaces a container's device filter by one that it derives from the
// scope's DeviceAllow list.
func gpuSurvivesDaemonReload(n emulatedNode) {
	granted := n.startGPUPod(pod{name: "reloaded"})
	n.sh("systemctl daemon-reload")
	allowed := n.sh("systemctl show --property=DeviceAllow " + n.scopeOf("reloaded"))
	n.Equal([]string{"/dev/char/195:" + granted[:1] + " "}, regexp.MustCompile(`/dev/char/195:\d `).FindAllString(allowed, -1))
	n.Equal(granted, n.exec("reloaded", report))
	n.Equal("/dev/nvidia-uvm: allowed", n.exec("reloaded", "check open /dev/nvidia-uvm"))
}

func gpuSurvivesResize(n emulatedNode) {
	granted := n.startGPUPod(pod{name: "resized", limits: "cpu: 500m"})
	id := n.containerID("resized")
	n.Equal("50000 100000", n.exec("resized", "cat /sys/fs/cgroup/cpu.max"))
	n.kubectl("patch", "pod", "resized", "--subresource=resize", `--patch={"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": "800m"}}}]}}`)
	n.await("^80000 100000\n", "exec", "resized", "--", "cat", "/sys/fs/cgroup/cpu.max")
	n.Equal(granted, n.exec("resized", report))

	// The new limit lasts through a reload only if the update went through systemd.
	n.sh("systemctl daemon-reload")
	n.Equal("80000 100000\n"+granted, n.exec("resized", "cat /sys/fs/cgroup/cpu.max; "+report))
	n.Equal(id, n.containerID("resized"))
}

// systemd removes a scope's cgroup as soon as it is empty, and with it the record of the kill.
func oomKillIsReported(n emulatedNode) {
	n.startGPUPod(pod{name: "hungry", limits: "memory: 64Mi", spec: "restartPolicy: Never,", script: "exec check allocate 256"})
	const terminated = "{.status.containerStatuses[0].state.terminated"
	n.Equal("137 OOMKilled", n.await(`^\d`, "get", "pod", "hungry", "--output=jsonpath="+terminated+".exitCode} "+terminated+".reason}"))

	// The pod's cgroup counts the first container's kill, which must not be taken for the second's.
	n.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: neighbours}, spec: {runtimeClassName: nvidia, restartPolicy: Never, containers: [%s, %s]}}`,
		containerSpec("a", "memory: 64Mi", "sleep 10; exec check allocate 256", ""), containerSpec("b", "", "sleep 25; exit 137", "")))
	n.Equal("OOMKilled Error", n.await(`\w \w`, "get", "pod", "neighbours", "--output=jsonpath={.status.containerStatuses[*].state.terminated.reason}"))
}

func statisticsReachKubelet(n emulatedNode) {
	// The files in /dev/shm count as the container's memory.
	const held = 32 << 20
	n.startGPUPod(pod{name: "measured", limits: "memory: 128Mi", script: fmt.Sprintf("head -c %d /dev/zero >/dev/shm/held; exec sleep infinity", held)})
	n.eventually("kubelet's summary has the container's usage", func() error {
		var summary struct {
			Pods []struct {
				PodRef     struct{ Name string }
				Containers []struct {
					CPU    struct{ UsageCoreNanoSeconds uint64 }
					Memory struct{ WorkingSetBytes uint64 }
				}
			}
		}
		text := n.await("", "get", "--raw=/api/v1/nodes/"+cluster.Node+"/proxy/stats/summary")
		n.NoError(json.Unmarshal([]byte(text), &summary))
		for _, p := range summary.Pods {
			if p.PodRef.Name == "measured" && len(p.Containers) == 1 && p.Containers[0].CPU.UsageCoreNanoSeconds > 0 && p.Containers[0].Memory.WorkingSetBytes >= held {
				return nil
			}
		}
		return fmt.Errorf("it has %+v", summary)
	})
	// kubelet can also read the cgroup itself, but these figures come only from the shim.
	metrics := n.sh("ctr --namespace k8s.io tasks metrics " + n.containerID("measured"))
	n.Regexp(`cpu.usage_usec +[1-9]`, metrics)
	n.Regexp(fmt.Sprintf(`memory.usage_limit +%d\b`, 128<<20), metrics)
}

func podOutlivesContainerd(n emulatedNode) {
	granted := n.startGPUPod(pod{name: "before", spec: "restartPolicy: Never,", script: "until test -e /tmp/done; do sleep 1; done; exit 7"})
	n.sh("systemctl restart containerd")
	n.Equal(granted, n.exec("before", report))
	n.NotEqual(granted, n.startGPUPod(pod{name: "after"}))
	// The exec may die with its container.
	_, _ = cluster.Kubectl("", "exec", "before", "--", "sh", "-c", ": >/tmp/done")
	n.Equal("7", n.await(`^\d`, "get", "pod", "before", "--output=jsonpath={.status.containerStatuses[0].state.terminated.exitCode}"))
}

// restartKubelet returns the cgroup driver that containerd has told the new kubelet to use.
func (n emulatedNode) restartKubelet() string {
	n.Helper()
	n.sh("systemctl restart kubelet")
	const answer = `journalctl --invocation=0 --unit=kubelet | grep 'received from the CRI runtime' | grep --only-matching 'cgroupDriver=.*'`
	n.awaitSuccess(answer)
	// kubelet empties this folder when it starts, and the plugin then registers again.
	n.awaitSuccess("journalctl --invocation=0 --unit=kubelet | grep 'Got registration request'")
	n.awaitPlugin()
	return n.sh(answer)
}

// kubelet asks containerd for the cgroup driver only when it starts.
func kubeletKeepsSystemd(n emulatedNode) {
	n.Equal(`cgroupDriver="systemd"`, n.restartKubelet())
	n.startGPUPod(pod{name: "scoped"})
	n.Regexp(`^/kubepods.slice/kubepods-besteffort.slice/`, n.sh("systemctl show --value --property=ControlGroup "+n.scopeOf("scoped")))
}

// On EKS, NVIDIA's handler is the only one, so its options are what containerd tells kubelet.
func replacingOnlyHandlerKeepsSystemd(n emulatedNode) {
	const (
		config  = "/etc/containerd/config.toml"
		toolkit = "/usr/bin/nvidia-container-runtime"
	)
	// The plugin's pod names the handler, and each config here has one of that name.
	n.sh("nvshim uninstall --force; cp " + config + " /root/config.toml; ln -s runc " + toolkit)
	defer n.sh("nvshim uninstall --force; cp /root/config.toml " + config + "; rm " + toolkit + "; nvshim install --restart")
	n.sh(`sed -i 's/runtimes.runc/runtimes.nvidia/' ` + config + `; cat >>` + config + ` <<END
BinaryName = "` + toolkit + `"

[plugins."io.containerd.cri.v1.runtime".containerd]
default_runtime_name = "nvidia"
END
systemctl restart containerd`)

	n.sh("nvshim install --replace --restart")
	kubeletKeepsSystemd(n)
}

func pluginPodSharesFiles(n emulatedNode) {
	n.Contains(n.sh("cat /etc/kubernetes/node-feature-discovery/features.d/gfd"), "nvidia.com/gpu.count=8\n")

	// This line raises Xid 119 on GPU 3, as simgpu.RaiseXid does in a sandbox.
	n.sh("echo 3 119 -1 >>/proc/driver/simgpu/xids")
	n.awaitGPUs(7)
	n.awaitSuccess("grep " + simgpu.GPUs()[3].UUID + " /var/lib/containerd-shim-nvidia/plugin/health.json")
	n.sh("nvshim health clear 3")
	n.awaitGPUs(8)
}

func doctorIsContent(n emulatedNode) {
	findings := n.sh("nvshim doctor")
	n.NotRegexp(`(?mi)^(warn|fail)`, findings)
	n.Regexp(`ok +containerd`, findings)
	n.Regexp(`ok +device plugin +8 nvidia.com/gpu`, findings)
}

func cdiUnitKeepsFileCurrent(n emulatedNode) {
	n.sh("rm -f " + unitsCDIFile + "; systemctl start " + cdiUnit)
	defer n.sh("systemctl stop " + cdiUnit + "; rm " + unitsCDIFile)
	gpu := simgpu.GPUs()[1]
	// ctr applies no SELinux label, so the plugin's case covers CDI in a confined container.
	listing := n.sh("ctr --namespace k8s.io run --rm --device nvidia.com/gpu=1 " + cudaImage + " cdi nvidia-smi")
	n.Contains(listing, gpu.UUID)
	n.Equal(1, strings.Count(listing, "UUID"), listing)

	n.sh("rm " + unitsCDIFile)
	n.awaitSuccess("grep " + gpu.UUID + " " + unitsCDIFile)
}

// withPluginUnit runs work while the plugin runs as a unit, and not as a DaemonSet.
func (n emulatedNode) withPluginUnit(work func()) {
	n.kubectl("delete", "daemonset", "--namespace=kube-system", "nvshim-device-plugin", "--cascade=foreground")
	n.awaitGPUs(0)
	defer n.deployPlugin()
	n.sh("systemctl enable --now " + pluginUnit)
	defer n.sh("systemctl disable --now " + pluginUnit)
	n.awaitGPUs(8)
	work()
}

func pluginUnitOffersGPUs(n emulatedNode) {
	const flags = "/etc/containerd-shim-nvidia/device-plugin.env"
	n.sh("mkdir -p $(dirname " + flags + "); echo DEVICE_LIST_STRATEGY=cdi-cri >" + flags)
	defer n.sh("rm " + flags)
	n.withPluginUnit(func() {
		n.startGPUPod(pod{name: "served"})
		n.Contains(n.sh("nvshim explain default/served"), "left untouched", "the GPU came through CDI")
		n.Regexp(`ok +device plugin +8 nvidia.com/gpu`, n.sh("nvshim doctor"))
	})
}

func upgradeDisturbsNoPod(n emulatedNode) {
	granted := n.startGPUPod(pod{name: "before"})
	id, containerd := n.containerID("before"), n.mainPID("containerd")
	n.sh("systemctl start " + cdiUnit)
	defer n.sh("systemctl stop " + cdiUnit + "; rm " + unitsCDIFile)

	n.sh("dpkg --install " + guest.Files + "/packages-next/*.deb")
	n.Contains(n.sh("/proc/"+n.mainPID(cdiUnit)+"/exe --version"), "999.0.0", "the running unit is restarted")
	n.Equal("inactive", n.sh("systemctl show --value --property=ActiveState "+pluginUnit))
	n.Equal(containerd, n.mainPID("containerd"))
	n.Equal(granted, n.exec("before", report))
	n.Equal(id, n.containerID("before"))
	n.NotEqual(granted, n.startGPUPod(pod{name: "after"}))
}

func packageStaysUnderPods(n emulatedNode) {
	granted := n.startGPUPod(pod{name: "holder"})
	id := n.containerID("holder")

	refusal := n.sh("dpkg --remove containerd-shim-nvidia 2>&1 || echo refused")
	n.Regexp(`(?s)pod default/holder .*pod kube-system/nvshim-device-plugin-.*Drain the node.*\nrefused$`, refusal)
	n.sh("systemctl restart containerd")
	n.Equal(granted, n.exec("holder", report))
	n.Equal(id, n.containerID("holder"))
}

func everythingSurvivesReboot(n emulatedNode) {
	// kubelet fails a pod for good if it sees the pod before the plugin has registered, so the
	// workload needs a controller that replaces it.
	n.apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: service}, spec: {selector: {matchLabels: {app: service}},
  template: {metadata: {labels: {app: service}}, spec: {runtimeClassName: nvidia, terminationGracePeriodSeconds: 1, containers: [%s]}}}}`,
		containerSpec("main", oneGPU, "exec sleep infinity", setsAll)))
	awaitService := func() {
		n.eventually("the service has a GPU", func() error {
			name := n.await(".", "get", "pods", "--field-selector=status.phase=Running", "--output=jsonpath={.items[0].metadata.name}")
			granted, err := cluster.Kubectl("", "exec", name, "--", "sh", "-c", report)
			if err == nil {
				n.Regexp(`^\d driver\n$`, granted)
			}
			return err
		})
	}
	awaitService()
	n.sh("systemctl enable " + cdiUnit)
	defer n.sh("systemctl disable --now " + cdiUnit + "; rm -f " + unitsCDIFile)

	boot := n.sh("cat /proc/sys/kernel/random/boot_id")
	// The reboot may end the connection before the command has returned.
	_, _ = guest.Run("systemctl reboot")
	n.awaitBoot(boot)
	n.sh("test -s " + unitsCDIFile + "; test " + unitsCDIFile + " -ot /run/containerd/containerd.sock")
	awaitService()
	n.awaitPlugin()
	n.startGPUPod(pod{name: "new"})
	doctorIsContent(n)
}
