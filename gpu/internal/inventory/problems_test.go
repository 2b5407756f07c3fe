package inventory

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/internal/problem"
)

func TestAnEarlierReleaseStillFindsTheWholeErrorUnderItsKey(t *testing.T) {
	encoded, err := json.Marshal(report{failure: failureOf(problem.Causef("no driver").Remedyf("install it"))})
	require.NoError(t, err)
	require.JSONEq(t, `{"error": "no driver: install it", "remedy": "install it"}`, string(encoded))
}

func TestATextWithoutAStoredRemedyIsKeptWhole(t *testing.T) {
	whole := problem.Problem{Cause: "no driver: install it"}
	for _, c := range []struct{ name, encoded string }{
		{"an earlier release stores no remedy", `{"error": "no driver: install it"}`},
		{"a remedy that does not end the text is ignored", `{"error": "no driver: install it", "remedy": "reboot"}`},
	} {
		t.Run(c.name, func(t *testing.T) {
			var result report
			require.NoError(t, json.Unmarshal([]byte(c.encoded), &result))
			require.Equal(t, whole, result.problem())
		})
	}
	require.Equal(t, []problem.Problem{whole}, WarningsOf(&Inventory{Warnings: []string{whole.Cause}}))
	fromStderr, _ := readStderr(warningPrefix + whole.Cause + "\n")
	require.Equal(t, []problem.Problem{whole}, fromStderr)
}
