package node

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/cmd/internal/kube"
	"nvshim/internal/pluginstatus"
)

func TestWhichConfigANodeGets(t *testing.T) {
	for _, c := range []struct{ name, keys, label, defaultKey, chosen string }{
		{"the label comes first", "a b default", "a", "b", "a"},
		{"the chart's default comes next", "a b default", "", "b", "b"},
		{"then the key default", "a b default", "", "", "default"},
		{"then the only key", "a", "", "", "a"},
		{"an unknown label never falls back", "default", "a", "", ""},
		{"an unknown default never falls back", "a", "", "b", ""},
		{"several keys need a choice", "a b", "", "", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			configs := kube.ConfigMap{Data: map[string]string{}}
			for key := range strings.FieldsSeq(c.keys) {
				configs.Data[key] = ""
			}
			chosen, err := chooseConfig(configs, c.label, c.defaultKey)
			require.Equal(t, c.chosen, chosen)
			require.Equal(t, c.chosen == "", err != nil)
		})
	}
}

func TestEachChangeOfHealthIsOneEvent(t *testing.T) {
	var p pluginLink
	reasonsAfter := func(status pluginstatus.Status, published kube.Condition) (reasons []string) {
		for _, n := range p.takeStatus(status, true, published) {
			reasons = append(reasons, n.reason)
		}
		return reasons
	}
	faulty := pluginstatus.Status{Unhealthy: map[string]string{"GPU-1": "Xid 79"}}
	require.Equal(t, []string{"GPUUnhealthy"}, reasonsAfter(faulty, kube.Condition{}))
	require.Empty(t, reasonsAfter(faulty, kube.Condition{}))
	published := p.health()
	require.Equal(t, kube.False, published.Status)

	// A restart of the plugin returns no GPU, and one of the installer repeats no event.
	require.Empty(t, reasonsAfter(pluginstatus.Status{Starting: true}, published))
	require.Equal(t, kube.Unknown, p.health().Status)
	p = pluginLink{}
	require.Empty(t, reasonsAfter(faulty, published))

	require.Equal(t, []string{"GPUReturned"}, reasonsAfter(pluginstatus.Status{}, published))
	published = p.health()
	require.Equal(t, kube.True, published.Status)
	p = pluginLink{}
	require.Empty(t, reasonsAfter(pluginstatus.Status{}, published))
}

func TestThePluginCanSetOnlyLabelsThatDescribeGPUs(t *testing.T) {
	describing := map[string]string{
		"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB", "nvidia.com/cuda.driver-version.full": "550.163.01",
		"nvidia.com/mig-1g.5gb.engines.copy": "1", "nvidia.com/mig.strategy": "mixed",
		"nvidia.com/gpu.replica-memory": "10240", "nvidia.com/gpu.memory-limit": "scheduling-only",
	}
	require.Equal(t, describing, acceptedLabels(describing))
	require.Empty(t, acceptedLabels(map[string]string{
		readyLabel: "true", configLabel: "shared", "nvidia.com/mig.config": "all-1g.5gb", "nvidia.com/gpu.deploy.driver": "false",
		"nvidia.com/gpu.product": "two words", "nvidia.com/gpu.count": strings.Repeat("1", 64),
	}))
}
