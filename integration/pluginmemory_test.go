//go:build integration

package integration

import (
	"encoding/base64"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

const replicasOf4Gi = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 4, memory: 4Gi%s}]}}"

// allocateReplicas has a plugin with the given flags allocate two replicas of GPU 0 and one of GPU 1 to
// the pod named p. It records the answer as kubelet would, and stops the plugin.
func (h *host) allocateReplicas(flags ...string) *api.ContainerAllocateResponse {
	h.Helper()
	h.write("/tmp/plugin.yaml", fmt.Sprintf(replicasOf4Gi, ""))
	kubelet, p := h.startKubelet(), h.startPlugin(append(flags, "--config-file=/tmp/plugin.yaml")...)
	defer kubelet.server.Stop()
	defer p.stop()
	kubelet.awaitHealth(gpuResource, strings.Repeat("H", 16))
	ids := kubelet.ids(gpuResource)[2:5]
	answer, err := kubelet.allocate(gpuResource, ids...)
	h.NoError(err)
	encoded, err := proto.Marshal(answer)
	h.NoError(err)
	h.write(checkpointFile, fmt.Sprintf(`{"Data":{"PodDeviceEntries":[{"PodUID":"p","ContainerName":"main","ResourceName":%q,"DeviceIDs":{"0":["%s"]},"AllocResp":%q}]}}`,
		gpuResource, strings.Join(ids, `","`), base64.StdEncoding.EncodeToString(encoded)))
	return answer
}

// podWith describes the container that kubelet and CRI make of an answer and of the pod's own variables.
func (h *host) podWith(answer *api.ContainerAllocateResponse, runtime, namespace string, variables ...string) task {
	h.Helper()
	opts := []oci.SpecOpts{asPod(namespace, "p"), oci.WithAnnotations(answer.GetAnnotations())}
	for _, key := range slices.Sorted(maps.Keys(answer.GetEnvs())) {
		opts = append(opts, oci.WithEnv([]string{key + "=" + answer.GetEnvs()[key]}))
	}
	for _, m := range answer.GetMounts() {
		opts = append(opts, oci.WithMounts([]specs.Mount{{Source: m.GetHostPath(), Destination: m.GetContainerPath(), Type: "bind", Options: []string{"rbind", "ro"}}}))
	}
	for _, d := range answer.GetDevices() {
		opts = append(opts, oci.WithLinuxDevice(d.GetHostPath(), d.GetPermissions()))
	}
	_, names, err := cdi.ParseAnnotations(answer.GetAnnotations())
	h.NoError(err)
	for _, d := range answer.GetCdiDevices() {
		names = append(names, d.GetName())
	}
	return task{id: nextExecID(), runtime: runtime, spec: append(opts, oci.WithEnv(variables), cdiopts.WithCDIDevices(names...))}
}

// hardLimitsOf starts a container, and returns the hard limit in MiB that it has on each GPU, or 0.
func (h *host) hardLimitsOf(container task) [4]int {
	h.Helper()
	defer h.removeContainers()
	h.start(container)
	var limits [4]int
	for index := range limits {
		found, err := simgpu.LimitsOf(index, cgroupRoot+"/"+namespace+"/"+container.id)
		h.NoError(err)
		limits[index] = found.Hard
	}
	return limits
}

func (h *host) failureOf(container task) error {
	h.Helper()
	defer h.removeContainers()
	_, err := h.tryCreate(h.ctx, container)
	return err
}

func TestAReplicasMemoryIsItsLimitUnderEveryStrategy(t *testing.T) {
	onLimitingHost(t, simgpu.DMem, func(h *host) {
		for _, c := range []struct{ flags, runtime string }{
			{"envvar", node.Runtime},
			{"volume-mounts --pass-device-specs=false", node.Runtime},
			{"cdi-annotations", node.Runtime},
			{"cdi-cri", node.StockRuntime},
		} {
			h.runCase(c.flags, func() {
				answer := h.allocateReplicas(strings.Fields("--device-list-strategy=" + c.flags)...)
				h.hasLeft(h.start(h.podWith(answer, c.runtime, "kube-system", "NVSHIM_ALLOCATED_MEMORY=", "NVIDIA_GPU_MEMORY_LIMIT=99999")), 8192)
				h.Equal([4]int{6000, 4096}, h.hardLimitsOf(h.podWith(answer, c.runtime, "default", "NVIDIA_GPU_MEMORY_LIMIT=6000")))

				h.NoError(os.Remove(checkpointFile))
				h.ErrorContains(h.failureOf(h.podWith(answer, c.runtime, "kube-system")), "kubelet's checkpoint has no GPU for it")
			})
		}
	})
}

func TestAReplicaNeverStartsWithoutItsLimit(t *testing.T) {
	onLimitingHost(t, simgpu.DMem, func(h *host) {
		answer := h.allocateReplicas("--pass-device-specs=false")
		h.ErrorContains(h.failureOf(h.podWith(answer, node.StockRuntime, "default")), "this-GPU-memory-limit-needs-a-current-nvshim-runtime")
		h.Equal("\n", h.reach(h.podWith(answer, node.Runtime, "default", "NVIDIA_VISIBLE_DEVICES=void").spec...), "it can decline the GPUs")

		withClaim := h.podWith(answer, node.Runtime, "default", "NVIDIA_GPU_MEMORY_LIMIT=9000")
		withClaim.spec = append(withClaim.spec, h.withClaimsOf("3"))
		h.Equal([4]int{8192, 4096, 0, 9000}, h.hardLimitsOf(withClaim), "a claim's hook raises nothing")
	})
}

func TestAReplicaKeepsItsLimitThroughARebootWithAnotherKubeletFolder(t *testing.T) {
	onLimitingHost(t, simgpu.DMem, func(h *host) {
		answer := h.allocateReplicas("--device-list-strategy=cdi-cri", "--device-id-strategy=index")
		// A plugin in a pod names the devices of the host's file, which was written before the host had a kubelet.
		for _, d := range answer.GetCdiDevices() {
			d.Name = strings.TrimPrefix(d.GetName(), "k8s.device-plugin.")
		}
		h.ErrorContains(h.failureOf(h.podWith(answer, node.StockRuntime, "default")), "unresolvable CDI devices nvidia.com/gpu=memory-limit")

		h.must("mv", api.DevicePluginPath, "/var/lib/other-kubelet")
		h.configure(`kubelet_dir = "/var/lib/other-kubelet"`)
		moved := simgpu.GPUs()
		moved[0].UUID, moved[3].UUID = moved[3].UUID, moved[0].UUID
		h.NoError(simgpu.Replace(moved))
		h.generateCDI(cdiFile)
		h.NotContains(h.diagnose(), "CDI files")
		h.Equal([4]int{1: 4096, 3: 8192}, h.hardLimitsOf(h.podWith(answer, node.StockRuntime, "default")))
	})
}

func TestThePluginSaysWhyItOffersNoReplicasWithMemory(t *testing.T) {
	onLimitingHost(t, simgpu.DMem, func(h *host) {
		h.NoError(simgpu.NotPersistent.Set(3))
		h.write("/tmp/plugin.yaml", fmt.Sprintf(replicasOf4Gi, ""))
		kubelet, p := h.startKubelet(), h.startPlugin("--config-file=/tmp/plugin.yaml")
		defer p.stop()
		kubelet.awaitHealth(gpuResource, strings.Repeat("H", 12))
		p.awaitUnready("not offering nvidia.com/gpu with a memory limit, because GPU 3 is not in persistence mode")
		h.Subset(strings.Fields(h.read(labelsFile)), []string{"nvidia.com/gpu.memory-limit=enforced", "nvidia.com/gpu.replica-memory=4096"})

		h.write("/tmp/plugin.yaml", fmt.Sprintf(replicasOf4Gi, ", fallback: scheduling-only"))
		kubelet.awaitHealth(gpuResource, strings.Repeat("H", 16))
		p.awaitReady()
		h.Contains(h.read(labelsFile), "nvidia.com/gpu.memory-limit=scheduling-only\n")
	})
}
