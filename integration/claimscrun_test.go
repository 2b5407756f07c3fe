//go:build integration && engines

package integration

import (
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/node"
)

func TestEngineCrunRunsTheHookOnceForEachClaim(t *testing.T) {
	onCrunHost(t, func(h *host, cruns []string) {
		oldVersion := withSpec(func(spec *specs.Spec) { spec.Version = oldSpecVersion })
		h.onEachDriverLayout(func() {
			for _, crun := range cruns {
				h.twoClaimsGiveWhatOneCDIFileWould(func(devices oci.SpecOpts) task {
					return task{
						id: nextExecID(), runtime: node.StockRuntime, runtimeOptions: &runcoptions.Options{BinaryName: crun},
						spec: []oci.SpecOpts{devices, oci.WithRootFSReadonly(), oldVersion},
					}
				})
			}
		})
	})
}
