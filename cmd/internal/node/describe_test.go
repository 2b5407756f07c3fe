package node

import (
	"errors"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"nvshim/cmd/internal/kube"
)

func TestWhatTheNodeShowsOfThePluginsConfig(t *testing.T) {
	typo := errors.New("unknown key")
	for _, c := range []struct {
		name           string
		plugin         pluginLink
		label          labelChoice
		status, reason string
	}{
		{"a good config lets the plugin start", pluginLink{hasConfig: true}, setLabel, kube.True, "Installed"},
		{"a bad first config holds the label back", pluginLink{configErr: typo}, keepLabel, kube.False, reasonBadConfig},
		{"a bad later config leaves the node ready", pluginLink{hasConfig: true, configErr: typo}, setLabel, kube.True, reasonBadConfig},
		{"the plugin's own refusal shows too", pluginLink{hasConfig: true, refusal: "unknown key"}, setLabel, kube.True, reasonBadConfig},
	} {
		t.Run(c.name, func(t *testing.T) {
			d := describe(progress{phase: installed, label: setLabel}, c.plugin, true)
			require.Equal(t, c.label, d.label)
			require.Equal(t, c.plugin.hasConfig, d.isSettled)
			require.Len(t, d.conditions, 1)
			require.Equal(t, []string{c.status, c.reason}, []string{d.conditions[0].Status, d.conditions[0].Reason})
		})
	}
}

func TestANewInstallerChangesNothingBeforeItKnowsTheNode(t *testing.T) {
	node := kube.Node{Metadata: kube.Metadata{
		Labels:      map[string]string{readyLabel: "true", "nvidia.com/gpu.count": "4"},
		Annotations: map[string]string{ownedAnnotation: "nvidia.com/gpu.count"},
	}}
	d := describe(progress{}, pluginLink{}, true)
	patch := d.patchFor(node)
	require.Empty(t, patch.Labels)
	require.Empty(t, patch.Annotations)
	require.Empty(t, d.conditions)
	require.False(t, d.isSettled)
}

func TestOnlyTheInstallersOwnGPULabelsAreTakenOff(t *testing.T) {
	node := kube.Node{Metadata: kube.Metadata{
		Labels: map[string]string{
			"nvidia.com/gpu.count": "4", "nvidia.com/gpu.replicas": "3", "nvidia.com/gpu.memory": "81920", "nvidia.com/gpu.deploy.client": "true",
		},
		Annotations: map[string]string{ownedAnnotation: "nvidia.com/gpu.count,nvidia.com/gpu.replicas,nvidia.com/gpu.deploy.client"},
	}}
	patch := description{gpuLabels: map[string]string{"nvidia.com/gpu.count": "4", "nvidia.com/gpu.product": "A100"}}.patchFor(node)
	require.Equal(t, map[string]*string{"nvidia.com/gpu.replicas": nil, "nvidia.com/gpu.product": new("A100")}, patch.Labels)
	require.Equal(t, map[string]*string{ownedAnnotation: new("nvidia.com/gpu.count,nvidia.com/gpu.product")}, patch.Annotations)
}

func TestAMessageStaysShortText(t *testing.T) {
	message := shorten("\x1b[2J\n" + strings.Repeat("ü", 1000))
	require.True(t, utf8.ValidString(message))
	require.NotRegexp(t, "[\x1b\n]", message)
	require.Less(t, len(message), 1024)
}
