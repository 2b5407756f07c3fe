package containerd

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// trialTimeout bounds the start of a trial's pod, and then its removal.
const trialTimeout = 30 * time.Second

// TryPod starts an empty pod under a handler, and removes it. The empty name selects the default
// handler. The pod uses the host's network, and the cgroup of the running pod with the given UID.
func (l Live) TryPod(ctx context.Context, handler, besideUID string) error {
	var failure error
	err := callCRI(l.Socket, func(client cri.RuntimeServiceClient) error {
		ctx, cancel := context.WithTimeout(ctx, trialTimeout)
		defer cancel()
		parent, err := cgroupOfPod(ctx, client, besideUID)
		if err != nil {
			return err
		}
		var pod *cri.RunPodSandboxResponse
		pod, failure = client.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{RuntimeHandler: handler, Config: &cri.PodSandboxConfig{
			Metadata: &cri.PodSandboxMetadata{Name: "nvshim-trial", Namespace: "nvshim-trial", Uid: rand.Text()},
			Linux: &cri.LinuxPodSandboxConfig{
				CgroupParent:    parent,
				SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: &cri.NamespaceOption{Network: cri.NamespaceMode_NODE}},
			},
		}})
		if failure == nil {
			// kubelet removes each pod that it does not know, so it may do this first, or finish it.
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), trialTimeout)
			defer cancel()
			_, _ = client.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.GetPodSandboxId()})
		}
		return nil
	})
	return errors.Join(err, failure)
}

// cgroupOfPod returns the pod's cgroup as kubelet has named it, which depends on the cgroup driver.
func cgroupOfPod(ctx context.Context, client cri.RuntimeServiceClient, uid string) (string, error) {
	list, err := client.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{
		Filter: &cri.PodSandboxFilter{LabelSelector: map[string]string{"io.kubernetes.pod.uid": uid}},
	})
	if err != nil {
		return "", err
	}
	if len(list.GetItems()) == 0 {
		return "", errors.New("it does not have the installer's pod")
	}
	status, err := client.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: list.GetItems()[0].GetId(), Verbose: true})
	if err != nil {
		return "", err
	}
	var info struct {
		Config struct {
			Linux struct {
				CgroupParent string `json:"cgroup_parent"`
			}
		}
	}
	err = json.Unmarshal([]byte(status.GetInfo()["info"]), &info)
	return info.Config.Linux.CgroupParent, err
}
