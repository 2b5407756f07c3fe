//go:build integration && kubernetes

package integration

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/fleet"
)

const (
	chart = "../contrib/helm/nvshim"
	// chartNamespace is none of those that the settings trust by default.
	chartNamespace = "gpus"
	inChart        = "--namespace=" + chartNamespace
	hostNvshim     = "/opt/nvshim/bin/nvshim"
)

// onChartFleet runs test on a cluster of the given nodes, which have the product's image and nothing else of it.
func onChartFleet(t *testing.T, kinds map[string]fleet.Kind, test func(f fleetBed, nodes map[string]*fleet.Node), gates ...cluster.Gate) {
	t.Helper()
	onFleet(t, func(f fleetBed) {
		f.importImages(programs.Product + "/nvshim.tar")
		test(f, f.addNodes(kinds))
	}, gates...)
}

// onDRAFleet is onChartFleet with the feature gates on that the DRA driver can use.
func onDRAFleet(t *testing.T, kinds map[string]fleet.Kind, test func(f fleetBed, nodes map[string]*fleet.Node)) {
	t.Helper()
	onChartFleet(t, kinds, test, cluster.DRAGates()...)
}

func (f fleetBed) mustHelm(args ...string) string {
	f.Helper()
	output, err := f.helm(append(args, inChart)...)
	f.NoError(err)
	return output
}

func (f fleetBed) installChart(values ...string) string {
	f.Helper()
	return f.mustHelm(append([]string{"install", "nvshim", chart, "--create-namespace"}, values...)...)
}

func (f fleetBed) upgradeChart(values ...string) {
	f.Helper()
	f.mustHelm(append([]string{"upgrade", "nvshim", chart, "--reuse-values"}, values...)...)
}

// awaitRollout returns when all pods of both DaemonSets are current and ready.
func (f fleetBed) awaitRollout() {
	f.Helper()
	f.kubectl("rollout", "status", inChart, "daemonset/nvshim-installer", "--timeout=2m")
	f.kubectl("rollout", "status", inChart, "daemonset", "--selector=app.kubernetes.io/part-of=nvshim", "--timeout=2m")
}

// awaitCondition matches "STATUS REASON: MESSAGE".
func (f fleetBed) awaitCondition(node, condition, pattern string) {
	f.Helper()
	f.await(pattern, "get", "node", node, fmt.Sprintf(`--output=jsonpath={range .status.conditions[?(@.type==%q)]}{.status} {.reason}: {.message}{end}`, condition))
}

func (f fleetBed) awaitOffer(node string, count int) {
	f.Helper()
	f.await(fmt.Sprintf(`"nvidia.com/gpu":"%d"`, count), "get", "node", node, "--output=jsonpath={.status.allocatable}")
}

// podOn returns the name of a DaemonSet's pod on a node.
func (f fleetBed) podOn(node, daemonSet string) string {
	f.Helper()
	return f.await(`^\S+$`, "get", "pods", inChart, "--selector=app.kubernetes.io/name="+daemonSet, "--field-selector=spec.nodeName="+node, "--output=jsonpath={.items[*].metadata.name}")
}

// unmodifiedPod is a pod as a third party writes it, with no RuntimeClass. It runs on the node named gpu.
func unmodifiedPod(p pod) string {
	p.spec += "nodeSelector: {kubernetes.io/hostname: gpu},"
	return strings.Replace(p.String(), "runtimeClassName: nvidia,", "", 1)
}

// configsOf lists the checksum of every file on a node that the installer has any reason to touch.
func (f fleetBed) configsOf(n *fleet.Node) string {
	f.Helper()
	return f.must(n, "sh", "-c", `for path in /etc/containerd* /etc/systemd/system /opt/nvshim /var/lib/containerd-shim-nvidia /run/cdi/nvshim.yaml; do
		if [ -e $path ]; then find $path \( -type f -exec sha256sum {} + \) -o \( -type l -o -name '*nvshim*' -o -name '*nvidia*' \) -print; fi
	done | sort`)
}

// containerdOf returns the daemon's process id, which is 0 while it is down. It asks systemd, because
// the installer runs the same program to check a config.
func (f fleetBed) containerdOf(n *fleet.Node) string {
	f.Helper()
	return strings.TrimSpace(f.must(n, "systemctl", "show", "--value", "--property=MainPID", "containerd"))
}

// awaitTraceless waits until a node's files are as they were, and its Node has nothing of ours.
func (f fleetBed) awaitTraceless(n *fleet.Node, configs string) {
	f.Helper()
	for deadline := time.Now().Add(2 * patience); f.configsOf(n) != configs && time.Now().Before(deadline); {
		time.Sleep(500 * time.Millisecond)
	}
	f.Equal(configs, f.configsOf(n))
	f.NotRegexp(`nvshim/(ready|labels|removal)|nvidia\.com/(gpu\.(count|product)|cuda)|NvshimReady|GPUsHealthy`,
		f.kubectl("get", "node", n.Name, "--output=jsonpath={.metadata.labels}{.metadata.annotations}{.status.conditions}"))
}

func TestFleetInstallsUpgradesRollsBackAndUninstalls(t *testing.T) {
	onChartFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs, "cpu": fleet.WithoutGPUs}, func(f fleetBed, nodes map[string]*fleet.Node) {
		gpu, cpu := nodes["gpu"], nodes["cpu"]
		before := map[*fleet.Node]string{gpu: f.configsOf(gpu), cpu: f.configsOf(cpu)}
		cpusContainerd := f.containerdOf(cpu)

		f.Contains(f.installChart("--wait"), "kubectl debug node/NODE")
		f.apply(unmodifiedPod(pod{name: "trainer", limits: oneGPU}))
		f.Regexp(`^\d driver$`, f.reportOf("trainer"))
		f.Equal("gpu", f.kubectl("get", "nodes", "--selector=nvshim/ready=true", "--output=jsonpath={.items[*].metadata.name}"))
		f.Equal(before[cpu], f.configsOf(cpu))
		// The chart trusts its own pod, and neither its namespace nor kube-system.
		f.apply(unmodifiedPod(pod{name: "neighbour", namespace: chartNamespace}) + unmodifiedPod(pod{name: "system", namespace: "kube-system"}))
		f.Empty(f.reportOf(inChart, "neighbour"))
		f.Empty(f.reportOf("--namespace=kube-system", "system"))
		f.kubectl("delete", "pod", inChart, "neighbour")

		// A node joins later, and its driver comes later still.
		late := f.addNode("late", fleet.WithoutDriver)
		f.awaitCondition("late", "NvshimReady", "^False WaitingForDriver: ")
		f.NotContains(f.kubectl("get", "node", "late", "--show-labels"), "nvshim/ready")
		f.NoError(late.LoadDriver())
		f.awaitOffer("late", 4)
		before[late] = before[gpu]

		daemons, workloads := f.containerdOf(gpu), gpu.Pids("sleep 1000")
		f.Len(workloads, 2)
		released := f.must(gpu, hostNvshim, "--version")
		f.importImages(programs.Product + "/next/nvshim.tar")
		f.upgradeChart("--set=image.tag=next,settings.cuda_compat=false")
		f.awaitRollout()
		for _, n := range []*fleet.Node{gpu, late} {
			f.Contains(f.must(n, hostNvshim, "--version"), "999.0.0")
			f.Contains(f.must(n, "cat", hostSettings), "cuda_compat = false")
		}
		f.mustHelm("rollback", "nvshim")
		f.awaitRollout()
		f.Equal(released, f.must(gpu, hostNvshim, "--version"))
		f.NotContains(f.must(gpu, "cat", hostSettings), "cuda_compat")
		f.Equal(daemons, f.containerdOf(gpu))
		f.Equal(workloads, gpu.Pids("sleep 1000"))
		f.checkIdle(gpu)

		// Helm quotes the job's output.
		output, err := f.helm("uninstall", "nvshim", inChart)
		f.Error(err)
		f.Contains(output, `gpu: in use by default/trainer\n`)
		f.Contains(output, "drain")
		f.Equal(daemons, f.containerdOf(gpu))
		f.Contains(f.kubectl("exec", "trainer", "--", "nvidia-smi"), "UUID")
		f.awaitOffer("late", 4)

		// The pod in kube-system has no GPU, but runs under our shim, so the programs stay for it.
		f.deletePods()
		f.mustHelm("uninstall", "nvshim")
		f.NotContains(f.must(gpu, "containerd", "config", "dump"), "nvidia")
		f.awaitTraceless(late, before[late])
		f.FileExists(gpu.Path(hostNvshim))
		f.must(gpu, "systemctl", "restart", "containerd")
		f.await("^alive\n$", "exec", "--namespace=kube-system", "system", "--", "sh", "-c", "echo alive")
		f.Subset(workloads, gpu.Pids("sleep 1000"))
		f.must(gpu, "pkill", "-KILL", "-f", "^sleep 1000")
		f.await("^1true$", "get", "pod", "--namespace=kube-system", "system", "--output=jsonpath={.status.containerStatuses[0].restartCount}{.status.containerStatuses[0].ready}")
		f.kubectl("delete", "pod", "--namespace=kube-system", "system")
		for n, configs := range before {
			f.awaitTraceless(n, configs)
		}
		f.Equal(cpusContainerd, f.containerdOf(cpu))
		f.await("^$", "get", "all,configmaps,runtimeclasses,clusterroles", inChart, "--field-selector=metadata.name=nvshim-removal", "--output=name")
		f.apply(unmodifiedPod(pod{name: "afterwards"}))
		f.Empty(f.reportOf("afterwards"))
	})
}

// checkIdle checks that the installers make no request while nothing changes, and what the one on n costs.
func (f fleetBed) checkIdle(n *fleet.Node) {
	f.Helper()
	f.awaitCondition(n.Name, "GPUsHealthy", "^True ")
	f.await("^(True )+$", "get", "nodes", "--selector=nvshim/ready", `--output=jsonpath={range .items[*]}{.status.conditions[?(@.type=="GPUsHealthy")].status} {end}`)
	installer := f.podOn(n.Name, "nvshim-installer")
	address := f.kubectl("get", "pod", inChart, installer, "--output=jsonpath={.status.podIP}")
	requests := f.requestsOf(chartNamespace, "nvshim-installer")
	f.NotEmpty(requests)
	idleSince := time.Now()
	for range 12 {
		_, metrics := httpGet("http://" + address + ":9436/metrics")
		f.Contains(metrics, "\nnvshim_node_ready 1\n")
		time.Sleep(time.Second)
	}
	f.Equal(requests, f.requestsOf(chartNamespace, "nvshim-installer"))
	_, err := cluster.Kubectl("", "exec", inChart, f.podOn(n.Name, "nvshim-device-plugin"), "--", "nvshim", "node", "remove-all", inChart)
	f.ErrorContains(err, "not a pod with a service account's token")

	var used int
	f.eventually("kubelet has measured the idle pod", func() bool { used = f.workingSetOf(n, installer, idleSince); return used > 0 })
	f.Logf("the idle installer's pod uses %d KiB, and its process has %s", used>>10,
		strings.Fields(f.must(n, "sh", "-c", "grep -e VmRSS -e RssAnon /proc/$(pgrep -f '^nvshim node run')/status")))
	f.Less(used, 20<<20)
}

// workingSetOf returns the bytes that `kubectl top` would show for a pod, and by which kubelet evicts.
// It returns 0 while kubelet has no sample from after the given time.
func (f fleetBed) workingSetOf(n *fleet.Node, pod string, after time.Time) int {
	f.Helper()
	var summary struct {
		Pods []struct {
			PodRef struct{ Name string }
			Memory struct {
				Time            time.Time
				WorkingSetBytes int
			}
		}
	}
	f.NoError(json.Unmarshal([]byte(f.kubectl("get", "--raw=/api/v1/nodes/"+n.Name+"/proxy/stats/summary")), &summary))
	for _, p := range summary.Pods {
		if p.PodRef.Name == pod && p.Memory.Time.After(after) {
			return p.Memory.WorkingSetBytes
		}
	}
	return 0
}
