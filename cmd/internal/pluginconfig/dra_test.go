package pluginconfig

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"
)

func parseDRA(t *testing.T, arguments string, variables map[string]string) (DRA, error) {
	t.Helper()
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags := DefineDRA(set)
	require.NoError(t, set.Parse(strings.Fields(arguments)))
	return flags.Config(func(name string) string { return variables[name] })
}

func TestDRAFlagsOverrideTheirVariables(t *testing.T) {
	dra, err := parseDRA(t, "--kubelet-root=/k --exclude-devices=1", map[string]string{
		"NODE_NAME": "n", "KUBELET_ROOT": "/other", "SHARING": "true", "SHARING_FALLBACK": "scheduling-only", "MIG_STRATEGY": "the plugin's",
	})
	require.NoError(t, err)
	require.Equal(t, []string{"n", "/k/pod-resources/kubelet.sock", DefaultDRAListen}, []string{dra.NodeName, dra.Node.PodResourcesSocket, dra.Node.Listen})
	require.Equal(t, []string{"1"}, dra.Node.Exclude)
	require.True(t, dra.Options.Sharing && dra.Options.SchedulingOnly)
}

func TestBadDRAFlagsAreNamed(t *testing.T) {
	for _, c := range []struct{ arguments, named string }{
		{"--node-name=", "NODE_NAME"},
		{"--sharing-fallback=scheduling", "--sharing-fallback"},
		{"--host-state=/state", "--host-programs"},
		{"--host-state=/state --host-settings=/c --host-cgroups=/g --host-programs=bin", "an absolute path"},
		{"--host-state=/state --host-settings=/c --host-programs=/bin", "--host-cgroups"},
		{"--kubelet-root=kubelet", "--kubelet-root"},
		{"--exclude-devices=first", "--exclude-devices"},
		{"--probe-interval=1ms", "--probe-interval"},
	} {
		t.Run(c.arguments, func(t *testing.T) {
			_, err := parseDRA(t, c.arguments, map[string]string{"NODE_NAME": "n"})
			require.ErrorContains(t, err, c.named)
		})
	}
}
