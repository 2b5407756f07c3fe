package problem

import (
	"errors"
	"fmt"
	"io/fs"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOf(t *testing.T) {
	missing := Causef("no file (%w)", fs.ErrNotExist).Remedyf("write %s: one line is enough", "a.toml")
	for _, c := range []struct {
		name          string
		err           error
		cause, remedy string
	}{
		{"colons in a remedy do not move the split", missing, "no file (file does not exist)", missing.Remedy},
		{"words in front join the cause", fmt.Errorf("load: %w", missing), "load: no file (file does not exist)", missing.Remedy},
		{"a problem in the middle of a text gives no remedy", fmt.Errorf("(%w) twice", missing), "(" + missing.Error() + ") twice", ""},
		{"the outer remedy counts", Causef("(%w)", missing).Remedyf("retry"), "(" + missing.Error() + ")", "retry"},
		{"a plain error is not cut at its colon", errors.New("open x: permission denied"), "open x: permission denied", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := Of(c.err)
			require.Equal(t, []string{c.cause, c.remedy}, []string{p.Cause, p.Remedy})
			require.EqualError(t, p, c.err.Error())
		})
	}
	require.ErrorIs(t, missing, fs.ErrNotExist)
}

func TestOnlyInvalidfMarksAProblemAsInvalid(t *testing.T) {
	require.True(t, IsInvalid(fmt.Errorf("start: %w", Invalidf("bad id").Remedyf("use another"))))
	require.False(t, IsInvalid(Causef("no driver")))
	require.False(t, IsInvalid(errors.New("plain")))
}
