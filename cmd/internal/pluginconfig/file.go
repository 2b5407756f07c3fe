package pluginconfig

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"nvshim/gpu/cdi"
	"nvshim/gpu/deviceplugin"
	"nvshim/internal/problem"
)

// flagKeys maps each section of the file to its keys, and each key to the flag that it stands
// for. A key without a flag has no effect here, because this plugin waits for the driver and
// leaves the driver's files to the shim.
func flagKeys() map[string]map[string]string {
	return map[string]map[string]string{
		"flags": {
			"migStrategy":    "mig-strategy",
			"gdsEnabled":     "gds-enabled",
			"mofedEnabled":   "mofed-enabled",
			"gdrcopyEnabled": "gdrcopy-enabled",

			"failOnInitError": "", "nvidiaDriverRoot": "", "nvidiaDevRoot": "", "mpsRoot": "",
			"useNodeFeatureAPI": "", "deviceDiscoveryStrategy": "",
		},
		"plugin": {
			"passDeviceSpecs":               "pass-device-specs",
			"deviceListStrategy":            "device-list-strategy",
			"deviceIDStrategy":              "device-id-strategy",
			"cdiAnnotationPrefix":           "cdi-annotation-prefix",
			"sharedDevicesAllocationPolicy": "shared-devices-allocation-policy",

			"nvidiaCTKPath": "", "containerDriverRoot": "",
		},
		"gfd": {
			"outputFile":      "labels-file",
			"machineTypeFile": "machine-type-file",
			"noTimestamp":     "no-timestamp",

			"oneshot": "", "sleepInterval": "",
		},
		"imex": {"channelIDs": "imex-channel-ids", "required": "imex-required"},
	}
}

// addFile reads a config file in NVIDIA's format. Only the keys exclude, memory and fallback are our own.
func (f *Flags) addFile(content []byte) error {
	file, err := parseYAML(f.configFile, content)
	if err != nil {
		return err
	}
	top := file.fields("version", "flags", "exclude", "resources", "sharing", "imex")
	if !slices.Contains([]string{"", "v1"}, top["version"].text()) {
		top["version"].expected("v1")
	}
	flags := f.addSection(top["flags"], "flags", "plugin", "gfd")
	f.addSection(flags["plugin"], "plugin")
	f.addSection(flags["gfd"], "gfd")
	f.addSection(top["imex"], "imex")

	f.config.Exclude = append(f.config.Exclude, deviceIDs(top["exclude"])...)
	resources := top["resources"].fields("gpus", "mig")
	f.config.GPUNames, f.config.MIGNames = namings(resources["gpus"]), namings(resources["mig"])

	sharing := top["sharing"].fields("timeSlicing", "mps")
	mps := sharing["mps"]
	if !mps.isEmpty() && len(mps.node.Content)+len(mps.node.Value) > 0 {
		mps.fail(problem.Causef("MPS is not supported").Remedyf("use sharing.timeSlicing"))
	}
	slicing := sharing["timeSlicing"].fields("renameByDefault", "failRequestsGreaterThanOne", "resources")
	f.config.OnePerContainer = slicing["failRequestsGreaterThanOne"].boolean()
	renameByDefault := slicing["renameByDefault"].boolean()
	for _, item := range slicing["resources"].items() {
		f.config.Sharing = append(f.config.Sharing, sharedResource(item, renameByDefault))
	}
	return file.doc.err
}

// addSection sets the flags that a section's keys stand for, and returns all its fields.
func (f *Flags) addSection(section value, name string, subsections ...string) map[string]value {
	flagOf := flagKeys()[name]
	keys := slices.Sorted(maps.Keys(flagOf))
	fields := section.fields(slices.Concat(keys, subsections)...)
	for _, key := range keys {
		field := fields[key]
		if field.isEmpty() {
			continue
		}
		if flagOf[key] == "" {
			f.warnings = append(f.warnings, field.source()+": this key is not supported, and has no effect")
			continue
		}
		var texts []string
		switch f.set.Lookup(flagOf[key]).Value.Type() {
		case "bool":
			texts = []string{strconv.FormatBool(field.boolean())}
		case "string":
			texts = []string{field.text()}
		default:
			for _, item := range field.items() {
				texts = append(texts, item.text())
			}
		}
		field.doc.err = cmp.Or(field.doc.err, f.setUnlessGiven(flagOf[key], strings.Join(texts, ","), field.source()))
	}
	return fields
}

// deviceIDs reads a list of ids. An item may hold several, as NVIDIA_VISIBLE_DEVICES does.
func deviceIDs(list value) []string {
	var ids []string
	for _, item := range list.items() {
		found, err := splitIDs(item.text())
		item.fail(err)
		ids = append(ids, found...)
	}
	return ids
}

// splitIDs fails unless text holds one or more ids, separated by commas or spaces.
func splitIDs(text string) ([]string, error) {
	ids := strings.Fields(strings.ReplaceAll(text, ",", " "))
	if len(ids) == 0 {
		return nil, deviceplugin.CheckDeviceID(text)
	}
	for i, id := range ids {
		kind, name, qualified := strings.Cut(id, "=")
		if qualified && strings.EqualFold(kind, cdi.Kind) {
			ids[i] = name
		}
		if err := deviceplugin.CheckDeviceID(ids[i]); err != nil {
			return nil, err
		}
	}
	return ids, nil
}

func namings(list value) []deviceplugin.Naming {
	var all []deviceplugin.Naming
	for _, item := range list.items() {
		fields := item.fields("pattern", "name")
		pattern := fields["pattern"]
		if pattern.text() == "" || fields["name"].isEmpty() {
			item.fail(problem.Causef("the item is incomplete").Remedyf("give it a pattern and a name"))
			continue
		}
		name := resourceName(fields["name"], "")
		all = append(all, deviceplugin.Naming{Pattern: pattern.text(), Name: name, Source: pattern.source()})
	}
	return all
}

func sharedResource(item value, renameByDefault bool) deviceplugin.Sharing {
	fields := item.fields("name", "rename", "replicas", "devices", "memory", "fallback")
	if fields["name"].isEmpty() || fields["replicas"].isEmpty() {
		item.fail(problem.Causef("the item is incomplete").Remedyf("give it a name and replicas"))
		return deviceplugin.Sharing{}
	}
	sharing := deviceplugin.Sharing{Name: resourceName(fields["name"], "")}
	switch {
	case fields["rename"].text() != "":
		sharing.Rename = resourceName(fields["rename"], "")
	case renameByDefault:
		sharing.Rename = resourceName(fields["name"], ".shared")
	default:
		sharing.Rename = sharing.Name
	}

	var valid bool
	sharing.Replicas, valid = fields["replicas"].integer(2, deviceplugin.MaxUnits)
	if !valid {
		fields["replicas"].expected(fmt.Sprintf("a number from 2 to %d, without quotes", deviceplugin.MaxUnits))
	}

	sharing.Memory, sharing.Fallback = replicaMemory(fields["memory"], fields["fallback"])

	devices := fields["devices"]
	switch {
	case devices.node == nil || strings.EqualFold(devices.node.Value, "all"):
		return sharing
	case devices.isList():
		sharing.IDs = deviceIDs(devices)
		valid = len(sharing.IDs) > 0
	default:
		sharing.Count, valid = devices.integer(1, math.MaxInt32)
	}
	if !valid {
		devices.expected(`"all", a count, or a list of one or more ids`)
	}
	return sharing
}

var validResource = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9._-]{0,50}[A-Za-z0-9])?$`)

// resourceName returns the name in v with the given suffix. The file may leave out "nvidia.com/".
func resourceName(v value, suffix string) string {
	short := strings.TrimPrefix(v.text(), "nvidia.com/") + suffix
	if !validResource.MatchString(short) {
		v.fail(problem.Causef("%.80q is not a resource name", v.text()+suffix).
			Remedyf("write one like nvidia.com/gpu, of at most 63 characters"))
	}
	return "nvidia.com/" + short
}
