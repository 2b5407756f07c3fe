package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The shim is executed four times per container, and pays for its imports each time.
func TestTheShimStaysFreeOfHeavyImports(t *testing.T) {
	// With cgo on, the listing shows which packages would use it.
	list := exec.Command("go", "list", "-tags", "no_grpc", "-deps", "-f", "{{.ImportPath}}{{if and .CgoFiles (not .Standard)}} C{{end}}", ".")
	list.Env = append(os.Environ(), "CGO_ENABLED=1")
	output, err := list.Output()
	require.NoError(t, err)
	imports := strings.Fields(string(output))
	require.Contains(t, imports, "nvshim/gpu")
	for _, heavy := range []string{"C", "google.golang.org/grpc", "net/http", "debug/elf", "github.com/cilium/ebpf"} {
		require.NotContains(t, imports, heavy)
	}
}
