package draserver

import (
	"context"
	"reflect"
	"strings"
	"time"

	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"nvshim/cmd/internal/text"
	"nvshim/internal/claim"
)

// healthInterval is the time between two equal reports. kubelet forgets a report after 30 seconds.
const healthInterval = 10 * time.Second

// WatchHealthStatus tells kubelet the devices' health, which it shows in the status of their pods.
func (s *server) WatchHealthStatus(ctx context.Context, reports chan<- kubeletplugin.DeviceHealthReport) error {
	s.healthIsWatched.Store(true)
	var sent []claim.Device
	isDue := true
	ticker := time.NewTicker(healthInterval)
	defer ticker.Stop()
	for {
		devices, known, changed := s.node.Devices()
		if known && (isDue || !reflect.DeepEqual(devices, sent)) {
			select {
			case reports <- s.healthOf(devices):
				sent, isDue = devices, false
			case <-ctx.Done():
				return nil
			}
		}
		select {
		case <-changed:
		case <-ticker.C:
			isDue = true
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *server) healthOf(devices []claim.Device) kubeletplugin.DeviceHealthReport {
	const maxMessage = 1000
	var report kubeletplugin.DeviceHealthReport
	for _, d := range devices {
		health := kubeletplugin.DeviceHealth{PoolName: s.config.NodeName, DeviceName: d.Name, Health: kubeletplugin.HealthStatusHealthy, LastUpdated: time.Now()}
		if message := text.Printable(d.Fault); message != "" {
			health.Health, health.Message = kubeletplugin.HealthStatusUnhealthy, strings.ToValidUTF8(message[:min(len(message), maxMessage)], "")
		}
		report.Devices = append(report.Devices, health)
	}
	return report
}
