package policy

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/request"
)

const allocatedMemory = request.AllocatedMemoryVariable + "="

func guarded(c *Container) {
	c.Spec.Mounts = append(c.Spec.Mounts, specs.Mount{Source: "/dev/null", Destination: request.GuardMount})
}

func throughCRI(c *Container) {
	c.Spec.Annotations = map[string]string{"io.kubernetes.cri.container-type": "container"}
}

func TestAContainerThatCanOpenItsGPUKeepsTheLimit(t *testing.T) {
	limited := allocated(devices+uuid, allocatedMemory+uuid+"=4096")
	for name, traits := range map[string][]trait{
		"an ordinary pod":             {},
		"with its own figure":         {env(allocatedMemory + uuid + "=9999")},
		"with no figure":              {env(allocatedMemory)},
		"declining with nodes":        {node, says("void")},
		"with a claim":                {claim(6)},
		"served through CDI":          {node, cdiApplied},
		"trusted, and asking for all": {pod("kube-system"), says("all")},
		"trusted, with --gpus":        {pod("kube-system"), node, gpusFlag},
		"privileged, saying void":     {privileged, says("void")},
		"privileged, saying none":     {privileged, says("none")},
		"privileged, naming another":  {privileged, says("1")},
	} {
		for variable, hard := range map[string]uint64{"": 4096, "8192": 4096, "1024": 1024} {
			decision, err := decide(Policy{}, append([]trait{pod("default"), limited, guarded, env(request.MemoryLimitVariable + "=" + variable)}, traits...)...)
			require.NoError(t, err, name)
			req := decision.Request
			require.NotNil(t, req, name)
			require.True(t, req.All || len(req.Allocated) > 0, name)
			limits, _ := req.LimitsOn(uuid)
			require.Equal(t, hard<<20, limits.Hard, name)
		}
	}
}

func TestALimitThatCannotBeReadFailsTheStart(t *testing.T) {
	trace := env(allocatedMemory + uuid + "=1")
	for _, c := range []struct {
		failure string
		traits  []trait
	}{
		{"has no GPU for it", []trait{guarded, says(uuid)}},
		{"has no GPU for it", []trait{throughCRI, trace, node, cdiApplied}},
		{"unreadable", []trait{guarded, unreadable, says(uuid)}},
		{"cannot read the GPU memory limit", []trait{allocated(allocatedMemory + uuid + "=4Gi")}},
		{"cannot read the GPU memory limit", []trait{allocated(allocatedMemory + "GPU-b=1")}},
	} {
		_, err := decide(Policy{}, append(c.traits, pod("kube-system"))...)
		require.ErrorContains(t, err, c.failure)
	}
	decision, err := decide(Policy{}, pod("default"), throughCRI, trace, claim(6))
	require.NoError(t, err, "the variable means nothing beside claims alone")
	require.Zero(t, decision)
}
