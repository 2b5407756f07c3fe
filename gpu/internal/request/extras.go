package request

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

// The variables that ask for Extras.
const (
	IMEXVariable       = "NVIDIA_IMEX_CHANNELS"
	MIGConfigVariable  = "NVIDIA_MIG_CONFIG_DEVICES"
	MIGMonitorVariable = "NVIDIA_MIG_MONITOR_DEVICES"
)

// channelBits is the size of a minor number. A channel's number is its node's minor.
const channelBits = 20

// Extras are the devices that a container may get besides GPUs.
type Extras struct {
	// MIGConfig asks to create and destroy MIG instances, and MIGMonitor to watch them all.
	MIGConfig  bool `json:"migConfig,omitempty"`
	MIGMonitor bool `json:"migMonitor,omitempty"`
	// IMEXChannels are sorted, and hold no channel twice.
	IMEXChannels []uint32 `json:"imexChannels,omitempty"`
	GDS          bool     `json:"gds,omitempty"`
	MOFED        bool     `json:"mofed,omitempty"`
	NVSwitch     bool     `json:"nvswitch,omitempty"`
	GDRCopy      bool     `json:"gdrcopy,omitempty"`
}

// Switches returns, by variable, the fields of e that the value "enabled" turns on.
func Switches(e *Extras) map[string]*bool {
	return map[string]*bool{"NVIDIA_GDS": &e.GDS, "NVIDIA_MOFED": &e.MOFED, "NVIDIA_NVSWITCH": &e.NVSwitch, "NVIDIA_GDRCOPY": &e.GDRCopy}
}

// ExtrasOnlyIn returns the variables that ask for Extras in env, but not in other.
func ExtrasOnlyIn(env, other ocispec.Env) []string {
	variables := append(slices.Sorted(maps.Keys(Switches(new(Extras)))), IMEXVariable, MIGConfigVariable, MIGMonitorVariable)
	return slices.DeleteFunc(variables, func(name string) bool {
		return slices.Contains([]string{"", "disabled", "none", "void", other.Get(name)}, env.Get(name))
	})
}

// splitOtherKinds takes two kinds of CDI name out of a device list: those that stand for a
// variable, such as nvidia.com/mofed=all, and those of IMEX channels.
func splitOtherKinds(ids []string) (others, variables, channels []string) {
	for _, id := range ids {
		class, name := nvidiaName(id)
		variable := "NVIDIA_" + strings.ToUpper(class)
		switch {
		case class == "imex-channel":
			channels = append(channels, name)
		case name == "all" && Switches(new(Extras))[variable] != nil:
			variables = append(variables, variable+"=enabled")
		default:
			others = append(others, id)
		}
	}
	return others, variables, channels
}

func (r *Request) readExtras(env ocispec.Env, channels []string) (err error) {
	for variable, enabled := range Switches(&r.Extras) {
		*enabled = env.Get(variable) == "enabled"
	}
	r.IMEXChannels, err = parseChannels(channels)
	if err != nil {
		return err
	}
	r.MIGConfig, err = r.managesMIG(env, MIGConfigVariable)
	if err != nil {
		return err
	}
	r.MIGMonitor, err = r.managesMIG(env, MIGMonitorVariable)
	return err
}

func parseChannels(channels []string) ([]uint32, error) {
	if len(channels) > MaxItems {
		return nil, problem.Invalidf("%s names %d channels, over the limit of %d", IMEXVariable, len(channels), MaxItems).Remedyf("name each channel once")
	}
	var numbers []uint32
	for _, channel := range channels {
		// A channel isolates one job from the others, so even "all" gives no channel.
		if slices.Contains([]string{"all", "none", "void"}, strings.ToLower(channel)) {
			return nil, nil
		}
		number, err := strconv.ParseUint(channel, 10, channelBits)
		if err != nil {
			return nil, problem.Invalidf("unknown IMEX channel %.80q in %s", channel, IMEXVariable).Remedyf("use numbers from 0 to %d", 1<<channelBits-1)
		}
		numbers = append(numbers, uint32(number))
	}
	slices.Sort(numbers)
	return slices.Compact(numbers), nil
}

func (r *Request) managesMIG(env ocispec.Env, variable string) (bool, error) {
	value := strings.TrimSpace(env.Get(variable))
	switch {
	case value == "":
		return false, nil
	case !strings.EqualFold(value, "all"):
		return false, problem.Invalidf("%s is %.80q", variable, value).Remedyf(`set it to "all", or unset it`)
	case r.NamesMIG():
		return false, problem.Invalidf("%s covers whole GPUs, but %s names MIG devices", variable, r.Source).Remedyf("name their GPUs instead")
	}
	return true, nil
}
