package ocispec

import (
	"cmp"
	"strings"
)

// Pod identifies a container of a pod. A field is empty if the engine does not tell it.
type Pod struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	UID       string `json:"uid,omitempty"`
	Container string `json:"container,omitempty"`
}

// Pod returns nil for a container that was not created through CRI. pause is true for the
// container that only holds the pod's namespaces.
func (s *Spec) Pod() (pod *Pod, pause bool) {
	const containerd, crio = "io.kubernetes.cri.", "io.kubernetes.cri-o.ContainerType"
	a := s.Annotations
	byContainerd, byCRIO := a[containerd+"container-type"], a[crio]
	pod = &Pod{}
	switch {
	case byContainerd != "" && byCRIO != "":
		// An engine overwrites only its own annotations. So the pod has forged one of the two
		// sets, and we cannot tell which.
	case byContainerd != "":
		pod = &Pod{a[containerd+"sandbox-namespace"], a[containerd+"sandbox-name"], a[containerd+"sandbox-uid"], a[containerd+"container-name"]}
		pause = byContainerd == "sandbox"
	case byCRIO != "":
		pod = &Pod{a["io.kubernetes.pod.namespace"], a["io.kubernetes.pod.name"], a["io.kubernetes.pod.uid"], a["io.kubernetes.container.name"]}
		pause = byCRIO == "sandbox"
	case !s.InKubeletsCgroup():
		return nil, false
	}
	// cri-dockerd sets no annotations, and early releases of containerd 1.6 set no UID.
	if pod.UID == "" {
		uid, container := s.ownerOfTerminationLog()
		pod.UID, pod.Container = uid, cmp.Or(pod.Container, container)
	}
	return pod, pause
}

// InKubeletsCgroup reports whether the container's cgroup lies under kubelet's.
func (s *Spec) InKubeletsCgroup() bool {
	return strings.Contains(s.Linux.CgroupsPath, "kubepods")
}

// ownerOfTerminationLog finds the mount of …/pods/<uid>/containers/<name>/<file> that kubelet
// gives each container. A hostPath volume can imitate that path, so the uid must also be the
// one in the cgroup's path.
func (s *Spec) ownerOfTerminationLog() (uid, container string) {
	cgroup := strings.ReplaceAll(s.Linux.CgroupsPath, "_", "-")
	for _, mount := range s.Mounts {
		parts := strings.Split(mount.Source, "/")
		last := parts[max(0, len(parts)-5):]
		if len(last) == 5 && last[0] == "pods" && last[2] == "containers" && strings.Contains(cgroup, "pod"+last[1]) {
			return last[1], last[3]
		}
	}
	return "", ""
}
