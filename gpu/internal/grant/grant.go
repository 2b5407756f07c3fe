// Package grant decides which GPUs a request gets.
package grant

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/request"
)

// Grant is what a container gets besides the driver.
type Grant struct {
	// GPUs are in index order, each once.
	GPUs []inventory.GPU
	// Withheld are faulty GPUs that "all" would otherwise have included.
	Withheld []inventory.GPU
}

// Decide resolves a request against the host's GPUs. One id that cannot be
// served fails the whole request.
func Decide(req request.Request, gpus []inventory.GPU) (Grant, error) {
	named := make([]bool, len(gpus))
	for _, id := range req.IDs {
		i := slices.IndexFunc(gpus, func(gpu inventory.GPU) bool {
			return id == strconv.Itoa(gpu.Index) || strings.EqualFold(id, gpu.UUID)
		})
		if i < 0 {
			return Grant{}, unknownGPU(id, gpus)
		}
		if gpus[i].Fault != "" {
			return Grant{}, fmt.Errorf("GPU %s is not usable (%s): request another GPU, and look for its Xid error in the kernel log", id, gpus[i].Fault)
		}
		named[i] = true
	}

	var grant Grant
	for i, gpu := range gpus {
		switch {
		case req.All && gpu.Fault != "":
			grant.Withheld = append(grant.Withheld, gpu)
		case req.All || named[i]:
			grant.GPUs = append(grant.GPUs, gpu)
		}
	}
	if req.All && len(grant.GPUs) == 0 {
		return Grant{}, fmt.Errorf("%s asks for all GPUs, but this host has no usable one: %s", request.DevicesVariable, noGPURemedy)
	}
	return grant, nil
}

const noGPURemedy = `check "nvshim list" and the kernel log, or set the variable to "void" to run without a GPU`

func unknownGPU(id string, gpus []inventory.GPU) error {
	var choices []string
	for _, gpu := range gpus {
		if gpu.Fault == "" {
			choices = append(choices, fmt.Sprintf("%d (%s)", gpu.Index, gpu.UUID))
		}
	}
	remedy := "this host has no usable GPU; " + noGPURemedy
	if len(choices) > 0 {
		remedy = `use "all", "none", or an index or UUID from ` + strings.Join(choices, ", ")
	}
	return fmt.Errorf("unknown GPU %.80q in %s: %s", id, request.DevicesVariable, remedy)
}
