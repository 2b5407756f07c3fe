package device

import (
	"errors"
	"strings"

	"nvshim/internal/problem"
)

// ErrWithheld is in every error that Withheld returns.
var ErrWithheld = errors.New("the driver is set not to create device nodes (ModifyDeviceFiles or DeviceFileModify is 0)")

// Withheld returns the error for nodes that the operator has removed from the host, or never made.
func Withheld(paths ...string) problem.Problem {
	// The capabilities of a host full of MIG devices would make the message too long to read.
	const shown = 8
	list := strings.Join(paths[:min(len(paths), shown)], ", ")
	if len(paths) > shown {
		list += " and more"
	}
	return problem.Causef("the host lacks %s, and %w", list, ErrWithheld).Remedyf("if the node is meant to be used, create it on the host")
}
