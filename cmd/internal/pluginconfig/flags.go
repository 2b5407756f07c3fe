// Package pluginconfig reads the device plugin's settings as NVIDIA's plugin does:
// a flag beats a variable, which beats the config file.
package pluginconfig

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/log"
	"github.com/spf13/pflag"

	"nvshim/gpu"
	"nvshim/gpu/deviceplugin"
)

// DefaultListen is the address of the metrics and of /healthz.
const DefaultListen = "127.0.0.1:9435"

// Flags are the plugin's flags.
type Flags struct {
	set    *pflag.FlagSet
	config deviceplugin.Config

	configFile, idStrategy, policy string
	ignoredXids, criticalXids      []string
	imexChannels                   []string
}

// Define adds the flags to set.
func Define(set *pflag.FlagSet) *Flags {
	own := pflag.NewFlagSet("", pflag.ContinueOnError)
	f := &Flags{set: own}
	c := &f.config
	own.StringVar(&f.configFile, "config-file", "", "a config file in the format of NVIDIA's device plugin")
	own.StringVar(&c.MIGStrategy, "mig-strategy", deviceplugin.MIGNone, "none, single or mixed")
	own.StringSliceVar(&c.Exclude, "exclude-devices", nil, "GPUs or MIG devices not to offer, by index, UUID or PCI address")
	own.StringVar(&f.policy, "shared-devices-allocation-policy", "distributed", "distributed or packed, for replicas and MIG devices")
	own.StringSliceVar(&c.ListStrategies, "device-list-strategy", []string{deviceplugin.ListInEnv}, "some of envvar, volume-mounts, cdi-annotations and cdi-cri")
	own.StringVar(&f.idStrategy, "device-id-strategy", "uuid", "uuid or index")
	own.BoolVar(&c.PassDeviceSpecs, "pass-device-specs", true, "return the device nodes too")
	own.StringVar(&c.CDIAnnotationPrefix, "cdi-annotation-prefix", "cdi.k8s.io/", "the prefix for cdi-annotations")
	own.StringVar(&c.CDIFile, "cdi-file", "/var/run/cdi/nvshim-device-plugin.json", "where the CDI strategies describe the devices")
	own.BoolVar(&c.GDS, "gds-enabled", false, "give containers GPUDirect Storage")
	own.BoolVar(&c.MOFED, "mofed-enabled", false, "give containers the InfiniBand devices")
	own.BoolVar(&c.GDRCopy, "gdrcopy-enabled", false, "give containers GDRCopy")
	own.StringSliceVar(&f.imexChannels, "imex-channel-ids", nil, "IMEX channels that containers get")
	own.BoolVar(&c.IMEXRequired, "imex-required", false, "offer nothing on a driver without IMEX channels, in place of leaving them out")
	own.StringSliceVar(&f.ignoredXids, "dp-disable-healthchecks", nil, `more Xids that cost no capacity, or "all"`)
	own.StringSliceVar(&f.criticalXids, "dp-enable-healthchecks", nil, `Xids that take a GPU out even if they are ignored, or "all"`)
	own.DurationVar(&c.ProbeInterval, "probe-interval", 30*time.Second, "how often the GPUs are probed, and the least time that a faulty one stays out")
	own.StringVar(&c.HealthFile, "health-file", deviceplugin.DefaultHealthFile, "where faults are remembered")
	own.StringVar(&c.KubeletSocket, "kubelet-socket", gpu.DefaultKubeletDir+"/kubelet.sock", "kubelet's socket for device plugins")
	own.StringVar(&c.PodResourcesSocket, "pod-resources-socket", "/var/lib/kubelet/pod-resources/kubelet.sock", "kubelet's pod-resources API")
	own.StringVar(&c.LabelsFile, "labels-file", "/etc/kubernetes/node-feature-discovery/features.d/gfd", `the labels for node-feature-discovery, or ""`)
	own.StringVar(&c.MachineTypeFile, "machine-type-file", "/sys/class/dmi/id/product_name", "the source of the gpu.machine label")
	own.BoolVar(&c.NoTimestamp, "no-timestamp", false, "leave out the gfd.timestamp label")
	own.StringVar(&c.Listen, "listen", DefaultListen, `the address of /metrics and /healthz, or ""`)
	set.AddFlagSet(own)
	// These keep NVIDIA's command lines working. See fileKeys.
	for _, name := range []string{"fail-on-init-error", "driver-root", "nvidia-driver-root", "dev-root", "driver-root-ctr-path", "container-driver-root", "mps-root", "nvidia-cdi-hook-path", "device-discovery-strategy"} {
		set.String(name, "", "")
		_ = set.MarkDeprecated(name, "and has no effect")
	}
	set.Lookup("fail-on-init-error").NoOptDefVal = "true"
	return f
}

// fileKeys maps the file's keys to flags. Those without one mean nothing to a
// plugin that waits for the driver and leaves its files to the shim.
func fileKeys() map[string]string {
	return map[string]string{
		"flags.migStrategy":                          "mig-strategy",
		"flags.gdsEnabled":                           "gds-enabled",
		"flags.mofedEnabled":                         "mofed-enabled",
		"flags.gdrcopyEnabled":                       "gdrcopy-enabled",
		"flags.plugin.passDeviceSpecs":               "pass-device-specs",
		"flags.plugin.deviceListStrategy":            "device-list-strategy",
		"flags.plugin.deviceIDStrategy":              "device-id-strategy",
		"flags.plugin.cdiAnnotationPrefix":           "cdi-annotation-prefix",
		"flags.plugin.sharedDevicesAllocationPolicy": "shared-devices-allocation-policy",
		"flags.gfd.outputFile":                       "labels-file",
		"flags.gfd.machineTypeFile":                  "machine-type-file",
		"flags.gfd.noTimestamp":                      "no-timestamp",
		"imex.channelIDs":                            "imex-channel-ids",
		"imex.required":                              "imex-required",

		"flags.failOnInitError": "", "flags.nvidiaDriverRoot": "", "flags.nvidiaDevRoot": "", "flags.mpsRoot": "",
		"flags.useNodeFeatureAPI": "", "flags.deviceDiscoveryStrategy": "", "flags.plugin.nvidiaCTKPath": "",
		"flags.plugin.containerDriverRoot": "", "flags.gfd.oneshot": "", "flags.gfd.sleepInterval": "",
	}
}

// Config completes the parsed flags from the environment and the file.
func (f *Flags) Config(getenv func(string) string) (deviceplugin.Config, error) {
	var err error
	f.set.VisitAll(func(flag *pflag.Flag) {
		variable := strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if value := getenv(variable); value != "" && err == nil {
			err = f.setUnlessGiven(flag.Name, value, variable)
		}
	})
	if err != nil {
		return deviceplugin.Config{}, err
	}
	if f.configFile != "" {
		if err := f.addFile(); err != nil {
			return deviceplugin.Config{}, fmt.Errorf("%s: %w", f.configFile, err)
		}
	}
	if err := f.finish(); err != nil {
		return deviceplugin.Config{}, err
	}
	return f.config, nil
}

func (f *Flags) setUnlessGiven(name, value, source string) error {
	if flag := f.set.Lookup(name); !flag.Changed && f.set.Set(name, value) != nil {
		return fmt.Errorf("%s cannot be %.80q: it takes a %s", source, value, flag.Value.Type())
	}
	return nil
}

func (f *Flags) addFile() error {
	content, err := readFile(f.configFile)
	if err != nil {
		return err
	}
	values, err := content.flagValues()
	if err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		switch name, known := fileKeys()[key]; {
		case !known:
			return fmt.Errorf("unknown key %q", key)
		case name == "":
			log.L.Warnf("%s: %s is not supported, and has no effect", f.configFile, key)
		default:
			if err := f.setUnlessGiven(name, values[key], key); err != nil {
				return err
			}
		}
	}
	return content.addTo(&f.config)
}

func (f *Flags) finish() (err error) {
	c := &f.config
	choose := func(name string, values []string, choices ...string) {
		if err == nil && (len(values) == 0 || slices.ContainsFunc(values, func(v string) bool { return !slices.Contains(choices, v) })) {
			err = fmt.Errorf("the %s cannot be %q: use %s", name, strings.Join(values, ","), strings.Join(choices, ", "))
		}
	}
	choose("mig-strategy", []string{c.MIGStrategy}, deviceplugin.MIGNone, deviceplugin.MIGSingle, deviceplugin.MIGMixed)
	choose("device-id-strategy", []string{f.idStrategy}, "uuid", "index")
	choose("shared-devices-allocation-policy", []string{f.policy}, "distributed", "packed")
	choose("device-list-strategy", c.ListStrategies, deviceplugin.ListInEnv, deviceplugin.ListAsMounts, deviceplugin.ListAsCDIAnnotations, deviceplugin.ListAsCDIDevices)
	if err != nil {
		return err
	}
	c.IDsByIndex, c.Pack = f.idStrategy == "index", f.policy == "packed"
	if c.ProbeInterval < time.Second {
		return fmt.Errorf("the probe-interval cannot be %s: use 1s or more", c.ProbeInterval)
	}
	for _, text := range f.imexChannels {
		channel, err := strconv.ParseUint(strings.TrimSpace(text), 10, 20)
		if err != nil {
			return fmt.Errorf("%q is not an IMEX channel: use numbers from 0 to 1048575", text)
		}
		c.IMEXChannels = append(c.IMEXChannels, uint32(channel))
	}

	if c.IgnoredXids, c.IgnoreAllXids, err = xids(f.ignoredXids); err != nil {
		return err
	}
	c.IgnoredXids = append(c.IgnoredXids, deviceplugin.DefaultIgnoredXids()...)
	var allCritical bool
	if c.CriticalXids, allCritical, err = xids(f.criticalXids); allCritical {
		c.IgnoredXids, c.IgnoreAllXids = nil, false
	}
	return err
}

func xids(list []string) (numbers []uint64, all bool, err error) {
	for _, text := range list {
		text = strings.ToLower(strings.TrimSpace(text))
		if text == "all" || text == "xids" {
			all = true
			continue
		}
		number, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			return nil, false, fmt.Errorf(`%q is not an Xid: use numbers or "all"`, text)
		}
		numbers = append(numbers, number)
	}
	return numbers, all, nil
}
