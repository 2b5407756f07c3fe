package policy

import (
	"cmp"
	"strconv"
	"strings"

	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
)

// OptionalVariable lets a container that asks for the management device start without it.
const OptionalVariable = "NVSHIM_DRIVER_OPTIONAL"

// isOptional is never true for a container with GPUs of its own. Without the edits, nothing would
// check their nodes or limit their memory.
func (c *candidate) isOptional(req *request.Request) (bool, error) {
	if !req.Management || len(c.Allocation.IDs) > 0 || c.hasNodes() {
		return false, nil
	}
	value := strings.TrimSpace(c.Spec.Process.Env.Get(OptionalVariable))
	optional, err := strconv.ParseBool(cmp.Or(value, "false"))
	if err != nil {
		return false, problem.Invalidf("%s is %.80q", OptionalVariable, value).Remedyf(`set it to "true" or "false"`)
	}
	return optional, nil
}
