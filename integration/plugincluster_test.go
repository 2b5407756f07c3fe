//go:build integration && kubernetes

package integration

import (
	"testing"
)

// The two cases share a cluster, because one takes long to start.
func TestClusterOffersNoGPUThatANewPodCannotHave(t *testing.T) {
	onCluster(t, hostConfig{}, func(k kube) {
		k.checkAGPUHeldUnderAnOldID()
		k.checkATypoInTheSettingsFromAPod()
	})
}

func (k kube) checkAGPUHeldUnderAnOldID() {
	k.write(pluginConfigFile, twoReplicasEach)
	plugin := k.startPlugin("--config-file="+pluginConfigFile, "--exclude-devices=2,3,4,5,6,7")
	k.awaitAllocatable("gpu", 4)
	k.create(pod{name: "sharer", limits: oneGPU})
	held := k.reportOf("sharer")

	k.write(pluginConfigFile, "version: v1")
	k.awaitAllocatable("gpu", 1)
	k.NoError(k.cluster.StartKubelet())
	k.create(pod{name: "exclusive", limits: "nvidia.com/gpu: 2"})
	k.await("Pending.*Insufficient nvidia.com/gpu", "get", "pod", "exclusive", "--output=jsonpath={.status.phase}{.status.conditions}")
	k.create(pod{name: "bare"})
	k.Empty(k.reportOf("bare"))
	k.Equal("Running 0", k.kubectl("get", "pod", "sharer", "--output=jsonpath={.status.phase} {.status.containerStatuses[0].restartCount}"))
	k.Equal(held, k.reportOf("sharer"))
	k.awaitAllocatable("gpu", 1)

	// No allocation follows that would make kubelet drop the sharer from its checkpoint.
	k.kubectl("delete", "pod", "sharer", "--grace-period=1")
	k.Regexp(`^\d \d driver$`, k.reportOf("exclusive"))
	plugin.stop()
}

func (k kube) checkATypoInTheSettingsFromAPod() {
	k.apply(k.read("../contrib/kubernetes/device-plugin.yaml"))
	k.awaitAllocatable("gpu", 8)
	k.configure("load_module = false")
	k.awaitAllocatable("gpu", 0)
	k.await(`config.toml, line 1: unknown key ."load_module`, "logs", "--namespace=kube-system", "daemonset/nvshim-device-plugin")
	k.configure("")
	k.awaitAllocatable("gpu", 8)
}
