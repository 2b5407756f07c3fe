package grant

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request"
)

var (
	first  = inventory.GPU{Index: 0, UUID: "GPU-aa", Minor: 2}
	lost   = inventory.GPU{Index: 1, Fault: "GPU is lost"}
	third  = inventory.GPU{Index: 2, UUID: "GPU-cc", Minor: 0}
	onHost = []inventory.GPU{first, lost, third}
)

func ids(ids ...string) request.Request {
	return request.Request{IDs: ids}
}

func TestGrants(t *testing.T) {
	for name, c := range map[string]struct {
		request request.Request
		grant   Grant
	}{
		"the driver alone":            {ids(), Grant{}},
		"an index is not a minor":     {ids("0"), Grant{GPUs: []inventory.GPU{first}}},
		"duplicates collapse":         {ids("2", "gpu-CC", "GPU-aa", "2"), Grant{GPUs: []inventory.GPU{first, third}}},
		"all leaves out a faulty GPU": {request.Request{All: true}, Grant{GPUs: []inventory.GPU{first, third}, Withheld: []inventory.GPU{lost}}},
	} {
		grant, err := Decide(c.request, onHost)
		require.NoError(t, err, name)
		require.Equal(t, c.grant, grant, name)
	}
}

func TestOneBadIDRefusesTheWholeRequest(t *testing.T) {
	for id, message := range map[string]string{
		"3":     `unknown GPU "3" in NVIDIA_VISIBLE_DEVICES: use "all", "none", or an index or UUID from 0 (GPU-aa), 2 (GPU-cc)`,
		"GPU-a": `unknown GPU "GPU-a"`,
		"0\n1":  `unknown GPU "0\n1"`,
		"1":     "GPU 1 is not usable (GPU is lost)",
	} {
		grant, err := Decide(ids("0", id), onHost)
		require.ErrorContains(t, err, message)
		require.Empty(t, grant)
	}
}

func TestAllNeedsOneUsableGPU(t *testing.T) {
	_, err := Decide(request.Request{All: true}, []inventory.GPU{lost})
	require.ErrorContains(t, err, "no usable one")
}
