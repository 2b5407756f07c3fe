package ocispec

import (
	"maps"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
)

func TestWhichPodASpecBelongsTo(t *testing.T) {
	const cri = "io.kubernetes.cri."
	containerd := map[string]string{
		cri + "container-type": "container", cri + "sandbox-namespace": "team", cri + "sandbox-name": "job", cri + "sandbox-uid": "a-b", cri + "container-name": "main",
	}
	crio := map[string]string{"io.kubernetes.cri-o.ContainerType": "container", "io.kubernetes.pod.uid": "a-b", "io.kubernetes.container.name": "main"}
	both := maps.Clone(containerd)
	maps.Copy(both, crio)
	logs := []specs.Mount{{Source: "/var/lib/kubelet/pods/other/containers/forged/1"}, {Source: "/var/lib/kubelet/pods/a-b/containers/main/1"}}
	for _, c := range []struct {
		name        string
		annotations map[string]string
		cgroup      string
		pod         *Pod
		pause       bool
	}{
		{name: "a plain container belongs to none", cgroup: "/default/id"},
		{name: "containerd tells all", annotations: containerd, pod: &Pod{"team", "job", "a-b", "main"}},
		{name: "CRI-O has annotations of its own", annotations: crio, pod: &Pod{UID: "a-b", Container: "main"}},
		{name: "neither set counts if a pod forges the other", annotations: both, pod: &Pod{}},
		{name: "the pause container is told apart", annotations: map[string]string{cri + "container-type": "sandbox"}, pod: &Pod{}, pause: true},
		{name: "without annotations, the log that matches the cgroup tells", cgroup: "kubepods-poda_b.slice:docker:id", pod: &Pod{UID: "a-b", Container: "main"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			spec := Spec{Annotations: c.annotations, Mounts: logs}
			spec.Linux.CgroupsPath = c.cgroup
			pod, pause := spec.Pod()
			require.Equal(t, c.pod, pod)
			require.Equal(t, c.pause, pause)
		})
	}
}

func TestWhichGPUsTheRulesLeaveOpen(t *testing.T) {
	type rules = []specs.LinuxDeviceCgroup
	rule := func(allow bool, minor int64, access string) specs.LinuxDeviceCgroup {
		return specs.LinuxDeviceCgroup{Allow: allow, Type: "c", Major: new(int64(gpuMajor)), Minor: &minor, Access: access}
	}
	denyAll, allowAll := specs.LinuxDeviceCgroup{Access: "rwm"}, specs.LinuxDeviceCgroup{Allow: true, Access: "rwm"}
	for _, c := range []struct {
		name       string
		rules      rules
		open       int
		privileged bool
	}{
		{name: "a rule opens its GPU, and the control node is none", rules: rules{denyAll, rule(true, 3, "rw"), rule(true, 255, "rw")}, open: 1},
		{name: "a later rule overrides an earlier one", rules: rules{rule(true, 3, "rw"), denyAll}},
		{name: "the right to make nodes opens none", rules: rules{denyAll, rule(true, -1, "m")}},
		{name: "a wildcard opens every minor", rules: rules{denyAll, rule(true, -1, "rw")}, open: firstControlMinor},
		{name: "allowing everything is privilege", rules: rules{denyAll, allowAll}, open: firstControlMinor, privileged: true},
		{name: "an exception ends that privilege", rules: rules{allowAll, rule(false, 3, "rwm")}, open: firstControlMinor - 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			var spec Spec
			spec.Linux.Resources.Devices = c.rules
			require.Len(t, spec.OpenGPUs(), c.open)
			require.Equal(t, c.privileged, spec.AllowsAllDevices())
		})
	}
}

func TestOnlyNVIDIAsHooksMeanThatCDIWasApplied(t *testing.T) {
	for path, expected := range map[string]bool{"/usr/bin/nvidia-ctk": true, "/usr/bin/nvidia-cdi-hook": true, "/usr/bin/other": false} {
		spec := Spec{Hooks: specs.Hooks{CreateContainer: []specs.Hook{{Path: path}}}}
		require.Equal(t, expected, spec.EditedThroughCDI(), path)
	}
}
