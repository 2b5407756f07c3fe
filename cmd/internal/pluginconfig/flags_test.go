package pluginconfig

import (
	"os"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/deviceplugin"
)

func configure(t *testing.T, file string, env map[string]string, args ...string) (deviceplugin.Config, error) {
	t.Helper()
	path := t.TempDir() + "/config.yaml"
	require.NoError(t, os.WriteFile(path, []byte(file), 0o600))
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags := Define(set)
	require.NoError(t, set.Parse(append(args, "--config-file", path)))
	return flags.Config(func(variable string) string { return env[variable] })
}

const nvidiasFile = `version: v1
flags:
  migStrategy: mixed
  failOnInitError: true
  nvidiaDriverRoot: /
  gdsEnabled: true
  plugin:
    passDeviceSpecs: false
    deviceListStrategy: [envvar, volume-mounts]
    deviceIDStrategy: index
resources:
  gpus: [{pattern: "*A100*", name: a100}]
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
      - {name: nvidia.com/gpu, replicas: 4}
      - {name: a100, replicas: 2, rename: half, devices: [0, GPU-a]}
      - {name: mig-1g.5gb, replicas: 2, devices: 3}
imex: {channelIDs: [0]}
exclude: [1, "0:1"]
`

func TestNVIDIAsFileIsReadHoweverItWasSaved(t *testing.T) {
	for _, text := range []string{nvidiasFile, "\ufeff" + strings.ReplaceAll(nvidiasFile, "\n", "\r\n")} {
		c, err := configure(t, text, nil)
		require.NoError(t, err)
		require.Equal(t, deviceplugin.MIGMixed, c.MIGStrategy)
		require.True(t, c.GDS && !c.PassDeviceSpecs && c.IDsByIndex && c.OnePerContainer)
		require.Equal(t, []string{"envvar", "volume-mounts"}, c.ListStrategies)
		require.Equal(t, []deviceplugin.Naming{{Pattern: "*A100*", Name: "nvidia.com/a100"}}, c.GPUNames)
		require.Equal(t, []deviceplugin.Sharing{
			{Name: "nvidia.com/gpu", Rename: "nvidia.com/gpu.shared", Replicas: 4},
			{Name: "nvidia.com/a100", Rename: "nvidia.com/half", Replicas: 2, IDs: []string{"0", "GPU-a"}},
			{Name: "nvidia.com/mig-1g.5gb", Rename: "nvidia.com/mig-1g.5gb.shared", Replicas: 2, Count: 3},
		}, c.Sharing)
		require.Equal(t, []uint32{0}, c.IMEXChannels)
		require.Equal(t, []string{"1", "0:1"}, c.Exclude)
	}
}

func TestAFlagBeatsAVariableWhichBeatsTheFile(t *testing.T) {
	c, err := configure(t, nvidiasFile, map[string]string{"MIG_STRATEGY": "single", "DEVICE_LIST_STRATEGY": "cdi-cri", "DP_DISABLE_HEALTHCHECKS": "48"}, "--mig-strategy=none", "--fail-on-init-error=false")
	require.NoError(t, err)
	require.Equal(t, deviceplugin.MIGNone, c.MIGStrategy)
	require.Equal(t, []string{"cdi-cri"}, c.ListStrategies)
	require.Subset(t, c.IgnoredXids, []uint64{48, 13})
}

func TestWhatCannotBeHonouredIsNamed(t *testing.T) {
	for text, complaint := range map[string]string{
		"sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}": "sharing.mps is not supported",
		"version: v2":                        `the version is "v2"`,
		"sharng: {}":                         `unknown key "sharng"`,
		"flags: {plugin: {deviceIds: uuid}}": `unknown key "flags.plugin.deviceIds"`,
		"flags: {migStrategy: both}":         `the mig-strategy cannot be "both": use none, single, mixed`,
		"flags: {gdsEnabled: maybe}":         `flags.gdsEnabled cannot be "maybe"`,
		"flags: {}\nflags: {}":               "not valid YAML",
		"resources: {gpus: [{name: a}]}":     "has no pattern",
		"imex: {channelIDs: [-1]}":           "is not an IMEX channel",
		"sharing: {timeSlicing: {resources: [{name: gpu, replicas: 1}]}}":             "must be 2 to 57344",
		"sharing: {timeSlicing: {resources: [{name: gpu, replicas: two}]}}":           "replicas cannot be a string",
		"sharing: {timeSlicing: {resources: [{name: a/b, replicas: 2}]}}":             "is not a resource name",
		"sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2, devices: x}]}}": `must be "all", a count or a list`,
	} {
		_, err := configure(t, text, nil)
		require.ErrorContains(t, err, complaint, text)
	}
}

func TestTheManualHasEveryFlagAndKey(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/kubernetes.md")
	require.NoError(t, err)
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	Define(set)
	set.VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			require.Contains(t, string(manual), "`--"+flag.Name+"`")
		}
	})
	for key := range fileKeys() {
		require.Contains(t, string(manual), key[strings.LastIndex(key, ".")+1:]+"`")
	}
}
