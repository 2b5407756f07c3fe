// Package diagnose checks the host's side of running GPU containers.
package diagnose

import "strings"

// Status is the outcome of a check.
type Status string

// The outcomes.
const (
	OK Status = "ok"
	// Warn means that containers start, but worse or less safely than they could.
	Warn Status = "warn"
	Fail Status = "fail"
	// Skip means that the check does not apply, or depends on one that failed.
	Skip Status = "skip"
)

// Check names a check, and makes its findings.
type Check string

// Finding is the result of one check.
type Finding struct {
	Check  Check  `json:"check"`
	Status Status `json:"status"`
	Found  string `json:"found"`
	// Fix is set for Warn and Fail.
	Fix string `json:"fix,omitempty"`
}

// OK returns a finding of that status.
func (c Check) OK(found string) Finding {
	return Finding{Check: c, Status: OK, Found: found}
}

// Skip returns a finding of that status.
func (c Check) Skip(why string) Finding {
	return Finding{Check: c, Status: Skip, Found: why}
}

// Warn returns a finding of that status.
func (c Check) Warn(found, fix string) Finding {
	return Finding{Check: c, Status: Warn, Found: found, Fix: fix}
}

// Fail returns a finding of that status.
func (c Check) Fail(found, fix string) Finding {
	return Finding{Check: c, Status: Fail, Found: found, Fix: fix}
}

// FailWith takes one of this project's errors, which read "cause: remedy".
func (c Check) FailWith(err error) Finding {
	return c.Fail(split(err))
}

// WarnWith is FailWith for a warning.
func (c Check) WarnWith(err error) Finding {
	return c.Warn(split(err))
}

func split(err error) (cause, remedy string) {
	text := err.Error()
	if i := strings.LastIndex(text, ": "); i >= 0 {
		return text[:i], text[i+len(": "):]
	}
	return text, "look for NVRM messages in the kernel log"
}
