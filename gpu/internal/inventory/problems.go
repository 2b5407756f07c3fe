package inventory

import (
	"strings"

	"nvshim/internal/problem"
)

// The probe's messages and the stored files hold each error and warning as one text, "cause:
// remedy", which is all that a program of an earlier release reads. The remedy is repeated
// under a key of its own, so that later releases can tell where the cause ends.

// failure is an error as it is sent and stored. Error is empty if there was none.
type failure struct {
	Error  string `json:"error,omitempty"`
	Remedy string `json:"remedy,omitempty"`
}

func failureOf(err error) failure {
	return failure{Error: err.Error(), Remedy: problem.Of(err).Remedy}
}

func (f failure) problem() problem.Problem {
	cause, found := strings.CutSuffix(f.Error, ": "+f.Remedy)
	if !found || f.Remedy == "" {
		return problem.Problem{Cause: f.Error}
	}
	return problem.Problem{Cause: cause, Remedy: f.Remedy}
}

// WarningsOf returns the inventory's warnings, each with its cause and its remedy apart.
func WarningsOf(inv *Inventory) []problem.Problem {
	var warnings []problem.Problem
	for _, text := range inv.Warnings {
		warnings = append(warnings, failure{Error: text, Remedy: inv.Remedies[text]}.problem())
	}
	return warnings
}

func (inv *Inventory) addWarnings(warnings []problem.Problem) {
	for _, warning := range warnings {
		if inv.Remedies == nil {
			inv.Remedies = map[string]string{}
		}
		inv.Warnings = append(inv.Warnings, warning.Error())
		inv.Remedies[warning.Error()] = warning.Remedy
	}
}
