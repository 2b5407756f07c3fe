package main

import (
	"encoding/json"
	"fmt"

	"google.golang.org/protobuf/proto"
	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	checkpointFile = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
	containerName  = "main"
	gpuResource    = "nvidia.com/gpu"
	// A second device plugin advertises network adapters, as on a training node.
	adapterResource = "rdma/hca"
	adapterCount    = 64
)

// podUID returns a UID of the usual length.
func podUID(number int64) string {
	return fmt.Sprintf("00000000-0000-4000-8000-%012d", number)
}

// gpuAnswer is what nvshim's device plugin answers, by default, when kubelet
// allocates the GPU.
func gpuAnswer(gpu simgpu.GPU) *deviceplugin.ContainerAllocateResponse {
	answer := answerWithNodes("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", gpu.Node())
	answer.Envs = map[string]string{"NVIDIA_VISIBLE_DEVICES": gpu.UUID}
	return answer
}

func answerWithNodes(paths ...string) *deviceplugin.ContainerAllocateResponse {
	answer := &deviceplugin.ContainerAllocateResponse{}
	for _, path := range paths {
		answer.Devices = append(answer.Devices, &deviceplugin.DeviceSpec{HostPath: path, ContainerPath: path, Permissions: "rw"})
	}
	return answer
}

// checkpointEntry is kubelet's record of what one container has of one resource.
type checkpointEntry struct {
	PodUID, ContainerName, ResourceName string
	DeviceIDs                           map[int][]string // by NUMA node
	AllocResp                           []byte
}

// writeCheckpoint writes kubelet's checkpoint for a full node: each GPU belongs to
// another pod, which also has a network adapter. The pod with the UID owner has
// the first GPU. writeCheckpoint returns the size of the file.
func writeCheckpoint(owner string) (int, error) {
	var file struct {
		Data struct {
			PodDeviceEntries  []checkpointEntry
			RegisteredDevices map[string][]string
		}
		Checksum uint32 // only kubelet checks it
	}
	registered := map[string][]string{}
	for i := range adapterCount {
		registered[adapterResource] = append(registered[adapterResource], fmt.Sprint(i))
	}
	for i, gpu := range simgpu.GPUs() {
		registered[gpuResource] = append(registered[gpuResource], gpu.UUID)
		uid := owner
		if i > 0 {
			uid = fmt.Sprintf("%08d-0000-4000-8000-000000000000", i)
		}
		for _, allocation := range []struct {
			resource, id string
			answer       *deviceplugin.ContainerAllocateResponse
		}{
			{gpuResource, gpu.UUID, gpuAnswer(gpu)},
			{adapterResource, fmt.Sprint(i), answerWithNodes("/dev/infiniband/rdma_cm", fmt.Sprint("/dev/infiniband/uverbs", i))},
		} {
			answer, err := proto.Marshal(allocation.answer)
			if err != nil {
				return 0, err
			}
			file.Data.PodDeviceEntries = append(file.Data.PodDeviceEntries,
				checkpointEntry{uid, containerName, allocation.resource, map[int][]string{0: {allocation.id}}, answer})
		}
	}
	file.Data.RegisteredDevices = registered
	content, err := json.Marshal(file)
	if err != nil {
		return 0, err
	}
	return len(content), shell.WriteFile(checkpointFile, string(content), 0o600)
}
