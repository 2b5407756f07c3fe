package deviceplugin

import (
	"fmt"
	"maps"

	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/internal/claim"
)

// claimed follows the devices that the DRA driver has prepared for claims. kubelet does not count
// those as allocated, so the plugin withholds them like devices that are held under old ids.
type claimed struct {
	dir  claim.Dir
	held heldIDs
	err  error
}

// refresh reports whether anything has changed.
func (c *claimed) refresh() bool {
	held, err := heldByClaims(c.dir)
	changed := !maps.Equal(held, c.held) || fmt.Sprint(err) != fmt.Sprint(c.err)
	c.held, c.err = held, err
	return changed
}

// heldByClaims returns units whose resource names the claim, and so is not one of the plugin's.
func heldByClaims(dir claim.Dir) (heldIDs, error) {
	records, err := dir.Records()
	if len(records) == 0 || err != nil {
		return nil, err
	}
	bootID, err := kernel.Host.BootID()
	held := heldIDs{}
	for _, record := range records {
		for _, h := range record.Occupied(bootID) {
			held[kubelet.Unit{Resource: "the DRA claim " + record.String() + " (" + dir.Path(record.UID) + ")", ID: h.UUID}] = true
		}
	}
	return held, err
}

func union(a, b heldIDs) heldIDs {
	both := heldIDs{}
	maps.Copy(both, a)
	maps.Copy(both, b)
	return both
}
