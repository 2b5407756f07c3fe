package pluginconfig

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAConfigGetsTheCDIStrategyAndKeepsAllElse(t *testing.T) {
	for _, c := range []struct{ name, content, expected, refusal string }{
		{name: "the sections are added", content: "exclude: ['47:00.0']", expected: "{exclude: ['47:00.0'], flags: {plugin: {deviceListStrategy: cdi-cri}}}"},
		{name: "a file of comments is empty", content: "# nothing\n", expected: "{flags: {plugin: {deviceListStrategy: cdi-cri}}}"},
		{name: "an empty section is filled", content: "---\nflags:\n", expected: "{flags: {plugin: {deviceListStrategy: cdi-cri}}}"},
		{
			name:     "another strategy is replaced, in any case",
			content:  "Flags: {migStrategy: mixed, plugin: {deviceliststrategy: [envvar]}}",
			expected: "{Flags: {migStrategy: mixed, plugin: {deviceliststrategy: cdi-cri}}}",
		},
		{name: "a merged section is not hidden", content: "<<: {flags: {migStrategy: mixed}}", refusal: "shared"},
		{name: "a device that CDI lacks is refused", content: "flags: {gdsEnabled: true}", refusal: "has no GDS"},
	} {
		t.Run(c.name, func(t *testing.T) {
			edited, err := ForPod("shared", []byte(c.content), true)
			if c.refusal != "" {
				require.ErrorContains(t, err, c.refusal)
				return
			}
			require.NoError(t, err)
			require.YAMLEq(t, c.expected, string(edited))
		})
	}
}

func TestAConfigForAPodIsCheckedAndOtherwiseLeftAlone(t *testing.T) {
	content, err := ForPod("shared", []byte(nvidiasFile), false)
	require.NoError(t, err)
	require.Equal(t, nvidiasFile, string(content))
	_, err = ForPod("shared", []byte("flags: {migStrategy: both}"), false)
	require.ErrorContains(t, err, "shared, line 1, flags.migStrategy: ")
	_, err = ForPod("shared", []byte("\n"), false)
	require.ErrorContains(t, err, "shared is empty")
}
