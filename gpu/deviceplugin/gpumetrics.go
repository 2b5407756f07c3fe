package deviceplugin

import (
	"slices"
	"strconv"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/monitor"
)

// gpuLabels returns the names of the labels that identify a GPU, followed by more.
func gpuLabels(more ...string) []string {
	return append([]string{"index", "uuid", "model"}, more...)
}

var (
	healthyMetric     = gauge("nvshim_gpu_healthy", "Whether the GPU has no known fault.", gpuLabels()...)
	migHealthyMetric  = gauge("nvshim_gpu_mig_healthy", "Whether neither the MIG device nor its GPU has a known fault.", gpuLabels("device")...)
	totalMemoryMetric = gauge("nvshim_gpu_memory_total_bytes", "The GPU's memory.", gpuLabels()...)
	usedMemoryMetric  = gauge("nvshim_gpu_memory_used_bytes", "The GPU's memory in use.", gpuLabels()...)
	utilizationMetric = gauge("nvshim_gpu_utilization_ratio", "The share of recent time in which the GPU ran a kernel.", gpuLabels()...)

	temperatureMetric = gauge("nvshim_gpu_temperature_celsius", "The temperature of the GPU's die.", gpuLabels()...)
	slowdownMetric    = gauge("nvshim_gpu_slowdown_temperature_celsius", "The temperature at which the hardware cuts the GPU's clocks.", gpuLabels()...)
	powerMetric       = gauge("nvshim_gpu_power_watts", "The power that the GPU's board draws.", gpuLabels()...)
	powerLimitMetric  = gauge("nvshim_gpu_power_limit_watts", "The power limit that the driver enforces.", gpuLabels()...)
	throttledMetric   = gauge("nvshim_gpu_throttled", "Whether the GPU's clocks are held down for this reason.", gpuLabels("reason")...)

	xidMetric     = counter("nvshim_gpu_xid_errors_total", "Xids since the device plugin started.", gpuLabels("xid", "action")...)
	lastXidMetric = gauge("nvshim_gpu_xid_last_timestamp_seconds", "When the GPU last raised this Xid.", gpuLabels("xid", "action")...)

	eccMetric          = counter("nvshim_gpu_ecc_errors_total", "ECC errors since the driver last initialised the GPU.", gpuLabels("type")...)
	lifetimeECCMetric  = counter("nvshim_gpu_ecc_lifetime_errors_total", "ECC errors in the life of the GPU.", gpuLabels("type")...)
	remappedRowsMetric = counter("nvshim_gpu_remapped_rows_total", "Memory rows that were replaced after errors of this type.", gpuLabels("type")...)
	remapPendingMetric = gauge("nvshim_gpu_row_remap_pending", "Whether the replacement of a memory row waits for a reset.", gpuLabels()...)
	remapFailedMetric  = gauge("nvshim_gpu_row_remap_failed", "Whether the replacement of a memory row has ever failed.", gpuLabels()...)
)

// figures are what the monitor has measured. The maps are keyed by the GPU's UUID.
type figures struct {
	loads   map[string]inventory.Load
	details map[string]inventory.Details
	xids    []monitor.XidCount
}

// currentFigures removes from the maps what is out of date because a GPU is no longer watched.
func currentFigures(state monitor.State, loads map[string]inventory.Load, details map[string]inventory.Details, xids []monitor.XidCount) figures {
	for uuid := range state.Faults {
		delete(loads, uuid)
		details[uuid] = inventory.Details{Errors: details[uuid].Errors}
	}
	return figures{loads: loads, details: details, xids: xids}
}

func (s scrape) addGPUs(state monitor.State, f figures) {
	for _, gpu := range state.GPUs {
		g := gpuScrape{s, gpu}
		healthy := state.Faults[gpu.UUID] == ""
		g.add(healthyMetric, oneIf(healthy))
		for _, mig := range gpu.MIG {
			g.add(migHealthyMetric, oneIf(healthy && state.Faults[mig.UUID] == ""), mig.UUID)
		}
		if gpu.MemoryBytes > 0 {
			g.add(totalMemoryMetric, float64(gpu.MemoryBytes))
		}
		g.addLoad(f.loads[gpu.UUID])
		g.addDetails(f.details[gpu.UUID])
		g.addXids(f.xids)
	}
	for _, gpu := range state.Unidentified() {
		s.add(healthyMetric, 0, strconv.Itoa(gpu.Index), "", "")
	}
}

// gpuScrape gives each series the labels of one GPU.
type gpuScrape struct {
	scrape scrape
	gpu    device.GPU
}

func (g gpuScrape) add(m metric, value float64, more ...string) {
	g.scrape.add(m, value, slices.Concat([]string{strconv.Itoa(g.gpu.Index), g.gpu.UUID, g.gpu.Model}, more)...)
}

// addKnown divides the driver's figure to get the metric's base unit.
func (g gpuScrape) addKnown(m metric, figure *uint32, divisor float64) {
	if figure != nil {
		g.add(m, float64(*figure)/divisor)
	}
}

func (g gpuScrape) addCounts(m metric, counts *inventory.ErrorCounts) {
	if counts != nil {
		g.add(m, float64(counts.Correctable), "correctable")
		g.add(m, float64(counts.Uncorrectable), "uncorrectable")
	}
}

func (g gpuScrape) addLoad(load inventory.Load) {
	if load.UsedBytes != nil {
		g.add(usedMemoryMetric, float64(*load.UsedBytes))
	}
	g.addKnown(utilizationMetric, load.BusyPercent, 100)
}

func (g gpuScrape) addDetails(details inventory.Details) {
	g.addKnown(temperatureMetric, details.Celsius, 1)
	g.addKnown(slowdownMetric, details.SlowdownCelsius, 1)
	g.addKnown(powerMetric, details.Milliwatts, 1000)
	g.addKnown(powerLimitMetric, details.LimitMilliwatts, 1000)
	for reason, active := range details.Throttled {
		g.add(throttledMetric, oneIf(active), reason)
	}
	g.addCounts(eccMetric, details.Errors.ECC)
	g.addCounts(lifetimeECCMetric, details.Errors.LifetimeECC)
	if remapping := details.Errors.Remapping; remapping != nil {
		g.addCounts(remappedRowsMetric, &remapping.Rows)
		g.add(remapPendingMetric, oneIf(remapping.Pending))
		g.add(remapFailedMetric, oneIf(remapping.Failed))
	}
}

// addXids gives each count a timestamp too. A count first appears with the value 1, and
// Prometheus's increase() does not see that step, so alerts use the timestamp.
func (g gpuScrape) addXids(counts []monitor.XidCount) {
	for _, count := range counts {
		if count.UUID != g.gpu.UUID {
			continue
		}
		xid, action := strconv.FormatUint(count.Xid, 10), "unhealthy"
		if count.Ignored {
			action = "ignored"
		}
		g.add(xidMetric, float64(count.Total), xid, action)
		g.add(lastXidMetric, float64(count.Last.Unix()), xid, action)
	}
}
