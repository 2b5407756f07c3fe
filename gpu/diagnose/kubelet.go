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
	"nvshim/internal/claim"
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

// Plugin is PluginOrDRA for a kubelet with the default --root-dir.
func Plugin(ctx context.Context, settings gpu.Settings) Finding {
	return PluginOrDRA(ctx, settings, filepath.Dir(kubelet.DefaultDir))
}

// PluginOrDRA checks that a device plugin or a DRA driver, ours or another, offers GPUs to kubelet.
// kubeletRoot is kubelet's --root-dir.
func PluginOrDRA(ctx context.Context, settings gpu.Settings, kubeletRoot string) Finding {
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
		registry := filepath.Join(kubeletRoot, "plugins_registry")
		drivers, _ := filepath.Glob(filepath.Join(registry, claim.Driver+"-*.sock"))
		if slices.ContainsFunc(drivers, answers) {
			return check.OK("none is needed, because the DRA driver " + claim.Driver + " serves this node")
		}
		return check.Fail("no NVIDIA device plugin answers in "+string(dir)+", and no DRA driver in "+registry,
			"deploy the DaemonSet, or start nvshim-device-plugin.service or nvshim-dra.service, and read its log")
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
