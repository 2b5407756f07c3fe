package hookargs

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
)

func TestASharesHookKeepsTheFormThatStoredCDIFilesHave(t *testing.T) {
	share := Share{ID: "claim/share,1", UUID: "GPU-a", Bytes: 1 << 30}
	hook := ShareHook("/nvshim", "/nvml.so", share)
	require.Equal(t, []string{"/nvshim", "nvidia-limit-memory", "--nvml=/nvml.so", "--share=GPU-a,1073741824,claim/share,1"}, hook.Args)

	foreign := specs.Hook{Args: []string{"other", "verb", "--share=1"}}
	shares, err := SharesIn([]specs.Hook{foreign, LimitHook("/nvshim", "/nvml.so", 0, 1, []string{"GPU-a"}), hook})
	require.NoError(t, err)
	require.Equal(t, []Share{share}, shares)
}
