package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"nvshim/gpu"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/pipeline"
	"nvshim/internal/rootless"
)

// checkLimits says on which GPUs a memory limit can be enforced. A host without limits is not at
// fault, because a container that asks for one is refused with the same reason.
func checkLimits(check Check, inv *gpu.Inventory) Finding {
	var able, reasons []string
	for _, g := range inv.GPUs {
		if g.Fault != "" {
			continue
		}
		switch err := (pipeline.Pipeline{Root: kernel.Host}).CheckLimits(g, inv); {
		case err == nil:
			able = append(able, fmt.Sprint(g.Index))
		case !slices.Contains(reasons, err.Error()):
			reasons = append(reasons, err.Error())
		}
	}
	switch {
	case len(able) == 0 && len(reasons) == 0:
		return check.Skip("there is no usable GPU")
	case len(able) == 0:
		return check.Skip("not available, because " + strings.Join(reasons, "; also "))
	case rootless.Active():
		return check.Skip("only an engine that runs as root can set them")
	}
	controller, _ := kernel.Host.MemoryController()
	available := fmt.Sprintf("available on GPU %s, through the %s controller", strings.Join(able, ", "), controller)
	return check.OK(strings.Join(append([]string{available}, reasons...), "; but "))
}
