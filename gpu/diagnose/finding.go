// Package diagnose checks whether the host is ready to run GPU containers.
package diagnose

import (
	"cmp"

	"nvshim/internal/problem"
)

// Status is the outcome of a check.
type Status string

// The outcomes of a check.
const (
	OK Status = "ok"
	// Warn means that containers start, but are slower, less capable or less safe than they
	// could be.
	Warn Status = "warn"
	Fail Status = "fail"
	// Skip means that the check does not apply, or depends on one that failed.
	Skip Status = "skip"
)

// Check is the name of a check. Its methods build that check's findings.
type Check string

// Finding is the result of one check.
type Finding struct {
	Check  Check  `json:"check"`
	Status Status `json:"status"`
	Found  string `json:"found"`
	// Fix says what to do. It is set if Status is Warn or Fail.
	Fix string `json:"fix,omitempty"`
}

// OK returns the finding of a check that passed.
func (c Check) OK(found string) Finding {
	return Finding{Check: c, Status: OK, Found: found}
}

// Skip returns the finding of a check that was not run, with the reason.
func (c Check) Skip(why string) Finding {
	return Finding{Check: c, Status: Skip, Found: why}
}

// Warn returns a finding with the status Warn.
func (c Check) Warn(found, fix string) Finding {
	return Finding{Check: c, Status: Warn, Found: found, Fix: fix}
}

// Fail returns a finding with the status Fail.
func (c Check) Fail(found, fix string) Finding {
	return Finding{Check: c, Status: Fail, Found: found, Fix: fix}
}

// FailWith is Fail for an error. If the error comes from this project and has a remedy, the
// remedy becomes the fix. Any other error is reported whole, with a general fix.
func (c Check) FailWith(err error) Finding {
	return c.Fail(causeAndRemedy(err))
}

// WarnWith is like FailWith, but returns a finding with the status Warn.
func (c Check) WarnWith(err error) Finding {
	return c.Warn(causeAndRemedy(err))
}

// generalRemedy is the fix for an error that has no remedy of its own.
const generalRemedy = "correct what this message reports, then run nvshim doctor again"

func causeAndRemedy(err error) (cause, remedy string) {
	p := problem.Of(err)
	return p.Cause, cmp.Or(p.Remedy, generalRemedy)
}
