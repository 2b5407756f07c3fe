package main

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

// criConfig has the runtime handlers that kind.handler returns. It restricts OOM
// scores, because root in the test bed may not lower them.
var criConfig = fmt.Sprintf(`version = 2
disabled_plugins = ["io.containerd.nri.v1.nri"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
restrict_oom_score_adj = true
disable_apparmor = true
enable_cdi = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = { runtime_type = %[2]q }
toolkit = { runtime_type = %[2]q, options = { BinaryName = %[3]q } }
nvidia = { runtime_type = %[4]q }
`, imageName(smallImage), node.StockRuntime, toolkitRuntime, node.Runtime)

// handler returns the kind's runtime handler, which a RuntimeClass would name.
func (k kind) handler() string {
	switch {
	case k.runtime == node.Runtime:
		return "nvidia"
	case k.binary == toolkitRuntime:
		return "toolkit"
	}
	return "runc"
}

// kubelet stands in for the real one. It records a pod's allocation in the
// checkpoint, and then makes the CRI calls that start the pod.
type kubelet struct {
	*host
	runtime cri.RuntimeServiceClient
	gpu     simgpu.GPU
	// checkpointSize is the size in bytes of the checkpoint that was last written.
	checkpointSize int
}

// podLifecycle holds the samples of one kind of pod.
type podLifecycle struct {
	sandbox, container, total, stop samples
}

// pods measures the start of a pod with one container, through CRI.
func (h *host) pods() error {
	if !node.HasController("cpu") {
		fmt.Println("\nNOT MEASURED: CRI cannot start a pod without the cpu controller.")
		return nil
	}
	conn, err := grpc.NewClient("unix://"+node.Address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	k := &kubelet{host: h, runtime: cri.NewRuntimeServiceClient(conn), gpu: simgpu.GPUs()[0]}
	if err := k.importImages(cri.NewImageServiceClient(conn)); err != nil {
		return err
	}
	jobs := withOneGPU(mediumImage, everyKind...)
	results := map[kind]*podLifecycle{}
	for _, j := range jobs {
		results[j.kind] = &podLifecycle{}
		if err := withProc(func() error { return k.verifyPod(j) }); err != nil {
			return fmt.Errorf("%s: %w", j.name, err)
		}
	}
	err = interleave(h.rounds, jobs, func(j job) error { return k.samplePod(j, results[j.kind]) })
	if err != nil {
		return err
	}

	header("Milliseconds", "Pod start with 1,000 libraries", "Of that, the sandbox", "Of that, the container", "Stop and remove")
	base := results[stock]
	for _, kind := range everyKind {
		r := results[kind]
		row(kind.name, r.total.versus(base.total), r.sandbox.versus(base.sandbox), r.container.versus(base.container), r.stop.versus(base.stop))
	}
	with, without := results[ours], results[oursPlain]
	row(gpuCostTitle, with.total.over(without.total), "", with.container.over(without.container), "")
	fmt.Printf("\nThe pods used the host's network, so no CNI plugin ran. kubelet's checkpoint had %d bytes.\n", k.checkpointSize)
	return nil
}

// samplePod starts, checks and removes one pod, and adds the times to result.
func (k *kubelet) samplePod(j job, result *podLifecycle) error {
	p, err := k.startPod(j.kind, result, idle...)
	if err != nil {
		return fmt.Errorf("%s: %w", j.name, err)
	}
	task, err := k.client.TaskService().Get(k.ctx, &tasks.GetRequest{ContainerID: p.containerID})
	if err != nil {
		return err
	}
	if err := j.checkFiles(task.GetProcess().GetPid()); err != nil {
		return err
	}
	time.Sleep(beforeStop)
	defer time.Sleep(settle)
	return result.stop.time(func() error { return k.removePod(p) })
}

// importImages returns when CRI knows the sandbox's image and the container's.
func (k *kubelet) importImages(images cri.ImageServiceClient) error {
	for _, size := range []int{smallImage, mediumImage} {
		if _, err := k.image(size); err != nil {
			return err
		}
		err := waitUntil("CRI knows the image", func() bool {
			status, _ := images.ImageStatus(k.ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: imageName(size)}})
			return status.GetImage() != nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func waitUntil(what string, done func() bool) error {
	deadline := time.Now().Add(time.Minute)
	for !done() {
		if time.Now().After(deadline) {
			return errors.New("timed out waiting until " + what)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return nil
}

// pod is a running pod.
type pod struct {
	sandboxID, containerID, logDir string
}

// onHostNetwork spares the pod a CNI plugin, which would cost every kind the same.
var onHostNetwork = &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}

// startPod starts a pod and adds the times to result. This shim does not trust the
// pod's namespace, so it has to look up the allocation in kubelet's checkpoint.
func (k *kubelet) startPod(kind kind, result *podLifecycle, command ...string) (p pod, err error) {
	uid := podUID(k.count.Add(1))
	p.logDir = "/tmp/pods/" + uid
	sandboxConfig := &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: "pod", Namespace: "default", Uid: uid},
		LogDirectory: p.logDir,
		Linux: &cri.LinuxPodSandboxConfig{
			CgroupParent:    "/kubepods",
			SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: onHostNetwork},
		},
	}
	containerConfig := k.containerConfig(kind, command)
	// If this pod has no GPU, the first GPU belongs to some other pod.
	owner := podUID(0)
	if kind.gpu {
		owner = uid
	}
	k.checkpointSize, err = writeCheckpoint(owner)
	if err := errors.Join(err, os.MkdirAll(p.logDir, 0o755)); err != nil {
		return p, err
	}

	runSandbox := func() error {
		response, err := k.runtime.RunPodSandbox(k.ctx, &cri.RunPodSandboxRequest{Config: sandboxConfig, RuntimeHandler: kind.handler()})
		p.sandboxID = response.GetPodSandboxId()
		return err
	}
	runContainer := func() error {
		request := &cri.CreateContainerRequest{PodSandboxId: p.sandboxID, SandboxConfig: sandboxConfig, Config: containerConfig}
		response, err := k.runtime.CreateContainer(k.ctx, request)
		if err != nil {
			return err
		}
		p.containerID = response.GetContainerId()
		_, err = k.runtime.StartContainer(k.ctx, &cri.StartContainerRequest{ContainerId: p.containerID})
		return err
	}
	err = result.total.time(func() error {
		if err := result.sandbox.time(runSandbox); err != nil {
			return err
		}
		return result.container.time(runContainer)
	})
	return p, err
}

// containerConfig passes the GPU on as kubelet would from each kind's device plugin.
func (k *kubelet) containerConfig(kind kind, command []string) *cri.ContainerConfig {
	config := &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: containerName},
		Image:    &cri.ImageSpec{Image: imageName(mediumImage)},
		Command:  command,
		LogPath:  "log",
		Linux:    &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: onHostNetwork}},
	}
	answer := gpuAnswer(k.gpu)
	switch {
	case kind.cdi:
		config.CDIDevices = []*cri.CDIDevice{{Name: gpuResource + "=" + k.gpu.UUID}}
	case kind.gpu:
		for key, value := range answer.GetEnvs() {
			config.Envs = append(config.Envs, &cri.KeyValue{Key: key, Value: []byte(value)})
		}
	}
	// NVIDIA's device plugin passes no device specs by default.
	if kind == ours {
		for _, spec := range answer.GetDevices() {
			config.Devices = append(config.Devices,
				&cri.Device{HostPath: spec.GetHostPath(), ContainerPath: spec.GetContainerPath(), Permissions: spec.GetPermissions()})
		}
	}
	return config
}

func (k *kubelet) removePod(p pod) error {
	_, err := k.runtime.StopPodSandbox(k.ctx, &cri.StopPodSandboxRequest{PodSandboxId: p.sandboxID})
	if err != nil {
		return err
	}
	_, err = k.runtime.RemovePodSandbox(k.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: p.sandboxID})
	return err
}

// verifyPod runs useGPUs in a pod, and checks its output.
func (k *kubelet) verifyPod(j job) error {
	p, err := k.startPod(j.kind, &podLifecycle{}, useGPUs...)
	if err != nil {
		return err
	}
	err = waitUntil("the container has exited", func() bool {
		response, _ := k.runtime.ContainerStatus(k.ctx, &cri.ContainerStatusRequest{ContainerId: p.containerID})
		return response.GetStatus().GetState() == cri.ContainerState_CONTAINER_EXITED
	})
	if err != nil {
		return err
	}
	log, err := os.ReadFile(p.logDir + "/log")
	if err != nil {
		return err
	}
	return errors.Join(j.checkOutput(string(log)), k.removePod(p))
}
