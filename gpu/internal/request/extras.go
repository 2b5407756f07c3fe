package request

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const (
	imexVariable       = "NVIDIA_IMEX_CHANNELS"
	migConfigVariable  = "NVIDIA_MIG_CONFIG_DEVICES"
	migMonitorVariable = "NVIDIA_MIG_MONITOR_DEVICES"

	// A channel's number is its node's minor, which has 20 bits.
	channelBits = 20
)

// Extras are the devices that a container may get besides GPUs.
type Extras struct {
	// MIGConfig and MIGMonitor ask to manage and to watch all MIG instances.
	MIGConfig  bool `json:"migConfig,omitempty"`
	MIGMonitor bool `json:"migMonitor,omitempty"`
	// IMEXChannels are sorted, each once.
	IMEXChannels []uint32 `json:"imexChannels,omitempty"`
	GDS          bool     `json:"gds,omitempty"`
	MOFED        bool     `json:"mofed,omitempty"`
	NVSwitch     bool     `json:"nvswitch,omitempty"`
	GDRCopy      bool     `json:"gdrcopy,omitempty"`
}

func (e *Extras) switches() map[string]*bool {
	return map[string]*bool{"NVIDIA_GDS": &e.GDS, "NVIDIA_MOFED": &e.MOFED, "NVIDIA_NVSWITCH": &e.NVSwitch, "NVIDIA_GDRCOPY": &e.GDRCopy}
}

// splitOtherKinds takes out of a device list the CDI names that stand for a variable,
// such as nvidia.com/mofed=all, and those of IMEX channels.
func splitOtherKinds(ids []string) (gpus, variables, channels []string) {
	for _, id := range ids {
		kind, name, _ := strings.Cut(id, "=")
		vendor, class, _ := strings.Cut(kind, "/")
		variable := "NVIDIA_" + strings.ToUpper(class)
		switch isNVIDIAs := strings.HasSuffix("."+vendor, ".nvidia.com"); {
		case isNVIDIAs && class == "imex-channel":
			channels = append(channels, name)
		case isNVIDIAs && name == "all" && new(Extras).switches()[variable] != nil:
			variables = append(variables, variable+"=enabled")
		default:
			gpus = append(gpus, id)
		}
	}
	return gpus, variables, channels
}

func (e *Extras) readExtras(env environment, channels []string) error {
	for variable, enabled := range e.switches() {
		*enabled = env.get(variable) == "enabled"
	}
	if len(channels) > MaxItems {
		return fmt.Errorf("%s names %d channels, over the limit of %d: name each channel once", imexVariable, len(channels), MaxItems)
	}
	for _, channel := range channels {
		// A channel isolates one job from the others, so there is no way to get them all.
		if slices.Contains([]string{"all", "none", "void"}, strings.ToLower(channel)) {
			e.IMEXChannels = nil
			return nil
		}
		number, err := strconv.ParseUint(channel, 10, channelBits)
		if err != nil {
			return fmt.Errorf("unknown IMEX channel %.80q in %s: use numbers from 0 to %d", channel, imexVariable, 1<<channelBits-1)
		}
		e.IMEXChannels = append(e.IMEXChannels, uint32(number))
	}
	slices.Sort(e.IMEXChannels)
	e.IMEXChannels = slices.Compact(e.IMEXChannels)
	return nil
}

func (r *Request) readMIGManagement(env environment, allowed bool) (err error) {
	if r.MIGConfig, err = r.managesMIG(env, migConfigVariable, allowed); err != nil {
		return err
	}
	r.MIGMonitor, err = r.managesMIG(env, migMonitorVariable, allowed)
	return err
}

func (r *Request) managesMIG(env environment, variable string, allowed bool) (bool, error) {
	switch value := strings.TrimSpace(env.get(variable)); {
	case value == "":
		return false, nil
	case !strings.EqualFold(value, "all"):
		return false, fmt.Errorf(`%s is %.80q: set it to "all", or unset it`, variable, value)
	case !allowed:
		return false, fmt.Errorf("%s needs CAP_SYS_ADMIN: give the container that capability, or unset the variable", variable)
	case r.NamesMIG():
		return false, fmt.Errorf("%s covers whole GPUs, but %s names MIG devices: name their GPUs instead", variable, r.Source)
	}
	return true, nil
}

// NamesMIG reports whether the request singles out a MIG device.
func (r *Request) NamesMIG() bool {
	return len(r.CapabilityMinors) > 0 || slices.ContainsFunc(r.IDs, func(id string) bool {
		return strings.HasPrefix(strings.ToUpper(id), "MIG-") || strings.Count(id, ":") == 1
	})
}
