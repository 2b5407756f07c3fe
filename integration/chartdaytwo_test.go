//go:build integration && kubernetes

package integration

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/fleet"
	"nvshim/integration/internal/simgpu"
)

const sharedConfig = `{"sharing":{"timeSlicing":{"resources":[{"name":"nvidia.com/gpu","replicas":3}]}}}`

func TestFleetShowsAndChangesItsStateThroughKubectl(t *testing.T) {
	onChartFleet(t, map[string]fleet.Kind{"gpu": fleet.WithGPUs, "other": fleet.WithGPUs}, func(f fleetBed, nodes map[string]*fleet.Node) {
		gpu := nodes["gpu"]
		f.installChart("--set=devicePlugin.args={--probe-interval=1s}", "--set-json=devicePlugin.configs.shared="+sharedConfig)
		f.await(`nvidia.com/gpu.count=4,.*nvidia.com/gpu.product=Simulated-GPU,`, "get", "node", "gpu", "--show-labels")
		f.awaitOffer("gpu", 4)
		plugin := gpu.Pids("nvshim device-plugin --config-file")
		f.Len(plugin, 1)

		// A label picks a config for one node.
		f.kubectl("label", "node", "gpu", "nvidia.com/device-plugin.config=shared")
		f.awaitOffer("gpu", 12)
		f.await("nvidia.com/gpu.replicas=3,", "get", "node", "gpu", "--show-labels")
		f.awaitOffer("other", 4)
		// Neither an unknown name nor a bad config stops the last good one, even if both pods start again.
		f.kubectl("label", "node", "gpu", "--overwrite", "nvidia.com/device-plugin.config=sharde")
		f.awaitCondition("gpu", "NvshimReady", `^True BadPluginConfig: .*no config named sharde.*\[default, shared\]`)
		f.kubectl("patch", "configmap", inChart, "nvshim-device-plugin", `--patch={"data":{"sharde":"sharing: {timeSlicng: {}}"}}`)
		f.awaitCondition("gpu", "NvshimReady", `^True BadPluginConfig: .*timeSlicng`)
		f.Equal(plugin, gpu.Pids("nvshim device-plugin --config-file"))
		f.kubectl("delete", "pods", inChart, "--field-selector=spec.nodeName=gpu")
		f.awaitRollout()
		f.awaitOffer("gpu", 12)
		f.kubectl("label", "node", "gpu", "nvidia.com/device-plugin.config-")
		f.awaitOffer("gpu", 4)
		f.awaitCondition("gpu", "NvshimReady", "^True Installed: ")

		f.apply(unmodifiedPod(pod{name: "denied"}) + unmodifiedPod(pod{name: "trainer", limits: oneGPU}))
		f.await(`Warning +GPUDenied .*container main: giving no GPU to a pod's container that has no allocation`, "describe", "pod", "denied")
		f.Regexp(`^\d driver$`, f.reportOf("trainer"))
		f.NotContains(f.kubectl("describe", "pod", "trainer"), "GPUDenied")
		installer := f.podOn("gpu", "nvshim-installer")
		_, metrics := httpGet("http://" + f.kubectl("get", "pod", inChart, installer, "--output=jsonpath={.status.podIP}") + ":9436/metrics")
		f.Contains(metrics, "\nnvshim_denials_total{namespace=\"default\"} 1\n")

		// The node's own nvshim answers, whichever way kubectl reaches it.
		for _, way := range [][]string{
			{"exec", inChart, installer, "--", "nvshim"},
			{"debug", "node/gpu", "--quiet", "--stdin", "--profile=sysadmin", "--image=localhost/nvshim:local", "--", "nvshim"},
		} {
			f.Equal(f.must(gpu, hostNvshim, "doctor"), f.kubectl(append(way, "doctor")...))
			f.Contains(f.kubectl(append(way, "ps")...), "default/trainer/main")
			f.Equal(f.must(gpu, hostNvshim, "list"), f.kubectl(append(way, "list")...))
		}
		f.NotRegexp(`(?m)^(warn|fail)`, f.must(gpu, hostNvshim, "doctor"))
		_, err := cluster.Kubectl("", "exec", inChart, f.podOn("gpu", "nvshim-device-plugin"), "--", "nvshim", "doctor")
		f.ErrorContains(err, "this pod cannot see its node")

		var lost string
		f.NoError(gpu.Do(func() error { lost = simgpu.GPUs()[3].UUID; return simgpu.LostGPU.Set(3) }))
		f.awaitCondition("gpu", "GPUsHealthy", "^False GPUUnhealthy: "+lost+" is out of service")
		f.await("Warning +GPUUnhealthy .*"+lost, "describe", "node", "gpu")
		for _, pod := range []string{installer, f.podOn("gpu", "nvshim-device-plugin")} {
			_, err = cluster.Kubectl("", "exec", inChart, pod, "--", "nvshim", "health")
			f.ErrorContains(err, "exit code 3")
		}
		f.NoError(gpu.Do(simgpu.LostGPU.Clear))
		f.awaitCondition("gpu", "GPUsHealthy", "^True ")
		f.await("Normal +GPUReturned .*"+lost, "describe", "node", "gpu")

		// A typo in the settings takes the GPUs off offer. A new installer can still start, and repairs the file.
		f.must(gpu, "sh", "-c", "echo 'trusted_pod = []' >>"+hostSettings)
		f.awaitOffer("gpu", 0)
		f.awaitCondition("gpu", "GPUsHealthy", `^False GPUsNotOffered: .*unknown key "trusted_pod"`)
		f.kubectl("delete", "pod", inChart, installer)
		f.awaitOffer("gpu", 4)

		f.checkInstallersRights(gpu)
	})
}

// checkInstallersRights uses the token of the installer on the node named gpu.
func (f fleetBed) checkInstallersRights(gpu *fleet.Node) {
	f.Helper()
	account := fmt.Sprintf("/proc/%d/root/var/run/secrets/kubernetes.io/serviceaccount/", gpu.Pids("nvshim node run")[0])
	token, tokenErr := os.ReadFile(account + "token")
	authority, err := os.ReadFile(account + "ca.crt")
	f.NoError(errors.Join(tokenErr, err))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	server := f.kubectl("config", "view", "--output=jsonpath={.clusters[0].cluster.server}")
	for _, c := range []struct{ method, path, body, refusal string }{
		{http.MethodPatch, "nodes/other", `{"metadata":{"labels":{"nvshim/ready":"false"}}}`, "only its own node"},
		{http.MethodPatch, "nodes/gpu", `{"spec":{"unschedulable":true}}`, "may not change its node's spec"},
		{http.MethodPatch, "nodes/gpu/status", `{"metadata":{"labels":{"node-role.kubernetes.io/control-plane":""}}}`, "only the labels"},
		{http.MethodGet, "pods", "", "forbidden"},
		{http.MethodGet, "namespaces/gpus/configmaps", "", "forbidden"},
		{http.MethodDelete, "namespaces/gpus/configmaps/nvshim-removal", "", "forbidden"},
	} {
		request, err := http.NewRequest(c.method, server+"/api/v1/"+c.path, strings.NewReader(c.body))
		f.NoError(err)
		request.Header = http.Header{"Authorization": {"Bearer " + string(token)}, "Content-Type": {"application/merge-patch+json"}}
		response, err := client.Do(request)
		f.NoError(err)
		answer, err := io.ReadAll(response.Body)
		f.NoError(errors.Join(err, response.Body.Close()))
		f.Contains(string(answer), c.refusal, c.path)
	}
}
