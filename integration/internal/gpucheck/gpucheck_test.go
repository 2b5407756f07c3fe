package gpucheck

import (
	"bytes"
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/capture"
)

func TestTheReportHidesWhatIdentifiesTheMachine(t *testing.T) {
	var r redactor
	r.hideHost("node7.example.org")
	r.hideSerials("    Serial Number    : 1650123456789\n    Chassis Serial Number : N/A\n")
	require.Equal(t,
		"[hidden] [hidden] node70 board [hidden], N/A, GPU-0123abcd-[hidden]\nSerial Number : [hidden]",
		r.redact("node7.example.org node7 node70 board 1650123456789, N/A, GPU-0123abcd-1111-2222-3333-444455556666\nSerial Number : 99887766"))
}

func TestOnlyALibraryThatIsNotTheDriversMayBeMissing(t *testing.T) {
	const missing = ": cannot open shared object file: No such file or directory\n"
	results := sortLoads("libcuda.so.1 0 libcuda.so.1 => /usr/lib/libcuda.so.1\n" +
		"libGLX_nvidia.so.0 1 libX11.so.6" + missing +
		"libEGL_nvidia.so.0 1 libnvidia-glsi.so.580.1" + missing +
		"libnew.so.1 1 libnew.so.1" + missing +
		"libnvidia-tls.so.580.1 139\n")
	require.Equal(t, 1, results.loaded)
	require.Equal(t, []string{"libGLX_nvidia.so.0 (libX11.so.6)"}, results.unmet)
	require.Len(t, results.failures, 3)
}

func TestAStepThatCannotBeStoppedIsLeftBehind(t *testing.T) {
	var messages bytes.Buffer
	r := &runner{ctx: t.Context(), job: job{StepLimit: 10 * time.Millisecond}, sender: &sender{encoder: json.NewEncoder(&messages)}}
	require.False(t, r.check("stuck", func(s *step) error {
		s.tell("so far")
		<-t.Context().Done()
		return nil
	}))
	var m message
	require.NoError(t, json.Unmarshal(messages.Bytes(), &m))
	require.Equal(t, capture.Fail, m.Step.Verdict)
	require.Equal(t, "so far\nno result within 10ms, and the step cannot be stopped", m.Step.Detail)
}
