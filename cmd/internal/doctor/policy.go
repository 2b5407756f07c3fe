package doctor

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/bundles"
	"nvshim/cmd/internal/config"
	"nvshim/gpu"
	"nvshim/gpu/diagnose"
	"nvshim/internal/problem"
)

const policyCheck diagnose.Check = "pod policy"

// checkPolicy checks that ordinary pods get only their allocation, and that the device
// plugin's or DRA driver's pod, which has no allocation, can still get the GPUs.
func checkPolicy(settings gpu.Settings, waysToToolkit []problem.Problem) diagnose.Finding {
	if !diagnose.HasKubelet(settings) {
		if settings.KubeletDir != gpu.DefaultKubeletDir {
			return policyCheck.Warn("kubelet_dir is "+settings.KubeletDir+", which does not exist, so this node seems to have no kubelet", "correct it in "+config.Path)
		}
		return policyCheck.Skip("this node has no kubelet")
	}
	if err := diagnose.Checkpoint(settings); err != nil {
		return policyCheck.FailWith(err)
	}
	warnings := slices.Concat(excessiveTrust(settings), waysToToolkit, untrustedPlugins(settings))
	trusted := slices.Concat(settings.Request.TrustedNamespaces, settings.Request.TrustedPods)
	var finding diagnose.Finding
	switch {
	case len(warnings) > 0:
		finding = warnOfAll(policyCheck, warnings)
	case len(trusted) > 0:
		finding = policyCheck.OK(fmt.Sprintf("pods get only their allocation, unless they are privileged or trusted (%s)", strings.Join(trusted, ", ")))
	default:
		finding = policyCheck.OK("pods get only their allocation, unless they are privileged")
	}
	// Only the API server knows which namespaces exist, so always state the risk.
	if len(trusted) > 0 {
		finding.Found += "; whoever creates a trusted namespace that does not exist yet gets every GPU"
	}
	return finding
}

// excessiveTrust finds the settings that trust pods in namespaces that they do not name.
func excessiveTrust(settings gpu.Settings) []problem.Problem {
	if settings.Request.TrustPodEnv {
		return []problem.Problem{problem.Causef("any pod can take any GPU, because trust_pod_env is set").Remedyf("remove it from %s", config.Path)}
	}
	var warnings []problem.Problem
	for _, pattern := range settings.Request.TrustedPods {
		namespace, name, _ := strings.Cut(pattern, "/")
		if strings.ContainsAny(namespace, "*?[") {
			warnings = append(warnings, problem.Causef("anybody who can create a pod named %s in a namespace that matches %s can take any GPU", name, namespace).
				Remedyf("in trusted_pods, write the namespace of %q without a wildcard", pattern))
		}
	}
	return warnings
}

// untrustedPlugins finds the device plugin's and DRA driver's pods that would get no GPUs at their next start.
func untrustedPlugins(settings gpu.Settings) []problem.Problem {
	var warnings []problem.Problem
	privileged := pluginPods()
	for _, pod := range slices.Sorted(maps.Keys(privileged)) {
		namespace, name, _ := strings.Cut(pod, "/")
		if privileged[pod] || settings.Request.Trusts(namespace, name) {
			continue
		}
		// A DaemonSet ends the name of each pod with a random suffix.
		pattern := pod[:strings.LastIndex(pod, "-")+1] + "*"
		owner := "device plugin"
		if strings.HasPrefix(name, draPods) {
			owner = "DRA driver"
		}
		warnings = append(warnings, problem.Causef("the %s's pod %s is not trusted, so it gets no GPUs when it next starts, unless it is privileged", owner, pod).
			Remedyf("if that pod is yours, add %q to trusted_pods in %s", pattern, config.Path))
	}
	return warnings
}

// draPods begins the names of the chart's DRA driver's pods.
const draPods = "nvshim-dra-"

// pluginPods finds the pods on this node that are named like our DRA driver, our device plugin or NVIDIA's.
// It maps each "namespace/name" to whether the pod is known to be privileged.
func pluginPods() map[string]bool {
	pods := map[string]bool{}
	add := func(namespace, name, container string, privileged bool) {
		// The pod of our Helm chart is named after the release, but its container is always "plugin".
		isForGPUs := strings.Contains(name, "nvshim") || strings.Contains(name, "nvidia") || container == "plugin"
		if (isForGPUs && strings.Contains(name, "device-plugin")) || strings.HasPrefix(name, draPods) {
			pod := namespace + "/" + name
			pods[pod] = pods[pod] || privileged
		}
	}
	// kubelet keeps <namespace>_<pod>_<uid>/<container> even while the container cannot start.
	logFolders, _ := filepath.Glob("/var/log/pods/*_*_*/*")
	for _, folder := range logFolders {
		parts := strings.Split(filepath.Base(filepath.Dir(folder)), "_")
		add(parts[0], parts[1], filepath.Base(folder), false)
	}
	// The bundles show privilege, and the pods of a kubelet that keeps its logs elsewhere.
	for _, bundle := range bundles.All() {
		holding, _ := gpu.HoldingOf(bundle.Dir, func() *gpu.Inventory { return nil })
		if holding.Pod != nil {
			add(holding.Pod.Namespace, holding.Pod.Name, holding.Pod.Container, holding.Privileged)
		}
	}
	return pods
}
