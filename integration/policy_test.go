//go:build integration

package integration

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

const (
	checkpointFile = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
	// gpusAndDriver prints the minors of the GPUs that the container may open, even through
	// a node that it makes itself, and then whether it has the driver.
	gpusAndDriver = `for n in 0 1 2 3; do case $(check mknod 195:$n) in *allowed) printf '%s ' $n;; esac; done; ` +
		`test -e /usr/lib/nvidia-host && printf driver; echo`
)

// asPod makes a container look as if CRI had created it. The pod's name is also its UID.
func asPod(namespace, name string) oci.SpecOpts {
	const cri = "io.kubernetes.cri."
	return oci.WithAnnotations(map[string]string{
		cri + "container-type": "container", cri + "container-name": "main",
		cri + "sandbox-namespace": namespace, cri + "sandbox-name": name, cri + "sandbox-uid": name,
	})
}

// allocate writes the checkpoint of a kubelet that has given one GPU to the pod named p. others
// are the answers of further plugins, whose device ids are not UUIDs.
func (h *host) allocate(gpu simgpu.GPU, answer *api.ContainerAllocateResponse, others ...*api.ContainerAllocateResponse) {
	h.Helper()
	var entries []string
	add := func(resource, id string, answer *api.ContainerAllocateResponse) {
		encoded, err := proto.Marshal(answer)
		h.NoError(err)
		entries = append(entries, fmt.Sprintf(`{"PodUID":"p","ContainerName":"main","ResourceName":%q,"DeviceIDs":{"0":[%q]},"AllocResp":%q}`,
			resource, id, base64.StdEncoding.EncodeToString(encoded)))
	}
	add("nvidia.com/gpu", gpu.UUID, answer)
	for _, other := range others {
		add("example.com/device", "made-up", other)
	}
	h.write(checkpointFile, `{"Data":{"PodDeviceEntries":[`+strings.Join(entries, ",")+`]}}`)
}

// reach starts a container, and returns what gpusAndDriver prints in it.
func (h *host) reach(opts ...oci.SpecOpts) string {
	h.Helper()
	defer h.removeContainers()
	return h.exec(h.start(task{id: "c", spec: opts}), gpusAndDriver)
}

func TestAPodWithoutAnAllocationGetsNothingBySayingNone(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.allocate(simgpu.GPUs()[0], &api.ContainerAllocateResponse{})
		h.Equal("\n", h.reach(asPod("default", "other"), withGPUs("none")[0]))
		h.eventuallyLogged("giving no GPU to a pod's container that has no allocation")
	})
}

func TestAPodGetsItsGPUIfTheEngineIgnoresThePluginsCDINames(t *testing.T) {
	onGPUHost(t, func(h *host) {
		gpu := simgpu.GPUs()[1]
		answer := &api.ContainerAllocateResponse{CdiDevices: []*api.CDIDevice{{Name: "k8s.device-plugin.nvidia.com/gpu=" + gpu.UUID}}}
		h.allocate(gpu, answer)
		h.Equal("3 driver\n", h.reach(asPod("default", "p"), withGPUs("all")[0]), "a CUDA image")
		h.Equal("3 driver\n", h.reach(asPod("default", "p")), "an image without the variable")
		answer.Envs = map[string]string{"NVIDIA_VISIBLE_DEVICES": "void"}
		h.allocate(gpu, answer)
		h.Equal("3 driver\n", h.reach(asPod("default", "p"), withGPUs("void")[0]), "a plugin that hides the image's variable")

		h.configure("typo = 1")
		h.Equal("\n", h.reach(asPod("default", "other")), "a typo does not stop a pod that has no GPU")
		_, err := h.tryCreate(h.ctx, task{id: "c", spec: []oci.SpecOpts{asPod("default", "p")}})
		h.ErrorContains(err, `unknown key "typo"`)
	})
}

func TestNodesFromCDIThatAreNotTheAllocationsAreReplaced(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.LoadDRM(renderGroup))
		h.installFullDriver()
		h.generateCDI(cdiFile)
		h.allocate(simgpu.GPUs()[1], &api.ContainerAllocateResponse{CdiDevices: []*api.CDIDevice{{Name: "nvidia.com/gpu=0"}}})
		running := h.start(task{id: "c", spec: []oci.SpecOpts{asPod("default", "p"), cdiopts.WithCDIDevices("nvidia.com/gpu=0")}})
		h.Equal("3 driver\ncard2 renderD129\n", h.exec(running, gpusAndDriver+"; cd /dev/dri; echo card* render*"))
		h.Equal([]string{"c:1"}, h.holders())
		h.Regexp(`Warnings: +removing the devices .*195:2(.|\n)*GPUs: +1 `, h.must("nvshim", "explain", "c"))
	})
}

func TestExplainNamesTheLostGPUOfAPodThatCDIServed(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.generateCDI(cdiFile)
		h.allocate(simgpu.GPUs()[1], &api.ContainerAllocateResponse{CdiDevices: []*api.CDIDevice{{Name: "nvidia.com/gpu=1"}}})
		h.start(task{id: "c", spec: []oci.SpecOpts{asPod("default", "p"), cdiopts.WithCDIDevices("nvidia.com/gpu=1")}})
		h.NoError(simgpu.LostGPU.Set(1))
		nvshim("probe")
		explanation := h.nvshimFails(3, "explain", "c")
		h.Contains(explanation, "no longer a usable device")
		h.NotContains(explanation, "bypassed")
	})
}

func TestAPodKeepsWhatASecondPluginAllocated(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(simgpu.LoadDRM(renderGroup))
		h.must("nvshim", "probe")
		const render, stale = "/dev/dri/renderD128", "/dev/nvidia1"
		gpu, pod := simgpu.GPUs()[1], asPod("default", "p")
		answer := func(variable string, nodes ...string) *api.ContainerAllocateResponse {
			response := &api.ContainerAllocateResponse{Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": variable}}
			for _, path := range nodes {
				response.Devices = append(response.Devices, &api.DeviceSpec{HostPath: path, ContainerPath: path})
			}
			return response
		}
		withNode := func(path string) oci.SpecOpts { return oci.WithLinuxDevice(path, "rw") }

		h.allocate(gpu, answer(gpu.UUID, stale), answer("2"))
		h.Equal("0 3 driver\n", h.reach(pod, withNode(stale)), "an index")
		h.allocate(gpu, answer(gpu.UUID, stale), answer("0", "/dev/nvidia0"))
		h.Equal("0 3 driver\n", h.reach(pod, withNode(stale), withNode("/dev/nvidia0")), "a node, whose index has moved")
		h.allocate(gpu, answer(gpu.UUID), answer("void", render))
		h.Equal(render+": allowed\n", h.exec(h.start(task{id: "c", spec: []oci.SpecOpts{pod, withNode(render)}}), "check open "+render))
	})
}

func TestPsAndExplainSayThatAPrivilegedContainerCanOpenEveryGPU(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.start(task{id: "c", spec: append(withGPUs("0"), oci.WithAllDevicesAllowed)})
		h.Contains(h.must("nvshim", "ps"), "c (privileged)")
		h.Contains(h.must("nvshim", "explain", "c"), "can open every GPU")
	})
}

func TestBothWaysToMonitorMIGNeedTheSameRight(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const management = "management.nvidia.com/gpu=all"
		h.Contains(h.refusal(gpus(management)), "needs CAP_SYS_ADMIN")
		h.sh("true", gpus(management), sysAdmin)

		h.allocate(simgpu.GPUs()[0], &api.ContainerAllocateResponse{})
		h.Equal("0 1 2 3 driver\n", h.reach(asPod("kube-system", "monitor"), withGPUs(management)[0]))
		h.Equal("0 1 2 3 driver\n", h.reach(asPod("kube-system", "monitor"), withGPUs("all")[0], oci.WithEnv([]string{"NVIDIA_MIG_MONITOR_DEVICES=all"})))
	})
}

func TestPsAndExplainListAGPUThatCameAsADeviceNode(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.must("nvshim", "probe")
		h.start(task{id: "c", spec: append(withGPUs("0"), oci.WithLinuxDevice("/dev/nvidia1", "rwm"))})
		h.Equal([]string{"c:0", "c:3"}, h.holders())
		h.Regexp(`GPUs: +0 GPU-0.*\n +3 GPU-3`, h.must("nvshim", "explain", "c"))
	})
}

func TestExplainSaysThatTheRuntimeWasBypassed(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.must("nvshim", "probe")
		gpu := simgpu.GPUs()[1]
		h.allocate(gpu, &api.ContainerAllocateResponse{Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": gpu.UUID}})
		h.start(task{id: "c", runtime: node.StockRuntime, spec: append(withGPUs(gpu.UUID), asPod("shop", "p"), oci.WithLinuxDevice(gpu.Node(), "rw"))})
		for _, name := range []string{"c", "shop/p", "shop/p/main"} {
			explanation := h.must("nvshim", "explain", name)
			h.Regexp(`bypassed(.|\n)*runtimeClassName(.|\n)*GPUs: +1 `+gpu.UUID, explanation)
			h.NotContains(explanation, "/usr/lib/nvidia-host")
		}
		h.Contains(h.nvshimFails(1, "explain", "shop/absent"), "is neither a bundle nor a pod")
	})
}

func TestABundleThatRunsAgainKeepsWhatItHadBeforeAndNothingOfOurs(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(simgpu.LoadDRM(renderGroup))
		dir, setRequest := h.bundleFor(listGPUNodes)
		load := func() (spec specs.Spec) {
			h.NoError(json.Unmarshal([]byte(h.read(dir+"/config.json")), &spec))
			return spec
		}
		setRequest("void")
		original := load()
		original.Process.User.AdditionalGids = []uint32{renderGroup}
		original.Linux.Devices = []specs.LinuxDevice{{Path: "/dev/nvidia2", Type: "c", Major: simgpu.Major, Minor: 2}}
		original.Linux.Resources.Devices = append(slices.Clip(original.Linux.Resources.Devices),
			specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(simgpu.Major)), Minor: new(int64(2)), Access: "rwm"})
		content, err := json.Marshal(original)
		h.NoError(err)
		h.write(dir+"/config.json", string(content))

		for _, c := range [][2]string{{"0", "nvidia2\n"}, {"1", "nvidia2 nvidia3\n"}, {"2", "nvidia0 nvidia2\n"}, {"void", "nvidia2\n"}} {
			setRequest(c[0])
			h.NoError(os.RemoveAll(dir + "/nvidia.json"))
			h.Equal(c[1], h.must("env", "-C", dir, node.Wrapper, "--root", "/run/test", "run", "by-hand"), c[0])
		}
		h.Equal(original, load())
	})
}

func TestErrorsAboutGPUsHaveTheRightKind(t *testing.T) {
	onGPUHost(t, func(h *host) {
		_, err := h.tryCreate(h.ctx, task{id: "unknown", spec: withGPUs("9")})
		h.True(errdefs.IsInvalidArgument(err), err)
		h.generateCDI(cdiFile)
		_, err = h.start(task{id: "cdi", spec: []oci.SpecOpts{cdiopts.WithCDIDevices("nvidia.com/gpu=0")}}).Checkpoint(h.ctx)
		h.ErrorContains(err, "a GPU container cannot be checkpointed or restored")
	})
}
