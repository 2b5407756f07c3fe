package program

// These distributions of Kubernetes bring their own containerd, and keep it outside PATH.
const (
	K0sContainerd      = "/var/lib/k0s/bin/containerd"
	K3sContainerd      = "/var/lib/rancher/k3s/data/current/bin/containerd"
	MicroK8sContainerd = "/snap/microk8s/current/bin/containerd"
	RKE2Containerd     = "/var/lib/rancher/rke2/bin/containerd"
)
