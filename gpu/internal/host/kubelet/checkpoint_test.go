package kubelet

import (
	"encoding/base64"
	"fmt"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/request"
)

func dirWith(t *testing.T, content string) Dir {
	t.Helper()
	dir := t.TempDir()
	fixture.File(t, dir+"/kubelet_internal_checkpoint", content)
	return Dir(dir)
}

func checkpointOf(response []byte) string {
	return fmt.Sprintf(`{"Data":{"PodDeviceEntries":[{"PodUID":"uid","ContainerName":"main","AllocResp":%q}]},"Checksum":1}`, base64.StdEncoding.EncodeToString(response))
}

func TestAnAllocationIsWhatKubeletsTypesEncoded(t *testing.T) {
	response, err := proto.Marshal(&api.ContainerAllocateResponse{
		Envs:        map[string]string{"A": "b=c"},
		Mounts:      []*api.Mount{{ContainerPath: "/in", HostPath: "/dev/null", ReadOnly: true}},
		Annotations: map[string]string{"not": "env"},
	})
	require.NoError(t, err)
	dir := dirWith(t, checkpointOf(response))
	allocations, err := dir.Allocations("uid", "main")
	require.NoError(t, err)
	require.Equal(t, []request.Allocation{{Env: []string{"A=b=c"}, Mounts: []specs.Mount{{Destination: "/in", Source: "/dev/null"}}}}, allocations)

	for _, other := range [][2]string{{"uid", "sidecar"}, {"other", "main"}} {
		allocations, err = dir.Allocations(other[0], other[1])
		require.NoError(t, err)
		require.Empty(t, allocations)
	}
}

func TestOnlyAMissingCheckpointMeansNoAllocation(t *testing.T) {
	allocations, err := Dir(t.TempDir()).Allocations("uid", "main")
	require.NoError(t, err)
	require.Empty(t, allocations)
	for _, content := range []string{"", "{}", `{"Data":`, checkpointOf([]byte{0x0a, 0x05, 0x01})} {
		_, err := dirWith(t, content).Allocations("uid", "main")
		require.ErrorContains(t, err, "is unreadable", content)
	}
}
