package node

import (
	"context"
	"slices"
	"time"

	"nvshim/cmd/internal/kube"
	"nvshim/gpu/deviceplugin"
)

// updateNode makes the calls that bring the Node in line with the description, which is usually none.
func (i *installer) updateNode(ctx context.Context, wanted description) error {
	if patch := wanted.patchFor(i.node); len(patch.Labels)+len(patch.Annotations) > 0 {
		patched, err := i.api.PatchNode(ctx, i.config.Node, patch)
		if err != nil {
			return err
		}
		i.node = patched
	}
	// kubelet leaves a zero behind when it forgets a device plugin. As long as the key is there, the scheduler
	// of Kubernetes 1.34 does not serve that resource through DRA.
	if i.config.DRA && i.servesPods() && i.node.Status.Capacity[deviceplugin.GPUResource] == "0" {
		patched, err := i.api.RemoveResource(ctx, i.config.Node, deviceplugin.GPUResource)
		if err != nil {
			return err
		}
		i.node = patched
	}
	for _, condition := range wanted.conditions {
		old := i.node.Condition(condition.Type)
		if old.Status == condition.Status && old.Reason == condition.Reason && old.Message == condition.Message {
			continue
		}
		condition.LastHeartbeatTime, condition.LastTransitionTime = time.Now(), old.LastTransitionTime
		if old.Status != condition.Status {
			condition.LastTransitionTime = time.Now()
		}
		patched, err := i.api.SetCondition(ctx, i.config.Node, condition)
		if err != nil {
			return err
		}
		i.node = patched
		if condition.Type == readyCondition {
			i.events.addForNode(readyEvent(condition))
		}
	}
	return nil
}

func readyEvent(condition kube.Condition) notice {
	if condition.Status == "" {
		return notice{reason: "NvshimRemoved", message: "containerd no longer has the runtime"}
	}
	needsOperator := slices.Contains([]string{reasonFailed, reasonBadConfig, reasonInUse}, condition.Reason)
	return notice{isWarning: needsOperator, reason: "Nvshim" + condition.Reason, message: condition.Message}
}
