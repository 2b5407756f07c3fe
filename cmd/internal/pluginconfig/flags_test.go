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
	t.Chdir(t.TempDir())
	const path = "config.yaml"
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
      - {name: nvidia.com/gpu, replicas: 16384}
      - {name: a100, replicas: 2, rename: half, devices: [0, GPU-a]}
      - {name: mig-1g.5gb, replicas: 2, devices: 3}
imex: {channelIDs: [0]}
exclude: [1, "0:1"]
`

func TestNVIDIAsFileIsReadHoweverItWasSaved(t *testing.T) {
	for _, c := range []struct{ name, text string }{
		{"plain", nvidiasFile},
		{"by Windows", "\ufeff" + strings.ReplaceAll(nvidiasFile, "\n", "\r\n")},
		{"between empty documents", strings.Replace(nvidiasFile, "version: v1", "--- # first", 1) + "---\n# the end\n---\n"},
		{"with keys in another case", strings.NewReplacer("exclude", "Exclude", "migStrategy", "MIGStrategy").Replace(nvidiasFile)},
		{"with the booleans of YAML 1.1", strings.NewReplacer("true", "yes", "false", "Off").Replace(nvidiasFile)},
		{"with quoted booleans", strings.NewReplacer("true", `"true"`, "false", `"false"`).Replace(nvidiasFile)},
		{"with anchors", strings.NewReplacer("{name: a100,", "&two {name: a100,", "{name: mig-1g.5gb, replicas: 2,", `{<<: *two, name: mig-1g.5gb, rename: "",`).Replace(nvidiasFile)},
	} {
		t.Run(c.name, func(t *testing.T) {
			config, err := configure(t, c.text, nil)
			require.NoError(t, err)
			require.Equal(t, deviceplugin.MIGMixed, config.MIGStrategy)
			require.True(t, config.GDS && !config.PassDeviceSpecs && config.IDsByIndex && config.OnePerContainer)
			require.Equal(t, []string{"envvar", "volume-mounts"}, config.ListStrategies)
			require.Equal(t, []deviceplugin.Naming{
				{Pattern: "*A100*", Name: "nvidia.com/a100", Source: "config.yaml, line 12, resources.gpus.pattern"},
			}, config.GPUNames)
			require.Equal(t, []deviceplugin.Sharing{
				{Name: "nvidia.com/gpu", Rename: "nvidia.com/gpu.shared", Replicas: 16384},
				{Name: "nvidia.com/a100", Rename: "nvidia.com/half", Replicas: 2, IDs: []string{"0", "GPU-a"}},
				{Name: "nvidia.com/mig-1g.5gb", Rename: "nvidia.com/mig-1g.5gb.shared", Replicas: 2, Count: 3},
			}, config.Sharing)
			require.Equal(t, []uint32{0}, config.IMEXChannels)
			require.Equal(t, []string{"1", "0:1"}, config.Exclude)
		})
	}
}

func TestExclusionsAreUnderstood(t *testing.T) {
	for _, c := range []struct{ claim, file, flag, ids string }{
		{claim: "an empty file has none"},
		{claim: "an empty key has none", file: "exclude:"},
		{claim: "an item may hold several", file: `exclude: ["0,1", "2, 3"]`, ids: "0 1 2 3"},
		{claim: "the list may be a single value", file: "exclude: 0,1", ids: "0 1"},
		{claim: "an id is not read as a number", file: "exclude: [47:00.0, 1:2, 010]", ids: "47:00.0 1:2 010"},
		{claim: "an id may be a CDI name", file: `exclude: ["nvidia.com/gpu=0"]`, flag: "NVIDIA.com/gpu=1:2", ids: "1:2 0"},
		{claim: "the flag adds to the file", file: "exclude: [0]", flag: "1, 2", ids: "1 2 0"},
	} {
		t.Run(c.claim, func(t *testing.T) {
			config, err := configure(t, c.file, nil, "--exclude-devices="+c.flag)
			require.NoError(t, err)
			require.Equal(t, c.ids, strings.Join(config.Exclude, " "))
		})
	}
}

func TestAFlagOverridesAVariableWhichOverridesTheFile(t *testing.T) {
	c, err := configure(t, nvidiasFile, map[string]string{"MIG_STRATEGY": "single", "DEVICE_LIST_STRATEGY": "cdi-cri", "DP_DISABLE_HEALTHCHECKS": "48"}, "--mig-strategy=none", "--fail-on-init-error=false")
	require.NoError(t, err)
	require.Equal(t, deviceplugin.MIGNone, c.MIGStrategy)
	require.Equal(t, []string{"cdi-cri"}, c.ListStrategies)
	require.Subset(t, c.IgnoredXids, []uint64{48, 13})
}

func TestAMistakeInTheFileIsRefusedWithItsLineAndKey(t *testing.T) {
	shared := func(keys string) string { return "sharing: {timeSlicing: {resources: [{" + keys + "}]}}" }
	const resources = "line 1, sharing.timeSlicing.resources"
	for _, c := range []struct{ name, text, message string }{
		{"a second document", "version: v1\n---\nexclude: [0]", `line 3, exclude: a "---" has begun a second YAML document`},
		{"a key twice", "flags: {}\nflags: {}", `line 2: mapping key "flags" already defined at line 1`},
		{"a key twice in different case", "exclude: [0]\nExclude:\n  - 1", "line 2, Exclude: line 1 has this key too"},
		{"a nested key twice", shared("name: gpu, replicas: 2, Replicas: 4"), resources + ".Replicas: line 1 has this key too"},
		{"broken YAML", "version: v1\nflags:\n\tgfd: {}", "line 3: found character that cannot start any token (not valid YAML)"},
		{"a list at the top", "- exclude", "line 1: the value cannot be a list"},
		{"an unknown key", "\nsharng:\n  mps: {}", "line 2, sharng: unknown key: use version, flags"},
		{"an unknown nested key", "flags: {plugin: {deviceIds: uuid}}", "line 1, flags.plugin.deviceIds: unknown key"},
		{"another version", "version: v2", `line 1, version: the value cannot be "v2": write v1`},
		{"MPS", "sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}", "line 1, sharing.mps: MPS is not supported"},
		{"an unknown choice", "flags: {migStrategy: both}", `line 1, flags.migStrategy: the value cannot be "both": write one of none, single, mixed`},
		{"no boolean", "flags: {gdsEnabled: maybe}", `line 1, flags.gdsEnabled: the value cannot be "maybe": write true or false`},
		{"a negative channel", "imex: {channelIDs: [-1]}", `line 1, imex.channelIDs: the value cannot be "-1"`},
		{"a malformed id", "exclude:\n  - 0\n  - nvidia1", `line 3, exclude: "nvidia1" is not the id of a GPU`},
		{"a PCI address that looks like a MIG index", `exclude: ["41:00"]`, `line 1, exclude: "41:00" is not the id of a GPU`},
		{"a range of ids", "exclude: [0-3]", `line 1, exclude: "0-3" is not the id of a GPU`},
		{"an empty id", `exclude: [""]`, `line 1, exclude: "" is not the id of a GPU`},
		{"an id that YAML takes for a key", "exclude:\n  - 0: 1", "line 2, exclude: the value cannot be a set of keys"},
		{"a name without a pattern", "resources: {gpus: [{name: a}]}", "line 1, resources.gpus: the item is incomplete"},
		{"a name without replicas", shared("name: gpu"), resources + ": the item is incomplete"},
		{"one replica", shared("name: gpu, replicas: 1"), resources + `.replicas: the value cannot be "1": write a number from 2 to 57344`},
		{"too many replicas", shared("name: gpu, replicas: 57345"), resources + `.replicas: the value cannot be "57345"`},
		{"a fraction of replicas", shared("name: gpu, replicas: 16.384"), resources + `.replicas: the value cannot be "16.384"`},
		{"replicas in words", shared("name: gpu, replicas: two"), resources + `.replicas: the value cannot be "two"`},
		{"another vendor's resource", shared("name: a/b, replicas: 2"), resources + `.name: "a/b" is not a resource name`},
		{"devices that are no count", shared("name: gpu, replicas: 2, devices: x"), resources + `.devices: the value cannot be "x"`},
		{"devices that are left empty", shared("name: gpu, replicas: 2, devices: "), resources + `.devices: the value cannot be ""`},
		{"an empty list of devices", shared("name: gpu, replicas: 2, devices: []"), resources + ".devices: the value cannot be a list"},
		{"a malformed device", shared("name: gpu, replicas: 2, devices: [x]"), resources + `.devices: "x" is not the id of a GPU`},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := configure(t, c.text, nil)
			require.ErrorContains(t, err, "config.yaml, "+c.message)
		})
	}
}

func TestAMistakeOutsideTheFileNamesItsFlagOrVariable(t *testing.T) {
	_, err := configure(t, "", nil, "--exclude-devices=0;1")
	require.ErrorContains(t, err, `--exclude-devices: "0;1" is not the id of a GPU`)
	_, err = configure(t, "flags: {migStrategy: none}", map[string]string{"MIG_STRATEGY": "both"})
	require.ErrorContains(t, err, `MIG_STRATEGY: the value cannot be "both"`)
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
	for _, keys := range flagKeys() {
		for key := range keys {
			require.Contains(t, string(manual), key+"`")
		}
	}
}
