//go:build integration

package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

const (
	criNamespace = "k8s.io"
	pauseImage   = "localhost/pause:1"

	// criBase suits every containerd. Root in a sandbox may not lower OOM scores.
	criBase = `version = 2
disabled_plugins = ["io.containerd.nri.v1.nri"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + pauseImage + `"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
`
	criBaseV3 = `version = 3
disabled_plugins = ["io.containerd.nri.v1.nri"]
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "` + pauseImage + `"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
`
)

// criClient does what kubelet would.
type criClient struct {
	h       *host
	runtime cri.RuntimeServiceClient
}

// restartWithCRI replaces containerd by one with the given config.
func (h *host) restartWithCRI(config string) criClient {
	h.Helper()
	h.needController("cpu")
	h.NoError(node.Import(criNamespace, pauseImage, debianRoot, ocispec.ImageConfig{Cmd: []string{"check", "pause"}}))
	h.daemon.Kill()
	h.startContainerd(config)
	conn, err := grpc.NewClient("unix://"+node.Address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	h.NoError(err)
	h.Cleanup(func() { _ = conn.Close() })
	h.eventually("CRI knows the image", func() bool {
		status, _ := cri.NewImageServiceClient(conn).ImageStatus(h.ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: pauseImage}})
		return status.GetImage() != nil
	})
	return criClient{h: h, runtime: cri.NewRuntimeServiceClient(conn)}
}

// runPod runs a pod of one container to its end, and returns the container's log.
func (c criClient) runPod(handler, devices string, command ...string) (string, error) {
	h := c.h
	h.Helper()
	onHostNetwork := &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
	config := &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: "pod", Namespace: "test", Uid: nextExecID()},
		LogDirectory: h.TempDir(),
		Linux:        &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: onHostNetwork}},
	}
	pod, err := c.runtime.RunPodSandbox(h.ctx, &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: handler})
	if err != nil {
		return "", err
	}
	defer func() {
		_, err := c.runtime.StopPodSandbox(h.ctx, &cri.StopPodSandboxRequest{PodSandboxId: pod.GetPodSandboxId()})
		h.NoError(err)
		_, err = c.runtime.RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.GetPodSandboxId()})
		h.NoError(err)
	}()

	container, err := c.runtime.CreateContainer(h.ctx, &cri.CreateContainerRequest{PodSandboxId: pod.GetPodSandboxId(), SandboxConfig: config, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "main"},
		Image:    &cri.ImageSpec{Image: pauseImage},
		Command:  command,
		Envs:     []*cri.KeyValue{{Key: "NVIDIA_VISIBLE_DEVICES", Value: []byte(devices)}},
		LogPath:  "log",
		Linux:    &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: onHostNetwork}},
	}})
	h.NoError(err)
	if _, err := c.runtime.StartContainer(h.ctx, &cri.StartContainerRequest{ContainerId: container.GetContainerId()}); err != nil {
		return "", err
	}
	h.eventually("the container has exited", func() bool {
		status, err := c.runtime.ContainerStatus(h.ctx, &cri.ContainerStatusRequest{ContainerId: container.GetContainerId()})
		h.NoError(err)
		return status.GetStatus().GetState() == cri.ContainerState_CONTAINER_EXITED
	})
	return h.read(config.GetLogDirectory() + "/log"), nil
}

func TestPodsRunOnTheHandlerOfTheContribSnippets(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const contrib = "../contrib/containerd"
		configs := []string{criBase + h.read(contrib+"/nvidia-v2.toml")}
		if h.containerdAtLeast(2, 0) {
			configs = append(configs, criBaseV3+h.read(contrib+"/nvidia.toml"))
		}
		for _, config := range configs {
			kubelet := h.restartWithCRI(config)
			log, err := kubelet.runPod("nvidia", "3", "nvidia-smi")
			h.NoError(err)
			h.Contains(log, "stdout F GPU 0: Simulated GPU (UUID: "+simgpu.GPUs()[3].UUID+")")
			_, err = kubelet.runPod("nvidia", "9", "nvidia-smi")
			h.ErrorContains(err, `unknown GPU "9" in NVIDIA_VISIBLE_DEVICES`)
		}
	})
}

func TestAHandlersOptionsReachTheShim(t *testing.T) {
	onGPUHost(t, func(h *host) {
		runc := h.wrapRunc("/opt/other-runc")
		h.NoError(os.Remove(node.Runc))
		handler := func(name, settings, options string) string {
			table := `plugins."io.containerd.grpc.v1.cri".containerd.runtimes.` + name
			return fmt.Sprintf("[%s]\n%s\n[%[1]s.options]\n%[3]s\n", table, settings, options)
		}
		const ours, binary = `runtime_type = "` + node.Runtime + `"`, `BinaryName = "/opt/other-runc"`
		kubelet := h.restartWithCRI(criBase +
			handler("table", ours, binary) +
			handler("typo", ours, `BinaryNam = "x"`) +
			handler("path", ours, fmt.Sprintf("ConfigPath = %q", h.optionsFile(binary))) +
			handler("disguised", fmt.Sprintf("runtime_type = \"io.containerd.runc.v2\"\nruntime_path = %q", node.Shim), binary))

		handlers := []string{"path", "disguised"}
		// containerd 1.6 drops the table of a runtime that it does not know.
		if h.containerdAtLeast(1, 7) {
			handlers = append(handlers, "table")
			_, err := kubelet.runPod("typo", "0", "true")
			h.ErrorContains(err, `unknown option "BinaryNam" in the runtime's options table`)
		}
		for i, name := range handlers {
			log, err := kubelet.runPod(name, "0", "nvidia-smi")
			h.NoError(err, name)
			h.Contains(log, simgpu.GPUs()[0].UUID, name)
			h.Len(runc.calls("create"), 2*(i+1), "the pause container and the workload")
		}
	})
}

func TestKubeletIsToldThatUserNamespacesWork(t *testing.T) {
	onPlainHost(t, func(h *host) {
		kubelet := h.restartWithCRI(criBase + `
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.named]
runtime_type = "` + node.Runtime + `"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.disguised]
runtime_type = "io.containerd.runc.v2"
runtime_path = "` + node.Shim + `"
`)
		status, err := kubelet.runtime.Status(h.ctx, &cri.StatusRequest{})
		h.NoError(err)
		supported := map[string]bool{}
		for _, handler := range status.GetRuntimeHandlers() {
			supported[handler.GetName()] = handler.GetFeatures().GetUserNamespaces()
		}
		// Pods need id-mapped mounts, and containerd 1.x reports no features at all.
		expected := h.containerdAtLeast(2, 0) && strings.Contains(h.must("runc", "features"), `"idmap"`)
		h.Equal(expected, supported["disguised"])
		h.Equal(expected && h.asksAnyRuntime(), supported["named"])
	})
}
