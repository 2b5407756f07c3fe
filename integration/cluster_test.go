//go:build integration && kubernetes

package integration

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// kube is a host with eight GPUs that is a cluster's only node.
type kube struct {
	*host
	kubeClient
	cluster *cluster.Cluster
	runtime cri.RuntimeServiceClient
}

func onCluster(t *testing.T, config hostConfig, test func(k kube)) {
	t.Helper()
	needKubernetes(t, &config.sandbox)
	onHost(t, config, func(h *host) {
		h.needController("memory")
		h.NoError(simgpu.Plug(8))
		h.NoError(cluster.Prepare())
		h.NoError(node.Import(criNamespace, cudaImage, debianRoot, ocispec.ImageConfig{Env: []string{"NVIDIA_VISIBLE_DEVICES=all"}}))
		h.must("ctr", "--namespace", criNamespace, "images", "import", programs.Product+"/device-plugin.tar")
		// User namespaces get a copy of the image, since a tmpfs may lack id-mapped overlays.
		runtime := h.restartWithCRI(criBaseV3 + fmt.Sprintf("[plugins.\"io.containerd.cri.v1.runtime\".cni]\nbin_dirs = [%q]\n", cluster.CNIDir()) +
			"[plugins.\"io.containerd.snapshotter.v1.overlayfs\"]\nslow_chown = true\n" +
			h.read("../contrib/containerd/nvidia.toml") + crunHandler).runtime
		k := kube{host: h, kubeClient: kubeClient{t}, runtime: runtime}
		h.Cleanup(k.logState)
		var err error
		k.cluster, err = cluster.Start()
		h.NoError(err)
		k.kubectl("apply", "--filename=../contrib/kubernetes/runtimeclass.yaml")

		test(k)
		k.cluster.Stop()
		pods, err := runtime.ListPodSandbox(h.ctx, &cri.ListPodSandboxRequest{})
		h.NoError(err)
		for _, pod := range pods.GetItems() {
			h.eventually("a pod is removed", func() bool {
				_, err := runtime.RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.GetId()})
				return err == nil
			})
		}
	})
}

// stopPods ends every pod behind kubelet's back.
func (k kube) stopPods() {
	k.Helper()
	pods, err := k.runtime.ListPodSandbox(k.ctx, &cri.ListPodSandboxRequest{})
	k.NoError(err)
	for _, pod := range pods.GetItems() {
		_, err := k.runtime.StopPodSandbox(k.ctx, &cri.StopPodSandboxRequest{PodSandboxId: pod.GetId()})
		k.NoError(err)
	}
}

func (k kube) logState() {
	if k.Failed() {
		state, _ := shell.Run("sh", "-c", "kubectl get pods,events -A; kubectl logs -n kube-system daemonset/nvshim-device-plugin; tail -n 15 "+cluster.LogDir+"/kubelet")
		k.Log(state)
	}
}

func (k kube) awaitAllocatable(resource string, count int) {
	k.Helper()
	k.await(fmt.Sprintf(`"nvidia.com/%s":"%d"`, resource, count), "get", "node", cluster.Node, "--output=jsonpath={.status.allocatable}")
}

func (k kube) create(pods ...pod) {
	k.Helper()
	var manifest strings.Builder
	for _, p := range pods {
		manifest.WriteString(p.String())
	}
	k.apply(manifest.String())
}

// checkEnforcement must hold under any plugin that offers the eight GPUs.
func (k kube) checkEnforcement() {
	k.NoError(simgpu.MakeNode("/dev/gdrdrv", 504, 0, 0, 0o666))
	const sidecar = "restartPolicy: Always, " + setsAll
	k.create(
		pod{name: "no-limit"},
		pod{name: "no-limit-sys-admin", container: setsAll + "securityContext: {capabilities: {add: [SYS_ADMIN]}},"},
		pod{name: "no-limit-userns", container: setsAll, spec: "hostUsers: false,"},
		pod{name: "greedy", limits: oneGPU, container: setsAll + "securityContext: {capabilities: {add: [SYS_ADMIN]}},"},
		pod{name: "userns", limits: oneGPU, container: setsAll, spec: "hostUsers: false,"},
		pod{name: "several", limits: oneGPU, container: setsAll, spec: fmt.Sprintf("initContainers: [%s, %s, %s, %s],",
			containerSpec("init", oneGPU, "true", setsAll), containerSpec("bare-init", "", "true", setsAll),
			containerSpec("sidecar", oneGPU, "", sidecar), containerSpec("bare-sidecar", "", "", sidecar))},
		pod{name: "restarted", limits: oneGPU, container: setsAll, script: "trap exit TERM; sleep 1000 & wait"},
		pod{name: "privileged", container: "securityContext: {privileged: true}, env: [{name: NVIDIA_VISIBLE_DEVICES, value: '0'}],"},
		pod{name: "trusted", namespace: "kube-system"})

	for _, args := range [][]string{{"no-limit"}, {"no-limit-sys-admin"}, {"no-limit-userns"}, {"several", "bare-init"}, {"several", "bare-sidecar"}} {
		k.Empty(k.reportOf(args...), args)
	}
	k.eventuallyLogged("giving no GPU to a pod's container that has no allocation, whatever NVIDIA_VISIBLE_DEVICES says: request it as a resource, or see the trusted_pods, trusted_namespaces and trust_pod_env settings")
	k.Regexp(`^\d driver$`, k.reportOf("several", "init"))
	var held []string
	for _, args := range [][]string{{"greedy"}, {"userns"}, {"several", "main"}, {"several", "sidecar"}, {"restarted"}} {
		own := k.reportOf(args...)
		k.Regexp(`^\d driver$`, own, args)
		k.NotContains(held, own)
		held = append(held, own)
	}
	k.Equal("/dev/gdrdrv: absent\n506:1: denied (EPERM)\n", k.kubectl("exec", "greedy", "--", "sh", "-c", "check open /dev/gdrdrv; check mknod 506:1"))
	k.Contains(k.reportOf("privileged"), "driver")
	k.Equal("0 1 2 3 4 5 6 7 driver", k.reportOf("--namespace=kube-system", "trusted"))
	for _, pid := range pidsOf("check pause") {
		k.NotContains(k.read(fmt.Sprintf("/proc/%d/mountinfo", pid)), "nvidia")
	}

	k.NoError(k.cluster.StartKubelet())
	k.create(pod{name: "after-restart-bare"})
	k.Empty(k.reportOf("after-restart-bare"))
	// The exec may die with its container.
	_, _ = cluster.Kubectl("", "exec", "restarted", "--", "sh", "-c", "kill 1")
	k.await("^1true$", "get", "pod", "restarted", "--output=jsonpath={.status.containerStatuses[0].restartCount}{.status.containerStatuses[0].started}")
	k.Equal(held[len(held)-1], k.reportOf("restarted"))
	k.awaitAllocatable("gpu", 8)
	k.kubectl("delete", "pod", "--namespace=kube-system", "trusted", "--wait=false")
	k.deletePods()
}

func TestClusterWithTheDaemonSet(t *testing.T) {
	onCluster(t, hostConfig{}, func(k kube) {
		render := func(values ...string) string {
			return k.must("helm", append([]string{"template", "nvshim", "../contrib/helm/nvshim-device-plugin", "--namespace=kube-system", "--set=runtimeClass.create=false"}, values...)...)
		}
		manifest := k.read("../contrib/kubernetes/device-plugin.yaml")
		k.Equal(strings.Fields(regexp.MustCompile(`(?m)^# Source.*`).ReplaceAllString(render(), "")), strings.Fields(manifest), "run make manifests")
		k.apply(manifest)
		k.awaitAllocatable("gpu", 8)
		k.await("^1$", "get", "daemonset", "--namespace=kube-system", "nvshim-device-plugin", "--output=jsonpath={.status.numberReady}")
		k.Contains(k.read("/etc/kubernetes/node-feature-discovery/features.d/gfd"), "nvidia.com/gpu.count=8\n")

		// The sample's own image would need a registry, and a GPU that computes.
		k.apply(regexp.MustCompile(`image: .*`).ReplaceAllString(k.read("../contrib/kubernetes/vector-add.yaml"), "image: "+cudaImage+"\n      command: [nvidia-smi]"))
		k.await("Succeeded", "get", "pod", "vector-add", "--output=jsonpath={.status.phase}")
		k.Equal(1, strings.Count(k.kubectl("logs", "vector-add"), "UUID"))

		var held []string
		for i := range 9 {
			k.create(pod{name: fmt.Sprint("pod", i), limits: oneGPU})
		}
		for i := range 8 {
			held = append(held, strings.TrimSuffix(k.reportOf(fmt.Sprint("pod", i)), " driver"))
		}
		k.ElementsMatch(strings.Fields("0 1 2 3 4 5 6 7"), held)
		k.await("Pending.*Insufficient nvidia.com/gpu", "get", "pod", "pod8", "--output=jsonpath={.status.phase}{.status.conditions}")
		k.deletePods()

		k.checkEnforcement()

		k.NoError(simgpu.Partition(0, slice4g, slice2g))
		k.apply(render("--set=metrics.expose=true,args={--probe-interval=1s},config.flags.migStrategy=mixed",
			`--set-json=config.sharing.timeSlicing={"renameByDefault":true,"resources":[{"name":"gpu","replicas":3,"devices":[7]}]}`))
		k.awaitAllocatable("gpu", 6)
		k.awaitAllocatable("gpu.shared", 3)
		const capabilities = "echo /dev/nvidia-caps/*"
		k.create(pod{name: "old", limits: "nvidia.com/mig-2g.4gb: 1", script: "trap exit TERM; sleep 1000 & wait"})
		k.Equal("2 driver", k.reportOf("old"))
		k.create(pod{name: "big", limits: "nvidia.com/mig-4g.8gb: 1"}, pod{name: "share1", limits: "nvidia.com/gpu.shared: 1"}, pod{name: "share2", limits: "nvidia.com/gpu.shared: 1"})
		k.Equal([]string{"2 driver", "5 driver", "5 driver"}, []string{k.reportOf("big"), k.reportOf("share1"), k.reportOf("share2")})
		k.NoError(simgpu.Partition(0, slice4g, slice1g, other1g))
		k.awaitAllocatable("mig-1g.2gb", 2)
		k.awaitAllocatable("mig-2g.4gb", 0)
		k.create(pod{name: "small", limits: "nvidia.com/mig-1g.2gb: 2"})
		k.Equal("2 driver", k.reportOf("small"))
		k.Equal(4, strings.Count(k.kubectl("exec", "small", "--", "sh", "-c", capabilities), "/nvidia-cap")/2)
		k.Equal("/dev/nvidia-caps/nvidia-cap282 /dev/nvidia-caps/nvidia-cap283\n", k.kubectl("exec", "big", "--", "sh", "-c", capabilities))
		// Its nodes are now those of a slice of the pod named small.
		_, _ = cluster.Kubectl("", "exec", "old", "--", "sh", "-c", "kill 1")
		k.await(slice2g.UUID+".* is no longer a usable device", "get", "pod", "old", "--output=jsonpath={.status}")

		plugin := k.kubectl("get", "pods", "--namespace=kube-system", "--selector=app.kubernetes.io/name=nvshim-device-plugin", "--output=jsonpath={.items[0].status.podIP}")
		_, metrics := httpGet("http://" + plugin + ":9435/metrics")
		k.Contains(metrics, `nvshim_gpu_allocated{container="main",device="`+slice4g.UUID+`",namespace="default",pod="big",resource="nvidia.com/mig-4g.8gb"`)

		k.NoError(simgpu.LostGPU.Set(3))
		k.awaitAllocatable("gpu", 5)
		k.kubectl("delete", "pods", "--namespace=kube-system", "--selector=app.kubernetes.io/name=nvshim-device-plugin")
		k.await("is still out until it passes a probe(.|\n)*registered nvidia.com/mig-4g", "logs", "--namespace=kube-system", "daemonset/nvshim-device-plugin")
		k.awaitAllocatable("gpu", 5)
		k.create(pod{name: "rest", limits: "nvidia.com/gpu: 5"})
		k.Equal("0 3 4 6 7 driver", k.reportOf("rest"))
		k.NoError(simgpu.LostGPU.Clear())
		k.awaitAllocatable("gpu", 6)
	})
}

func TestClusterWithAPluginOnTheHost(t *testing.T) {
	onCluster(t, hostConfig{}, func(k kube) {
		// This makes it answer as NVIDIA's plugin does by default.
		plugin := k.startPlugin("--pass-device-specs=false")
		k.awaitAllocatable("gpu", 8)
		k.checkEnforcement()

		for i, flags := range [][]string{
			{"--device-list-strategy=volume-mounts", "--pass-device-specs=false", "--device-id-strategy=index", "--gdrcopy-enabled"},
			{"--device-list-strategy=envvar,cdi-cri", "--gdrcopy-enabled"},
			{"--device-list-strategy=cdi-annotations"},
		} {
			plugin.stop()
			plugin = k.startPlugin(flags...)
			plugin.awaitReady()
			k.awaitAllocatable("gpu", 8)
			name := fmt.Sprint("strategy", i)
			k.create(pod{name: name, limits: "nvidia.com/gpu: 2", container: setsAll})
			k.Contains([]string{"0 2 driver", "1 3 driver", "4 5 driver", "6 7 driver"}, k.reportOf(name), flags)
		}
		for _, name := range []string{"strategy0", "strategy1"} {
			k.Equal("/dev/gdrdrv: allowed\n", k.kubectl("exec", name, "--", "check", "open", "/dev/gdrdrv"), name)
		}
		k.Contains(k.must("nvshim", "ps"), "default/strategy2/main")
		k.Regexp(`ok +device plugin +8 nvidia.com/gpu\nok +pod policy`, k.must("nvshim", "doctor"))
		plugin.stop()

		k.configure("trust_pod_env = true")
		k.create(pod{name: "trusting"})
		k.Equal("0 1 2 3 4 5 6 7 driver", k.reportOf("trusting"))
		k.configure("kubelet_dir = \"/tmp/damaged\"")
		k.write("/tmp/damaged/kubelet_internal_checkpoint", `{"Data":`)
		k.create(pod{name: "unreadable", spec: "restartPolicy: Never,"})
		k.await("cannot tell which GPUs kubelet allocated", "get", "pod", "unreadable", "--output=jsonpath={.status}")
	})
}
