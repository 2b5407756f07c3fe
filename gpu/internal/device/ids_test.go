package device

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const digits = "01234567-89ab-cdef-0123-456789abcdef"

func TestTheFormOfAnID(t *testing.T) {
	for _, c := range []struct {
		name, ids             string
		wellFormed, mig, uuid bool
	}{
		{name: "indices and addresses name whole GPUs", ids: "0 07 gpu1 47:00.0 0000:3B:00.0", wellFormed: true},
		{name: "pairs of indices name MIG devices", ids: "0:1 MIG2:03", wellFormed: true, mig: true},
		{name: "the start of a UUID is no UUID", ids: "GPU-0123 gpu-AB", wellFormed: true},
		{name: "a replica's id is no UUID", ids: "GPU-" + digits + "-1", wellFormed: true},
		{name: "a GPU's UUID", ids: "GPU-" + digits, wellFormed: true, uuid: true},
		{name: "a MIG device's UUID, new or old", ids: "MIG-" + digits + " MIG-GPU-" + digits + "/1/0", wellFormed: true, mig: true, uuid: true},
		{name: "lists and other words name nothing", ids: "0,1 all mig0 nvidia0 GPU- -1 0000:47:00.1"},
	} {
		t.Run(c.name, func(t *testing.T) {
			for id := range strings.FieldsSeq(c.ids) {
				require.Equal(t, []bool{c.wellFormed, c.mig, c.uuid}, []bool{IsWellFormed(id), IsMIG(id), IsUUID(id)}, id)
			}
		})
	}
}

func TestPartOfAnAddressIsNotTakenForAMIGIndex(t *testing.T) {
	require.False(t, IsWellFormed("41:00"))
	require.False(t, IsWellFormed("0000:41"))
}

func TestAnAddressWithoutADomainIsInDomainZero(t *testing.T) {
	gpus := []GPU{{UUID: "GPU-a", BusID: "0001:47:00.0"}, {Index: 1, UUID: "GPU-b", BusID: "0000:47:00.0"}}
	found, err := Find("47:00.0", "a test", gpus)
	require.NoError(t, err)
	require.Equal(t, "GPU-b", found.UUID())
}
