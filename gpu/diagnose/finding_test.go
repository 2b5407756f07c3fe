package diagnose

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/internal/problem"
)

func TestAFindingTakesItsFixFromTheErrorsRemedy(t *testing.T) {
	const check Check = "settings"
	badKey := problem.Causef("line 1: unknown key").Remedyf("write it as key: value")
	for _, c := range []struct {
		name       string
		err        error
		found, fix string
	}{
		{"a colon in the remedy stays in the fix", badKey, "line 1: unknown key", "write it as key: value"},
		{"words in front of a problem join its cause", fmt.Errorf("a.toml: %w", badKey), "a.toml: line 1: unknown key", "write it as key: value"},
		{"a plain error is not cut at its colon", errors.New("open a.toml: permission denied"), "open a.toml: permission denied", generalRemedy},
	} {
		t.Run(c.name, func(t *testing.T) {
			require.Equal(t, Finding{Check: check, Status: Fail, Found: c.found, Fix: c.fix}, check.FailWith(c.err))
			require.Equal(t, Finding{Check: check, Status: Warn, Found: c.found, Fix: c.fix}, check.WarnWith(c.err))
		})
	}
}
