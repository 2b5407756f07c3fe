package gpu

import "nvshim/gpu/internal/request"

// Allocated says how kubelet has given GPUs to a pod, whether or not the containers that get them are running.
type Allocated struct {
	// ByCDI is set if a container gets GPUs as CDI names, and ByRuntime if one depends on its runtime for them.
	ByCDI, ByRuntime bool
}

// AllocatedPods reads kubelet's checkpoint. The result is keyed by the pods' UIDs.
func AllocatedPods(settings Settings) (map[string]Allocated, error) {
	answers, err := settings.pipeline().Kubelet.AnswersByPod()
	pods := map[string]Allocated{}
	for uid, podsAnswers := range answers {
		for _, answer := range podsAnswers {
			if a := request.NewAllocation([]request.Answer{answer}); len(a.IDs) > 0 {
				pods[uid] = Allocated{ByCDI: pods[uid].ByCDI || a.ByCDI, ByRuntime: pods[uid].ByRuntime || !a.ByCDI}
			}
		}
	}
	return pods, err
}
