package dependents

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/cmd/internal/config"
)

func TestAPatternCoversThePodsThatAControllerCreatesNext(t *testing.T) {
	long := strings.Repeat("a", 52)
	for _, c := range []struct{ name, pod, pattern string }{
		{"a DaemonSet's suffix goes", "dcgm-exporter-x7k2p", "dcgm-exporter-*"},
		{"a Deployment's hash goes too", "web-5d8f7c9b4d-zq6lm", "web-*"},
		{"a CronJob's time goes too", "report-29976510-zq6lm", "report-*"},
		{"a StatefulSet's number stays", "trainer-0", "trainer-0"},
		{"a word of five letters stays", "model-train", "model-train"},
		{"a word before the suffix stays", "model-server-x7k2p", "model-server-*"},
		{"a name that was shortened loses the rest of its hash", long + "-5d8f7zq6lm", long + "*"},
		{"a shortened name never gives what looks like a regular expression", long + "aaaaa.zq6lm", long + "aaaaa*"},
	} {
		t.Run(c.name, func(t *testing.T) {
			losses := Losses{TrustedPods: patternsToTrust(nil, []Loss{{Container{PodNamespace: "ns", PodName: c.pod}, true}})}
			setting := "trusted_pods = " + losses.TrustedPodsText()
			require.Equal(t, `trusted_pods = ["ns/`+c.pattern+`"]`, setting)
			path := t.TempDir() + "/config.toml"
			require.NoError(t, os.WriteFile(path, []byte(setting), 0o600))
			require.NoError(t, config.CheckFile(path))
		})
	}
	t.Run("a name that is itself a pattern is left out", func(t *testing.T) {
		require.Empty(t, patternsToTrust(nil, []Loss{{Container{PodNamespace: "ns", PodName: "*"}, true}}))
	})
}

func TestANameIsShortAndPrintable(t *testing.T) {
	require.Equal(t, `pod ns/a\nb`, Container{PodNamespace: "ns", PodName: "a\nb"}.String())
	require.Equal(t, "container moby/0f0f0f0f0f0f", Container{Namespace: "moby", ID: strings.Repeat("0f", 32)}.String())
}
