// Package pluginconfig reads the device plugin's settings as NVIDIA's plugin does:
// a flag overrides an environment variable, and a variable overrides the config file.
package pluginconfig

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/log"
	"github.com/spf13/pflag"

	"nvshim/gpu"
	"nvshim/gpu/deviceplugin"
	"nvshim/internal/problem"
)

// DefaultListen is the address of the metrics and of /healthz.
const DefaultListen = "127.0.0.1:9435"

// Flags holds the plugin's flags, and turns them into its Config.
type Flags struct {
	set    *pflag.FlagSet
	config deviceplugin.Config
	// sources says where each flag got its value, unless that was the command line.
	sources map[string]string
	// firstContent is the config file as Config has read it.
	firstContent []byte
	// warnings are about the config file.
	warnings []string

	// HostSettings is the value of --host-settings, once Config has succeeded.
	HostSettings string

	// These flags need more work before they fit into config.
	configFile, idStrategy, policy string
	ignoredXids, criticalXids      []string
	exclude, imexChannels          []string
}

// Define adds the flags to set.
func Define(set *pflag.FlagSet) *Flags {
	f := newFlags()
	set.AddFlagSet(f.set)
	// These flags have no effect. They are accepted so that NVIDIA's command lines keep working.
	for _, name := range []string{
		"fail-on-init-error", "driver-root", "nvidia-driver-root", "dev-root", "driver-root-ctr-path",
		"container-driver-root", "mps-root", "nvidia-cdi-hook-path", "device-discovery-strategy",
	} {
		set.String(name, "", "")
		_ = set.MarkDeprecated(name, "and has no effect")
	}
	set.Lookup("fail-on-init-error").NoOptDefVal = "true"
	return f
}

func newFlags() *Flags {
	own := pflag.NewFlagSet("", pflag.ContinueOnError)
	f := &Flags{set: own, sources: map[string]string{}}
	c := &f.config
	own.StringVar(&f.configFile, "config-file", "", "a config file in the format of NVIDIA's device plugin")
	own.StringVar(&c.MIGStrategy, "mig-strategy", deviceplugin.MIGNone, "how to offer MIG devices: none, single or mixed")
	own.StringSliceVar(&f.exclude, "exclude-devices", nil, "GPUs or MIG devices not to offer, by index, UUID or PCI address")
	own.StringVar(&f.policy, "shared-devices-allocation-policy", "distributed", "how to choose replicas and MIG devices: distributed or packed")
	own.StringSliceVar(&c.ListStrategies, "device-list-strategy", []string{deviceplugin.ListInEnv}, "how to pass the devices to the runtime: some of envvar, volume-mounts, cdi-annotations and cdi-cri")
	own.StringVar(&f.idStrategy, "device-id-strategy", "uuid", "how to name the devices to the runtime: uuid or index")
	own.BoolVar(&c.PassDeviceSpecs, "pass-device-specs", true, "give kubelet the device nodes too")
	own.StringVar(&c.CDIAnnotationPrefix, "cdi-annotation-prefix", "cdi.k8s.io/", "the prefix of the annotations of the cdi-annotations strategy")
	own.StringVar(&c.CDIFile, "cdi-file", "/var/run/cdi/nvshim-device-plugin.json", "where the CDI strategies describe the devices")
	own.BoolVar(&c.GDS, "gds-enabled", false, "give containers GPUDirect Storage")
	own.BoolVar(&c.MOFED, "mofed-enabled", false, "give containers the InfiniBand devices")
	own.BoolVar(&c.GDRCopy, "gdrcopy-enabled", false, "give containers GDRCopy")
	own.StringSliceVar(&f.imexChannels, "imex-channel-ids", nil, "IMEX channels that containers get")
	own.BoolVar(&c.IMEXRequired, "imex-required", false, "mark every device unhealthy if the driver has no IMEX channels")
	own.StringSliceVar(&f.ignoredXids, "dp-disable-healthchecks", nil, `more Xids to ignore, or "all"`)
	own.StringSliceVar(&f.criticalXids, "dp-enable-healthchecks", nil, `Xids to act on although they are ignored, or "all"`)
	own.DurationVar(&c.ProbeInterval, "probe-interval", 30*time.Second, "how often the GPUs are probed, and the least time that a faulty one stays out")
	own.StringVar(&c.HealthFile, "health-file", deviceplugin.DefaultHealthFile, "the file in which GPU faults are stored")
	own.StringVar(&c.KubeletSocket, "kubelet-socket", gpu.DefaultKubeletDir+"/kubelet.sock", "kubelet's socket for device plugins")
	own.StringVar(&c.PodResourcesSocket, "pod-resources-socket", "/var/lib/kubelet/pod-resources/kubelet.sock", "kubelet's pod-resources API")
	own.StringVar(&c.LabelsFile, "labels-file", "/etc/kubernetes/node-feature-discovery/features.d/gfd", `the file of labels for node-feature-discovery, or "" for none`)
	own.StringVar(&c.MachineTypeFile, "machine-type-file", "/sys/class/dmi/id/product_name", "the source of the gpu.machine label")
	own.BoolVar(&c.NoTimestamp, "no-timestamp", false, "leave out the gfd.timestamp label")
	own.StringVar(&f.HostSettings, "host-settings", "", "where a plugin in a pod sees the host's config.toml, to offer no GPU while that is invalid")
	own.StringVar(&c.StatusFile, "status-file", "", "a file in which to keep the labels, the faults and the readiness, as JSON")
	own.DurationVar(&c.DriverTimeout, "driver-timeout", 0, "in a pod that was given no driver, exit after this time, so that kubelet tries again")
	own.StringVar(&c.Listen, "listen", DefaultListen, `the address of /metrics and /healthz, or "" for none`)
	return f
}

// Config completes the parsed flags from the environment and the file.
func (f *Flags) Config(getenv func(string) string) (deviceplugin.Config, error) {
	err := f.addVariables(getenv)
	if err != nil {
		return deviceplugin.Config{}, err
	}
	if f.configFile != "" {
		f.firstContent, err = os.ReadFile(f.configFile)
		if err != nil {
			return deviceplugin.Config{}, problem.Causef("cannot read the config file (%w)", err).Remedyf("correct --config-file")
		}
	}
	config, warnings, err := f.withFile(f.firstContent)
	logWarnings(warnings)
	return config, err
}

func (f *Flags) addVariables(getenv func(string) string) (err error) {
	f.set.VisitAll(func(flag *pflag.Flag) {
		variable := strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if getenv(variable) != "" {
			err = cmp.Or(err, f.setUnlessGiven(flag.Name, getenv(variable), variable))
		}
	})
	return err
}

func logWarnings(warnings []string) {
	for _, warning := range warnings {
		log.L.Warn(warning)
	}
}

// withFile completes the flags and variables from the content of a config file. It works on a
// copy of f, so that nothing of one content is left when the next is read.
func (f *Flags) withFile(content []byte) (config deviceplugin.Config, warnings []string, err error) {
	c, err := f.clone()
	if err == nil {
		err = c.addFile(content)
	}
	if err == nil {
		err = cmp.Or(c.checkChoices(), c.addExclusions(), c.addIMEXChannels(), c.addXids())
	}
	if err != nil {
		return deviceplugin.Config{}, nil, err
	}
	c.config.IDsByIndex, c.config.Pack = c.idStrategy == "index", c.policy == "packed"
	return c.config, c.warnings, nil
}

func (f *Flags) clone() (*Flags, error) {
	c := newFlags()
	maps.Copy(c.sources, f.sources)
	var err error
	c.set.VisitAll(func(flag *pflag.Flag) {
		original := f.set.Lookup(flag.Name)
		flag.Changed = original.Changed
		from, isList := original.Value.(pflag.SliceValue)
		to, _ := flag.Value.(pflag.SliceValue)
		if isList {
			err = cmp.Or(err, to.Replace(slices.Clone(from.GetSlice())))
		} else {
			err = cmp.Or(err, flag.Value.Set(original.Value.String()))
		}
	})
	return c, err
}

// setUnlessGiven sets a flag that has no value yet. source is the variable or the place in the file.
func (f *Flags) setUnlessGiven(name, text, source string) error {
	flag := f.set.Lookup(name)
	if flag.Changed {
		return nil
	}
	f.sources[name] = source
	if f.set.Set(name, text) != nil {
		return f.badValue(name, text, "a "+flag.Value.Type())
	}
	return nil
}

// sourceOf says where a flag's value was written.
func (f *Flags) sourceOf(name string) string {
	return cmp.Or(f.sources[name], "--"+name)
}

func (f *Flags) badValue(name, text, expected string) error {
	return problem.Causef("%s: the value cannot be %.80q", f.sourceOf(name), text).Remedyf("write %s", expected)
}

func (f *Flags) checkChoices() error {
	c := f.config
	if c.ProbeInterval < time.Second {
		return f.badValue("probe-interval", c.ProbeInterval.String(), "1s or more")
	}
	return cmp.Or(
		f.checkChoice("mig-strategy", []string{c.MIGStrategy}, deviceplugin.MIGNone, deviceplugin.MIGSingle, deviceplugin.MIGMixed),
		f.checkChoice("device-id-strategy", []string{f.idStrategy}, "uuid", "index"),
		f.checkChoice("shared-devices-allocation-policy", []string{f.policy}, "distributed", "packed"),
		f.checkChoice("device-list-strategy", c.ListStrategies,
			deviceplugin.ListInEnv, deviceplugin.ListAsMounts, deviceplugin.ListAsCDIAnnotations, deviceplugin.ListAsCDIDevices),
	)
}

func (f *Flags) checkChoice(name string, values []string, choices ...string) error {
	if len(values) == 0 || slices.ContainsFunc(values, func(v string) bool { return !slices.Contains(choices, v) }) {
		return f.badValue(name, strings.Join(values, ","), "one of "+strings.Join(choices, ", "))
	}
	return nil
}

func (f *Flags) addExclusions() error {
	if len(f.exclude) == 0 {
		return nil
	}
	ids, err := splitIDs(strings.Join(f.exclude, ","))
	if err != nil {
		return fmt.Errorf("%s: %w", f.sourceOf("exclude-devices"), err)
	}
	f.config.Exclude = append(ids, f.config.Exclude...)
	return nil
}

func (f *Flags) addIMEXChannels() error {
	for _, text := range f.imexChannels {
		channel, err := strconv.ParseUint(strings.TrimSpace(text), 10, 20)
		if err != nil {
			return f.badValue("imex-channel-ids", text, "IMEX channels from 0 to 1048575")
		}
		f.config.IMEXChannels = append(f.config.IMEXChannels, uint32(channel))
	}
	return nil
}

func (f *Flags) addXids() error {
	ignored, ignoreAll, err := f.parseXids("dp-disable-healthchecks", f.ignoredXids)
	if err != nil {
		return err
	}
	critical, allCritical, err := f.parseXids("dp-enable-healthchecks", f.criticalXids)
	f.config.CriticalXids = critical
	if !allCritical {
		f.config.IgnoredXids, f.config.IgnoreAllXids = slices.Concat(ignored, deviceplugin.DefaultIgnoredXids()), ignoreAll
	}
	return err
}

func (f *Flags) parseXids(name string, list []string) (numbers []uint64, all bool, err error) {
	for _, text := range list {
		text = strings.ToLower(strings.TrimSpace(text))
		if text == "all" || text == "xids" {
			all = true
			continue
		}
		number, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			return nil, false, f.badValue(name, text, `the numbers of Xids, or "all"`)
		}
		numbers = append(numbers, number)
	}
	return numbers, all, nil
}
