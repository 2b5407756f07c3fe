//go:build integration

package integration

import (
	"strings"
	"testing"

	"nvshim/integration/internal/gpucheck"
)

func TestTheHardwareCheckFailsOnGPUsThatCannotCompute(t *testing.T) {
	onGPUHost(t, func(h *host) {
		archive := h.TempDir() + "/image.tar"
		h.NoError(gpucheck.PackImage(archive))
		var report strings.Builder
		h.EqualError(gpucheck.Run(&report, archive), "4 checks failed")
		h.Contains(report.String(), `PASS GPU 3: nvidia-smi shows it alone
PASS GPU 3: the kernel allows it and denies the others
FAIL GPU 3: CUDA adds two vectors
     cuInit failed with CUDA error 100
`)
		h.Contains(report.String(), "Simulated GPU")
	})
}
