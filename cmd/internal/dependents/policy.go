package dependents

import (
	"context"
	"errors"
	"io/fs"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"nvshim/cmd/internal/containerd"
	"nvshim/gpu"
)

// Losses are the running pods that have GPUs from NVIDIA's toolkit which our policy would not
// give them. A pod loses those GPUs when it is next created under our handler.
type Losses struct {
	Pods []Loss `json:"pods"`
	// TrustedPods is the value of trusted_pods that keeps the GPUs of each pod with KeptByTrust. It
	// includes the present patterns. It is empty if trust helps no pod.
	TrustedPods []string `json:"trustedPods,omitempty"`
}

// TrustedPodsText returns TrustedPods as a list that both TOML and YAML accept.
func (l Losses) TrustedPodsText() string {
	quoted := make([]string, len(l.TrustedPods))
	for i, pattern := range l.TrustedPods {
		quoted[i] = strconv.Quote(pattern)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}

// Loss is one of those pods.
type Loss struct {
	Container
	// KeptByTrust is false if the pod loses GPUs even when it is trusted.
	KeptByTrust bool `json:"keptByTrust"`
}

// LosingGPUs compares what the daemon's pods have with what the settings would give them. If some
// pod has GPUs from NVIDIA's toolkit, it may probe. It changes nothing else.
func LosingGPUs(ctx context.Context, daemon containerd.Daemon, loadSettings func() (gpu.Settings, error)) (Losses, error) {
	losses := Losses{Pods: []Loss{}}
	served, err := servedByToolkit()
	if err != nil || len(served) == 0 {
		return losses, err
	}
	settings, err := loadSettings()
	if err != nil {
		return losses, err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	live, err := daemon.Serving(ctx)
	if err != nil {
		return losses, err
	}
	trusting := settings
	trusting.Request.TrustPodEnv = true

	var losing, beyondHelp []Container
	for _, t := range served {
		// NVIDIA's runtime has overwritten the request in the bundle, but not in containerd's copy.
		spec, err := live.SpecOf(ctx, t.ID)
		if err != nil {
			return losses, err
		}
		if spec == nil {
			continue
		}
		keeps, err := gpu.KeepsNodes(ctx, spec, t.nodes, settings)
		if err != nil {
			return losses, err
		}
		if keeps {
			continue
		}
		keepsIfTrusted, err := gpu.KeepsNodes(ctx, spec, t.nodes, trusting)
		if err != nil {
			return losses, err
		}
		pod := t.container()
		pod.HasGPUs = true
		losing = append(losing, pod)
		if !keepsIfTrusted {
			beyondHelp = append(beyondHelp, pod)
		}
	}
	for _, pod := range Merge(losing) {
		losses.Pods = append(losses.Pods, Loss{Container: pod, KeptByTrust: !slices.Contains(beyondHelp, pod)})
	}
	losses.TrustedPods = patternsToTrust(settings.Request.TrustedPods, losses.Pods)
	return losses, nil
}

// servedTask is a pod's container, with the nodes that it has under NVIDIA's toolkit.
type servedTask struct {
	task
	nodes []string
}

func servedByToolkit() ([]servedTask, error) {
	tasks, err := runningTasks()
	if err != nil {
		return nil, err
	}
	var served []servedTask
	for _, t := range tasks {
		if !t.isInContainerdPod() {
			continue
		}
		nodes, err := gpu.ToolkitNodes(t.Dir, t.LivePid())
		// A missing file means that the container has ended meanwhile.
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if len(nodes) > 0 {
			served = append(served, servedTask{t, nodes})
		}
	}
	return served, nil
}

// patternsToTrust returns nil if it has nothing to add to the present patterns.
func patternsToTrust(present []string, pods []Loss) []string {
	patterns := slices.Clone(present)
	// Any other character could widen a pattern, and the API server allows none.
	isPlain := regexp.MustCompile(`^[a-z0-9-]+/[a-z0-9.-]+$`).MatchString
	for _, pod := range pods {
		pattern := pod.PodNamespace + "/" + withWildcard(pod.PodName)
		if pod.KeptByTrust && isPlain(pod.PodNamespace+"/"+pod.PodName) && !slices.Contains(patterns, pattern) {
			patterns = append(patterns, pattern)
		}
	}
	if len(patterns) == len(present) {
		return nil
	}
	return patterns
}

// withWildcard replaces the part of a pod's name that changes when its controller creates it
// again: five random characters, after a Deployment's hash of its template or a CronJob's time.
func withWildcard(name string) string {
	// Kubernetes draws both from these characters, so that they spell no words.
	const random = "[bcdfghjklmnpqrstvwxz2456789]"
	suffix, wildcard := "(-"+random+"{6,10}|-[0-9]{8})?-"+random+"{5}$", "-*"
	// The API server shortens a name to this length by cutting what precedes the five characters.
	const longest = 63
	if len(name) == longest {
		suffix, wildcard = `(-`+random+`{1,10})?[.-]?`+random+"{5}$", "*"
	}
	return regexp.MustCompile(suffix).ReplaceAllLiteralString(name, wildcard)
}
