// Package problem is the type that errors and `nvshim doctor` share: something that is
// wrong, with its cause and its remedy kept apart.
package problem

import (
	"errors"
	"fmt"
	"strings"
)

// Problem is an error that a person can fix. As text, it reads "cause: remedy".
type Problem struct {
	// Cause says what is wrong.
	Cause string `json:"cause"`
	// Remedy says what to do about it. It is empty if that is not known.
	Remedy string `json:"remedy,omitempty"`

	// wrapped holds the errors that Causef was given with %w.
	wrapped error
	invalid bool
}

// Causef begins a problem. It formats the cause as fmt.Errorf does, including %w.
func Causef(format string, args ...any) Problem {
	err := fmt.Errorf(format, args...)
	return Problem{Cause: err.Error(), wrapped: err}
}

// Invalidf is Causef for a problem that lies in what the caller asked for, and not in the host.
func Invalidf(format string, args ...any) Problem {
	p := Causef(format, args...)
	p.invalid = true
	return p
}

// Remedyf returns the problem with the given remedy.
func (p Problem) Remedyf(format string, args ...any) Problem {
	p.Remedy = fmt.Sprintf(format, args...)
	return p
}

func (p Problem) Error() string {
	if p.Remedy == "" {
		return p.Cause
	}
	return p.Cause + ": " + p.Remedy
}

// Unwrap lets errors.Is and errors.As see the errors inside the cause.
func (p Problem) Unwrap() error {
	return p.wrapped
}

// Of returns any error as a Problem with the same text. If err is a Problem, or only adds
// words in front of one, the result has that remedy. Otherwise it has none.
func Of(err error) Problem {
	inner, _ := errors.AsType[Problem](err)
	result := Problem{Cause: err.Error(), wrapped: err, invalid: inner.invalid}
	if cause, found := strings.CutSuffix(result.Cause, ": "+inner.Remedy); found && inner.Remedy != "" {
		result.Cause, result.Remedy = cause, inner.Remedy
	}
	return result
}

// IsInvalid reports whether err comes from Invalidf.
func IsInvalid(err error) bool {
	return Of(err).invalid
}
