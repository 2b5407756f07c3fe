package topology_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/topology"
)

func TestEveryTwoGPUsOfAGroupAreLinked(t *testing.T) {
	for _, c := range []struct {
		name   string
		linked func(a, b int) bool
		// firsts has, for each of eight GPUs, the first GPU of its group.
		firsts string
	}{
		{"no links", func(int, int) bool { return false }, "--------"},
		{"a switch", func(int, int) bool { return true }, "00000000"},
		{"bridged pairs", func(a, b int) bool { return a/2 == b/2 && a < 6 }, "002244--"},
		{"a cube mesh", func(a, b int) bool { return a/4 == b/4 || a%4 == b%4 }, "00004444"},
	} {
		t.Run(c.name, func(t *testing.T) {
			gpus := make([]device.GPU, len(c.firsts))
			wanted := map[string]string{}
			for i := range gpus {
				gpus[i] = device.GPU{Index: i, UUID: fmt.Sprint(i)}
				for j := range gpus {
					link := device.Link{To: j, PCIe: device.OneSwitch}
					if i != j && c.linked(i, j) {
						link.NVLinks = 1
					}
					gpus[i].Links = append(gpus[i].Links, link)
				}
				if first := c.firsts[i : i+1]; first != "-" {
					wanted[gpus[i].UUID] = first
				}
			}
			require.Equal(t, wanted, topology.NVLinkGroups(gpus))
		})
	}
}
