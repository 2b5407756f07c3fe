package probe

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
)

func TestAClosedGPUGetsItsIndexBackAndLinksFollow(t *testing.T) {
	gpus := []device.GPU{
		{Index: 0, BusID: "0000:01:00.0", Links: []device.Link{{To: 1}}},
		{Index: 1, BusID: "0000:04:00.0", Links: []device.Link{{To: 0}}},
		{Index: 2, BusID: "0000:02:00.0", Unlisted: true},
		{Index: 3, BusID: "0000:03:00.0", Unlisted: true},
	}
	restoreIndex(gpus, 3)
	require.Equal(t, []device.GPU{
		{Index: 0, BusID: "0000:01:00.0", Links: []device.Link{{To: 2}}},
		{Index: 1, BusID: "0000:03:00.0"},
		{Index: 2, BusID: "0000:04:00.0", Links: []device.Link{{To: 0}}},
		{Index: 3, BusID: "0000:02:00.0", Unlisted: true},
	}, gpus)
}
