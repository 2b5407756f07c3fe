//go:build integration

package integration

import (
	"encoding/json"
	"os/exec"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/simgpu"
)

type placement struct{ ProfileID, Start, Size int }

// placementsIn returns those of GPU 1 in the output of `nvshim list --json`.
func (h *host) placementsIn(output string) []*placement {
	h.Helper()
	var listing struct {
		GPUs []struct {
			MIG []struct{ Placement *placement }
		}
	}
	h.NoError(json.Unmarshal([]byte(output), &listing), output)
	var placements []*placement
	for _, mig := range listing.GPUs[1].MIG {
		placements = append(placements, mig.Placement)
	}
	return placements
}

func (h *host) migPlacementIsKnown() {
	withMedia := other1g
	withMedia.Variant = "+me"
	h.NoError(simgpu.Partition(1, slice4g, slice2g, withMedia))
	expected := []*placement{{5, 0, 4}, {14, 4, 2}, {20, 6, 1}}
	h.Equal(expected, h.placementsIn(h.must("nvshim", "list", "--json")))

	// A trusted pod's container has neither CAP_SYS_ADMIN nor the capability to configure MIG.
	h.allocate(simgpu.GPUs()[0], &api.ContainerAllocateResponse{})
	nvshim, err := exec.LookPath("nvshim")
	h.NoError(err)
	program := oci.WithMounts([]specs.Mount{{Source: nvshim, Destination: "/usr/bin/nvshim", Type: "bind", Options: []string{"bind", "ro"}}})
	running := h.start(task{id: "c", spec: append(withGPUs(managementDevice), asPod("kube-system", "driver"), oci.WithCapabilities(nil), program)})
	h.Equal(expected, h.placementsIn(h.exec(running, "nvshim list --json")))

	h.NoError(simgpu.Partition(1, slice2g, withMedia))
	h.Equal(expected[1:], h.placementsIn(h.must("nvshim", "list", "--json")))
}

func TestTheProbeReportsTheAddressingModeOfAGPUThatHasOne(t *testing.T) {
	onGPUHost(t, func(h *host) {
		for mode, uuid := range uuidsAt(0, 1, 2) {
			h.NoError(simgpu.AddressingMode.Set(uuid, mode))
		}
		var listing struct {
			GPUs []struct{ AddressingMode string }
		}
		h.NoError(json.Unmarshal([]byte(h.must("nvshim", "list", "--json")), &listing))
		h.Equal([]struct{ AddressingMode string }{{"None"}, {"HMM"}, {"ATS"}, {""}}, listing.GPUs)
	})
}
