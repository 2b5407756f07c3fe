package diagnose

import (
	"context"
	"fmt"
	"maps"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/gpu"
	"nvshim/gpu/internal/host/kubelet"
)

// HasKubelet reports whether this node has a kubelet, in which case the pod policy applies.
func HasKubelet(settings gpu.Settings) bool {
	return kubelet.At(settings.KubeletDir).Present()
}

// Checkpoint returns an error if the shim would be unable to read pods' allocations from
// kubelet's checkpoint file.
func Checkpoint(settings gpu.Settings) error {
	_, err := kubelet.At(settings.KubeletDir).Allocations("", "")
	return err
}

// Plugin checks that a device plugin, ours or another, offers GPUs to kubelet.
func Plugin(ctx context.Context, settings gpu.Settings) Finding {
	const check Check = "device plugin"
	dir := kubelet.At(settings.KubeletDir)
	if !dir.Present() {
		return check.Skip("this node has no kubelet")
	}
	answers := func(socket string) bool {
		conn, err := (&net.Dialer{Timeout: 2 * time.Second}).DialContext(ctx, "unix", socket)
		return err == nil && conn.Close() == nil
	}
	kubeletSocket := filepath.Join(string(dir), "kubelet.sock")
	if !answers(kubeletSocket) {
		return check.Fail("kubelet does not answer on "+kubeletSocket, "start kubelet")
	}
	sockets, _ := filepath.Glob(filepath.Join(string(dir), "*nv*.sock"))
	if !slices.ContainsFunc(sockets, answers) {
		return check.Fail("no NVIDIA device plugin answers in "+string(dir), "deploy the DaemonSet or start nvshim-device-plugin.service, and read its log")
	}
	var offered []string
	counts := dir.HealthyDevices()
	for _, resource := range slices.Sorted(maps.Keys(counts)) {
		if strings.HasPrefix(resource, "nvidia.com/") && counts[resource] > 0 {
			offered = append(offered, fmt.Sprint(counts[resource], " ", resource))
		}
	}
	if len(offered) == 0 {
		return check.Fail("kubelet knows no healthy nvidia.com device", "read the plugin's log")
	}
	return check.OK(strings.Join(offered, ", "))
}
