//go:build integration && node

package integration

import (
	"slices"
	"strings"
	"testing"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/simgpu"
)

func TestNodeWithSELinuxEnforcing(t *testing.T) {
	var cases []nodeCase
	for _, c := range slices.Concat([]nodeCase{
		{"a GPU pod is confined", gpuPodIsConfined},
		{"device nodes are labelled by name", nodesAreLabelledByName},
		{"a spell in permissive mode leaves no harm", permissiveSpellIsHarmless},
	}, nodeCases) {
		cases = append(cases, nodeCase{c.name, withoutDenials(c.run)})
	}
	onEmulatedNode(t, true, append(cases,
		nodeCase{"a user namespace is denied the host's nodes", boundNodesAreDenied},
		nodeCase{"the driver's tools start only from a shell", toolsAreNoEntrypoint}))
}

// denials lists what SELinux has refused to containers, and to those of the product's programs that
// run outside containerd's permissive domain.
func (n emulatedNode) denials() string {
	n.Helper()
	return n.sh(`sed -n -E '/denied.*(comm="(nvshim|containerd-shim)|scontext=[^ ]*:(container_t|spc_t):).*permissive=0/p' /var/log/audit/audit.log`)
}

// withoutDenials also finds a denial from which the program has recovered.
func withoutDenials(run func(n emulatedNode)) func(n emulatedNode) {
	return func(n emulatedNode) {
		earlier := n.denials()
		run(n)
		n.Equal("Enforcing", n.sh("getenforce"))
		n.Empty(strings.TrimPrefix(n.denials(), earlier))
	}
}

func gpuPodIsConfined(n emulatedNode) {
	const confined = `^system_u:system_r:container_t:s0:c\d+,c\d+`
	n.startGPUPod(pod{name: "confined"})
	n.Regexp(confined, n.exec("confined", "cat /proc/1/attr/current"))
	n.Regexp(confined, n.exec("confined", "cat /proc/self/attr/current"), "an exec")

	// What the runtime and its hook have added belongs to this container alone.
	labels := strings.Fields(n.exec("confined", "stat --format=%C / /dev/nvidiactl /usr/lib/nvidia-host /usr/lib/nvidia-host/lib/libcuda.so.1 "+
		"/etc/ld.so.cache /proc/driver/nvidia/params"))
	n.Regexp(`:container_file_t:s0:c\d+,c\d+$`, labels[0])
	n.Len(slices.Compact(labels), 1, labels)

	n.Contains(n.exec("confined", "cd /usr/lib/nvidia-host; check load lib/*.so.*; cat share/*.json firmware/*"), "simulated firmware")
}

// guest-policy.cil has the rules for these names.
func nodesAreLabelledByName(n emulatedNode) {
	n.Equal(slices.Repeat([]string{"system_u:object_r:xserver_misc_device_t:s0"}, 3),
		strings.Fields(n.sh("stat --format=%C /dev/nvidiactl /dev/nvidia-uvm /dev/nvidia0")))
}

// Operators switch to permissive mode to look into a problem, and then relabel and switch back.
func permissiveSpellIsHarmless(n emulatedNode) {
	driverFiles := "/usr/bin/nvidia-smi " + simgpu.LibraryDir() + "/*." + simgpu.Version
	labels := n.sh("stat --format='%n %C' " + driverFiles)
	defer n.sh("setenforce 1; restorecon -F " + driverFiles)

	n.sh("setenforce 0")
	granted := n.startGPUPod(pod{name: "permissive"})
	n.sh("setenforce 1")
	n.Equal(granted, n.exec("permissive", report))
	n.sh("restorecon -R /var/lib/containerd-shim-nvidia")
	n.Equal(labels, n.sh("stat --format='%n %C' "+driverFiles))
}

// In a user namespace runc binds the host's nodes, which keep their labels. Debian's policy has no
// boolean that lets containers use them, and the runtime must not get around the policy.
func boundNodesAreDenied(n emulatedNode) {
	n.apply(pod{name: "userns", limits: oneGPU, spec: "hostUsers: false,"}.String())
	n.Empty(n.reportOf("userns"))
	n.Equal("/dev/nvidiactl: Permission denied", n.exec("userns", "check open /dev/nvidiactl"))
	n.Contains(n.denials(), `name="nvidiactl" dev="devtmpfs"`)
}

// Debian's policy lets a container's first program be only a file of the container itself.
func toolsAreNoEntrypoint(n emulatedNode) {
	n.startGPUPod(pod{name: "direct"})
	_, err := cluster.Kubectl("", "exec", "direct", "--", "nvidia-smi")
	n.ErrorContains(err, "permission denied")
	n.Contains(n.denials(), "{ entrypoint }")
	n.Contains(n.exec("direct", "exec nvidia-smi"), "UUID")
}
