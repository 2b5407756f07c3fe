package policy

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/request"
)

func TestOnlyTheManagementDeviceAloneIsOptional(t *testing.T) {
	trusted, manages, optional := pod("kube-system"), says(request.ManagementDevice), env(OptionalVariable+"=true")
	for name, c := range map[string]struct {
		traits   []trait
		optional bool
	}{
		"a trusted pod":          {[]trait{trusted, manages, optional}, true},
		"outside Kubernetes":     {[]trait{sysAdmin, manages, optional}, true},
		"without the variable":   {[]trait{trusted, manages}, false},
		"with the value false":   {[]trait{trusted, manages, env(OptionalVariable + "=false")}, false},
		"another request":        {[]trait{trusted, says("all"), optional}, false},
		"an untrusted pod":       {[]trait{pod("default"), manages, optional}, false},
		"with an allocation":     {[]trait{trusted, allocated(), manages, optional}, false},
		"with nodes to check on": {[]trait{trusted, node, manages, optional}, false},
	} {
		decision, err := decide(Policy{}, c.traits...)
		require.NoError(t, err, name)
		require.Equal(t, c.optional, decision.Optional, name)
	}
	_, err := decide(Policy{}, trusted, manages, env(OptionalVariable+"=yes"))
	require.ErrorContains(t, err, `NVSHIM_DRIVER_OPTIONAL is "yes"`)
	_, err = decide(Policy{}, manages, optional)
	require.ErrorContains(t, err, "CAP_SYS_ADMIN")
}
