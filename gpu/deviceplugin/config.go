package deviceplugin

import (
	"time"

	"nvshim/gpu"
	"nvshim/gpu/internal/device"
	"nvshim/internal/problem"
)

// The values of Config.MIGStrategy.
const (
	// MIGNone offers whole GPUs, even those that are in MIG mode.
	MIGNone = "none"
	// MIGSingle offers MIG devices under the name of their GPU.
	MIGSingle = "single"
	// MIGMixed offers MIG devices under a name for each profile.
	MIGMixed = "mixed"
)

// The values of Config.ListStrategies.
const (
	ListInEnv            = "envvar"
	ListAsMounts         = "volume-mounts"
	ListAsCDIAnnotations = "cdi-annotations"
	ListAsCDIDevices     = "cdi-cri"
)

// Config holds the plugin's settings. It has no defaults, so it must be complete.
type Config struct {
	// LoadSettings returns the host's settings, which the probe needs.
	LoadSettings func() (gpu.Settings, error)

	MIGStrategy string
	// Exclude lists the GPUs and MIG devices that are not offered, one id in each item.
	Exclude []string
	// GPUNames and MIGNames name resources by model and by profile. The first match wins.
	GPUNames, MIGNames []Naming
	Sharing            []Sharing
	// OnePerContainer refuses a request for several replicas.
	OnePerContainer bool
	// Pack takes a replica or MIG device from the fullest GPU, in place of the emptiest.
	Pack bool

	ListStrategies      []string
	IDsByIndex          bool
	PassDeviceSpecs     bool
	CDIAnnotationPrefix string
	// CDIFile is where a plugin that runs on the host describes its devices.
	CDIFile             string
	GDS, MOFED, GDRCopy bool
	IMEXChannels        []uint32
	// IMEXRequired makes every device unhealthy on a driver without IMEX channels.
	IMEXRequired bool

	// IgnoredXids take no device out of service. CriticalXids do, even if they are also ignored.
	IgnoredXids, CriticalXids []uint64
	IgnoreAllXids             bool
	// ProbeInterval is the time between probes, and the least time that a faulty GPU stays out.
	ProbeInterval time.Duration
	HealthFile    string

	KubeletSocket, PodResourcesSocket string
	// LabelsFile and Listen turn their features off if they are empty.
	LabelsFile, Listen string
	MachineTypeFile    string
	NoTimestamp        bool
	// StatusFile is where the plugin keeps its labels, faults and readiness. It may be empty.
	StatusFile string
	// DriverTimeout ends a plugin whose container was given no driver, after that time. Only a new
	// container can get the driver. With zero, the plugin keeps running.
	DriverTimeout time.Duration
}

// Update is a new Config for a running plugin, or the reason why there is none.
//
// The plugin keeps the first values of the fields that a config file cannot set: LoadSettings, the
// Xids, ProbeInterval, HealthFile, the two sockets, Listen and StatusFile.
type Update struct {
	Config Config
	Err    error
}

// Naming gives a resource name to the devices that match a pattern, in which *
// stands for any text and case does not matter.
type Naming struct {
	Pattern, Name string
	// Source tells the reader of a message where the pattern was written. It may be empty.
	Source string
}

// Sharing offers the devices of a resource several times over.
type Sharing struct {
	Name string
	// Rename is the name of the shared devices. It may equal Name.
	Rename   string
	Replicas int
	// IDs or Count pick some of the devices. With neither, all are shared.
	IDs   []string
	Count int
	// Memory is the hard limit of each replica in bytes, which must be whole MiB. Zero means no limit.
	Memory uint64
	// Fallback says what becomes of a device that cannot enforce Memory. Empty means FallbackNone.
	Fallback string
}

// The values of Sharing.Fallback.
const (
	// FallbackNone does not offer the device.
	FallbackNone = "none"
	// FallbackWhole offers the device without replicas, under the name that it had.
	FallbackWhole = "whole"
	// FallbackSchedulingOnly offers the device's replicas without a limit.
	FallbackSchedulingOnly = "scheduling-only"
)

// CheckDeviceID fails if id cannot name a GPU or a MIG device on any host.
func CheckDeviceID(id string) error {
	if device.IsWellFormed(id) {
		return nil
	}
	return problem.Causef("%.80q is not the id of a GPU or MIG device", id).
		Remedyf(`write an index such as 0 or 0:1, a UUID, or a PCI address such as 47:00.0, as "nvshim list" shows them`)
}
