package pluginconfig

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/deviceplugin"
)

const entry = "sharing:\n  timeSlicing:\n    resources:\n      - name: gpu\n        replicas: 2\n        "

func TestAReplicasMemoryIsReadAsItWasMeant(t *testing.T) {
	for text, mebibytes := range map[string]uint64{
		"10Gi": 10240, `"10Gi"`: 10240, "10 Gi": 10240, "10\u00a0Gi": 10240, "10GiB": 10240, "10gi": 10240, "010Gi": 10240, "10240Mi": 10240,
		"1.5Gi": 1536, ".5Gi": 512, "1Ti": 1 << 20, "2048Ki": 2, "10G": 9536, "500M": 476, "1.9Mi": 1,
	} {
		config, err := configure(t, entry+"memory: "+text, nil)
		require.NoError(t, err, text)
		require.Equal(t, mebibytes<<20, config.Sharing[0].Memory, text)
	}
}

func TestAnUnclearMemoryIsRefusedWithItsLineAndKey(t *testing.T) {
	for _, text := range []string{
		"10GB", "10g", "500m", "10240", "10737418240", "1e9", "0", "0Gi", "-1Gi", "1Ki", "null", "~", "", `""`, "1,5Gi", "Gi", "25%",
		"999999999999999Ti", "[10Gi]", "{size: 10Gi}",
	} {
		_, err := configure(t, entry+"memory: "+text, nil)
		require.ErrorContains(t, err, "config.yaml, line 6, sharing.timeSlicing.resources.memory: the value cannot be", text)
	}
}

func TestTheFallbackNeedsAKnownValueAndAMemory(t *testing.T) {
	config, err := configure(t, entry+"fallback: Scheduling-Only\n        memory: 1Gi", nil)
	require.NoError(t, err)
	require.Equal(t, deviceplugin.FallbackSchedulingOnly, config.Sharing[0].Fallback)

	_, err = configure(t, entry+"fallback: true\n        memory: 1Gi", nil)
	require.ErrorContains(t, err, `line 6, sharing.timeSlicing.resources.fallback: the value cannot be "true": write one of none, whole, scheduling-only`)
	_, err = configure(t, entry+"fallback: whole", nil)
	require.ErrorContains(t, err, "line 6, sharing.timeSlicing.resources.fallback: the item has no memory")
}
