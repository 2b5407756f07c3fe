package deviceplugin

import (
	"context"

	"nvshim/gpu/internal/monitor"
)

// DefaultHealthFile is the usual value of Config.HealthFile.
const DefaultHealthFile = monitor.DefaultHealthFile

// Outage is a GPU or MIG device that the plugin keeps out of service.
type Outage = monitor.Outage

// ErrStillFaulty means that a released device has failed its probe, and stays out.
var ErrStillFaulty = monitor.ErrStillFaulty

// DefaultIgnoredXids returns the Xids after which a GPU keeps working.
func DefaultIgnoredXids() []uint64 {
	return monitor.DefaultIgnoredXids()
}

// Outages lists the devices in a plugin's health file.
func Outages(healthFile string) ([]Outage, error) {
	return monitor.Outages(healthFile)
}

// HasUsed reports whether a plugin has run with the health file.
func HasUsed(healthFile string) bool {
	return monitor.HasUsed(healthFile)
}

// Release returns a device to service without a reset and without waiting. It reports
// whether a running plugin has probed the device.
func Release(ctx context.Context, healthFile string, outage Outage) (probed bool, err error) {
	return monitor.Release(ctx, healthFile, outage)
}
