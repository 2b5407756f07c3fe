package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The shim is executed four times per container, and pays for its imports each time.
func TestTheShimStaysFreeOfHeavyImports(t *testing.T) {
	output, err := exec.Command("go", "list", "-tags", "no_grpc", "-deps", ".").Output()
	require.NoError(t, err)
	imports := strings.Fields(string(output))
	require.Contains(t, imports, "nvshim/gpu")
	for _, heavy := range []string{"github.com/NVIDIA/go-nvml/pkg/nvml", "google.golang.org/grpc", "net/http", "debug/elf", "github.com/cilium/ebpf"} {
		require.NotContains(t, imports, heavy)
	}
}
