package kubelet

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWhichPodACgroupBelongsTo(t *testing.T) {
	const uid, other, static = "0b2f6d1e-7c3a-4e55-9a10-5d6e7f8a9b0c", "ffffffff-7c3a-4e55-9a10-5d6e7f8a9b0c", "0123456789abcdef0123456789abcdef"
	slice := "kubepods-burstable-pod" + strings.ReplaceAll(uid, "-", "_") + ".slice"
	for _, c := range []struct{ claim, cgroups, expected string }{
		{"the cgroupfs driver names the pod", "0::/kubepods/burstable/pod" + uid + "/1f2e\n", uid},
		{"the systemd driver writes underscores", "0::/kubepods.slice/kubepods-burstable.slice/" + slice + "/cri-containerd-1f2e.scope\n", uid},
		{"a path from another cgroup namespace is enough", "0::/../../" + slice + "/cri-containerd-1f2e.scope\n", uid},
		{"any hierarchy of cgroup v1 may tell", "5:rdma:/\n4:memory:/kubepods/pod" + uid + "/1f2e\n0::/\n", uid},
		{"a static pod's UID has no dashes", "0::/kubepods/pod" + static + "/1f2e\n", static},
		{"a container cannot pass for another pod", "0::/kubepods/pod" + uid + "/1f2e/pod" + other + "\n", uid},
		{"Podman's container is no pod", "0::/machine.slice/libpod-" + static + static + ".scope\n", ""},
		{"a service is no pod", "0::/system.slice/display-manager.service\n", ""},
	} {
		t.Run(c.claim, func(t *testing.T) { require.Equal(t, c.expected, podInCgroups(c.cgroups)) })
	}
}
