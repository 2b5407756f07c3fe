package pipeline_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/pipeline"
)

func TestWhichContainersOfCRIThePodPolicyCovers(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	now := newBoot(t, random, randomHardware(random))
	for _, c := range []struct {
		name, namespace, kind, cgroup string
		getsGPUs                      bool
	}{
		{name: "crictl's container on a host without a kubelet gets what it asks for", namespace: "default", kind: "container", cgroup: "/k8s.io/id", getsGPUs: true},
		{name: "a wrong kubelet_dir does not make a pod trusted", namespace: "default", kind: "container", cgroup: "/kubepods/id"},
		{name: "a trusted pod gets what it asks for", namespace: "kube-system", kind: "container", cgroup: "/kubepods/id", getsGPUs: true},
		{name: "its pause container gets nothing", namespace: "kube-system", kind: "sandbox", cgroup: "/kubepods/id"},
	} {
		t.Run(c.name, func(t *testing.T) {
			spec := scenario{Namespace: c.namespace, Where: inImage, List: "all"}.spec(&api.ContainerAllocateResponse{})
			spec.Linux.CgroupsPath, spec.Annotations["io.kubernetes.cri.container-type"] = c.cgroup, c.kind
			final, err := start(t, pipeline.Pipeline{Root: now.root, Kubelet: kubelet.Dir(t.TempDir() + "/absent")}, now, spec)
			require.NoError(t, err)
			require.Equal(t, c.getsGPUs, len(now.openNodes(final)) > 0)
		})
	}
}
