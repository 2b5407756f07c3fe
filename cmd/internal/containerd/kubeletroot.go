package containerd

import (
	"cmp"

	"nvshim/cmd/internal/process"
)

// KubeletRoot returns the --root-dir of the running kubelet, or else the usual one on this kind of host.
func (d Daemon) KubeletRoot() string {
	for _, kubelet := range process.Named("kubelet") {
		if root := kubelet.PathFlag("root-dir"); root != "" {
			return root
		}
	}
	return cmp.Or(d.Host.KubeletRoot, DefaultKubeletRoot)
}
