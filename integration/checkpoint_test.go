//go:build integration && checkpoint

package integration

import (
	"strconv"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestACounterCarriesOnWhenRestored(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.must("criu", "--version")
		events := h.recordEvents()
		var before, after buffer
		// Dumping a network namespace needs socket diagnostics that some kernels lack.
		running := h.start(task{id: "c", script: "i=0; while :; do echo $((i += 1)); sleep 0.05; done", io: before.asOutput(),
			spec: []oci.SpecOpts{oci.WithHostNamespace(specs.NetworkNamespace)}})
		h.eventuallyPrints(&before, "\n5\n")

		saved := h.TempDir()
		_, err := running.Checkpoint(h.ctx, containerd.WithCheckpointImagePath(saved))
		h.NoError(err)
		h.Equal(containerd.Running, h.status(running))
		h.NoError(running.Kill(h.ctx, unix.SIGKILL))
		h.finish(running)
		h.Equal([]string{"create c", "start c", "paused c", "checkpointed c", "resumed c", "exit c 137", "delete c"}, events.through("delete c"))

		container, err := h.client.LoadContainer(h.ctx, "c")
		h.NoError(err)
		restored, err := container.NewTask(h.ctx, after.asOutput(), containerd.WithRestoreImagePath(saved))
		h.NoError(err)
		h.NoError(restored.Start(h.ctx))
		h.eventuallyPrints(&after, "\n")
		first, err := strconv.Atoi(strings.Fields(after.String())[0])
		h.NoError(err)
		h.Greater(first, 5)
		h.Equal("alive\n", h.exec(restored, "echo alive"))
		h.NoError(restored.Kill(h.ctx, unix.SIGKILL))
		h.Equal(137, h.finish(restored))
	})
}

// checkpointThroughCRI does what `crictl checkpoint` and kubelet do, to a container of a new pod.
// It returns the names at the top of the archive.
func (c criClient) checkpointThroughCRI(handler string) []string {
	h := c.h
	h.Helper()
	onHostNetwork := &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: "pod", Namespace: "test", Uid: handler},
		Linux:    &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: onHostNetwork}},
	}
	pod, err := c.runtime.RunPodSandbox(h.ctx, &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: handler})
	h.NoError(err)
	defer func() {
		_, err := c.runtime.RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.GetPodSandboxId()})
		h.NoError(err)
	}()
	container, err := c.runtime.CreateContainer(h.ctx, &cri.CreateContainerRequest{PodSandboxId: pod.GetPodSandboxId(), SandboxConfig: config, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "main"},
		Image:    &cri.ImageSpec{Image: pauseImage},
		Linux:    &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: onHostNetwork}},
	}})
	h.NoError(err)
	_, err = c.runtime.StartContainer(h.ctx, &cri.StartContainerRequest{ContainerId: container.GetContainerId()})
	h.NoError(err)

	archive := h.TempDir() + "/checkpoint.tar"
	_, err = c.runtime.CheckpointContainer(h.ctx, &cri.CheckpointContainerRequest{ContainerId: container.GetContainerId(), Location: archive})
	h.NoError(err)
	return strings.Fields(h.must("tar", "--list", "--file", archive, "--exclude=*/*"))
}

func TestAPodsArchiveToBeRestoredHasTheSameFilesAsOnTheStockShim(t *testing.T) {
	onPlainHost(t, func(h *host) {
		kubelet := h.restartWithCRI(criBase + h.read("../contrib/containerd/nvidia-v2.toml"))
		stock := kubelet.checkpointThroughCRI("runc")
		h.Subset(stock, []string{"stats-dump", "dump.log"})
		h.Equal(stock, kubelet.checkpointThroughCRI("nvidia"))
	})
}
