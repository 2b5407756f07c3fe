package policy

import (
	"path"
	"slices"
)

// Policy holds the operator's settings on who may name devices, and where. The zero value is
// NVIDIA's default outside Kubernetes, and trusts only the default namespaces inside it.
type Policy struct {
	// IgnoreUnprivilegedEnv takes devices from the environment only if the container has
	// CAP_SYS_ADMIN.
	IgnoreUnprivilegedEnv bool
	// AcceptVolumeMounts lets mounts under request.MountFolder name devices.
	AcceptVolumeMounts bool
	// SwarmVariables replace NVIDIA_VISIBLE_DEVICES if one of them is set.
	SwarmVariables []string
	// TrustPodEnv lets every pod name devices, as a container outside Kubernetes can.
	TrustPodEnv bool
	// TrustedNamespaces hold the pods that may name devices even without TrustPodEnv. Nil
	// means DefaultTrustedNamespaces.
	TrustedNamespaces []string
	// TrustedPods are further pods that may, each written as "namespace/name". An entry is a
	// pattern for path.Match.
	TrustedPods []string
}

// DefaultTrustedNamespaces are where NVIDIA's own components usually run.
func DefaultTrustedNamespaces() []string {
	return []string{"kube-system", "gpu-operator", "nvidia-device-plugin"}
}

// Trusts reports whether the settings let a pod name its own devices.
func (p Policy) Trusts(namespace, name string) bool {
	namespaces := p.TrustedNamespaces
	if namespaces == nil {
		namespaces = DefaultTrustedNamespaces()
	}
	matches := func(pattern string) bool {
		matched, _ := path.Match(pattern, namespace+"/"+name)
		return matched
	}
	listed := slices.Contains(namespaces, namespace) || slices.ContainsFunc(p.TrustedPods, matches)
	return p.TrustPodEnv || (namespace != "" && listed)
}

// trusts reports whether a container may name its own devices. A privileged pod may, because
// it can open them all anyway. CAP_SYS_ADMIN is not enough, because it opens no device.
func (p Policy) trusts(c Container) bool {
	privileged := c.Spec.AllowsAllDevices() && !c.Spec.HasUserNamespace()
	return c.Pod == nil || privileged || p.Trusts(c.Pod.Namespace, c.Pod.Name)
}
