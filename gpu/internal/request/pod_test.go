package request

import (
	"errors"
	"maps"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
)

// kubelet knows one container, main of the pod with the uid a-b.
type kubelet struct {
	absent      bool
	allocations []Allocation
	err         error
}

func (k kubelet) Present() bool { return !k.absent }

func (k kubelet) Allocations(podUID, container string) ([]Allocation, error) {
	if podUID != "a-b" || container != "main" {
		return nil, k.err
	}
	return k.allocations, k.err
}

func allocating(env ...string) kubelet {
	return kubelet{allocations: []Allocation{{Env: env}}}
}

func (s *Spec) inPod(namespace string) *Spec {
	const cri = "io.kubernetes.cri."
	s.Annotations = map[string]string{cri + "container-type": "container", cri + "sandbox-namespace": namespace, cri + "sandbox-uid": "a-b", cri + "container-name": "main"}
	return s
}

func (s *Spec) withNode(minor int64, rule specs.LinuxDeviceCgroup) *Spec {
	s.Linux.Devices = append(s.Linux.Devices, specs.LinuxDevice{Path: "/dev/any", Type: "c", Major: 195, Minor: minor})
	s.Linux.Resources.Devices = append(s.Linux.Resources.Devices, rule)
	return s
}

func ruleFor(minor int64) specs.LinuxDeviceCgroup {
	return specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(195)), Minor: &minor, Access: "rw"}
}

var allowAll = specs.LinuxDeviceCgroup{Allow: true, Access: "rwm"}

func TestWhoseWordCountsInAPod(t *testing.T) {
	greedy := func() *Spec { return specWith(devices + "all").inPod("default") }
	with := func(spec *Spec, change func(*Spec)) *Spec {
		change(spec)
		return spec
	}
	crio := map[string]string{"io.kubernetes.cri-o.ContainerType": "container", "io.kubernetes.pod.uid": "a-b", "io.kubernetes.container.name": "main"}
	one := allocating(devices + "GPU-a")
	for name, c := range map[string]struct {
		spec     *Spec
		policy   Policy
		kubelet  kubelet
		expected string // the list, or "" for no request
	}{
		"no allocation":               {spec: greedy()},
		"a legacy image":              {spec: specWith(legacyVariable + "=9.0").inPod("default")},
		"CAP_SYS_ADMIN":               {spec: greedy().withSysAdmin()},
		"mounts of the pod's own":     {spec: greedy().mounting("/dev/null", "all"), policy: Policy{AcceptVolumeMounts: true}},
		"a node without a rule":       {spec: greedy().withNode(2, ruleFor(3))},
		"an allocation":               {spec: greedy(), kubelet: one, expected: "GPU-a"},
		"an allocation through CDI":   {spec: greedy(), kubelet: allocating(devices + "void")},
		"allocations of two plugins":  {spec: greedy(), kubelet: kubelet{allocations: append(allocating(devices+"0").allocations, one.allocations...)}, expected: "0,GPU-a"},
		"an allocation given up":      {spec: specWith(devices + "none").inPod("default"), kubelet: one, expected: "none"},
		"no kubelet":                  {spec: greedy(), kubelet: kubelet{absent: true}, expected: "all"},
		"privileged":                  {spec: greedy().withNode(2, allowAll), expected: "all"},
		"a trusted namespace":         {spec: greedy().inPod("gpu-operator"), expected: "all"},
		"no trusted namespace":        {spec: greedy().inPod("kube-system"), policy: Policy{TrustedNamespaces: []string{}}},
		"every pod trusted":           {spec: greedy(), policy: Policy{TrustPodEnv: true}, expected: "all"},
		"trusted, but not its env":    {spec: greedy().inPod("kube-system"), policy: Policy{IgnoreUnprivilegedEnv: true}, kubelet: one, expected: "GPU-a"},
		"trusted, but not its mounts": {spec: specWith(devices+MountFolder).mounting("/dev/null", "0").inPod("kube-system"), kubelet: one, expected: "GPU-a"},
		"privileged in a user namespace": {spec: with(greedy().withNode(2, allowAll), func(s *Spec) {
			s.Linux.Namespaces = []specs.LinuxNamespace{{Type: specs.UserNamespace}}
		})},
		"the pause container": {policy: Policy{TrustPodEnv: true}, spec: with(greedy(), func(s *Spec) { s.Annotations["io.kubernetes.cri.container-type"] = "sandbox" })},
		"CRI-O":               {spec: with(greedy(), func(s *Spec) { s.Annotations = crio }), kubelet: one, expected: "GPU-a"},
		"CRI-O with containerd's annotations forged": {spec: with(greedy().inPod("kube-system"), func(s *Spec) { maps.Copy(s.Annotations, crio) })},
		"cri-dockerd": {kubelet: one, expected: "GPU-a", spec: with(specWith(devices+"all"), func(s *Spec) {
			s.Linux.CgroupsPath = "kubepods-poda_b.slice:docker:id"
			s.Mounts = []specs.Mount{{Source: "/var/lib/kubelet/pods/other/containers/main/1"}, {Source: "/var/lib/kubelet/pods/a-b/containers/main/1"}}
		})},
	} {
		reading, err := Read(c.spec, c.policy, c.kubelet)
		require.NoError(t, err, name)
		if c.expected == "" {
			require.Nil(t, reading.Request, name)
		} else {
			require.Equal(t, c.expected, reading.Request.List(), name)
		}
	}
}

func TestNodesInTheSpecNeedNoCheckpointButExtrasDo(t *testing.T) {
	broken := kubelet{err: errors.New("unreadable")}
	reading, err := Read(specWith(devices+"GPU-a").inPod("default").withNode(2, ruleFor(2)).withNode(255, ruleFor(255)), Policy{}, broken)
	require.NoError(t, err)
	require.Equal(t, Reading{Request: &Request{Source: AllocationSource, Minors: []uint32{2}}}, reading)

	_, err = Read(specWith(devices+"GPU-a").inPod("default"), Policy{}, broken)
	require.ErrorIs(t, err, broken.err)

	wishful := specWith(devices+"all", "NVIDIA_GDS=enabled", "NVIDIA_MOFED=enabled", imexVariable+"=1", migConfigVariable+"=all").withSysAdmin()
	reading, err = Read(wishful.inPod("default").withNode(2, ruleFor(2)), Policy{}, allocating(devices+"0,1", "NVIDIA_GDS=enabled"))
	require.NoError(t, err)
	require.Equal(t, &Request{Source: AllocationSource, Minors: []uint32{2}, Extras: Extras{GDS: true}}, reading.Request)
	require.Len(t, reading.Denials, 2)
	for _, denial := range reading.Denials {
		require.Contains(t, denial, "trust_pod_env")
	}
}
