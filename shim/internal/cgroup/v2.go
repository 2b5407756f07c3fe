package cgroup

import (
	"strconv"

	stats "github.com/containerd/cgroups/v3/cgroup2/stats"
)

func statsV2(f folder) *stats.Metrics {
	cpu := f.table("cpu.stat")
	metrics := &stats.Metrics{
		Pids: &stats.PidsStat{Current: f.number("pids.current"), Limit: f.number("pids.max")},
		CPU: &stats.CPUStat{
			UsageUsec:     cpu["usage_usec"],
			UserUsec:      cpu["user_usec"],
			SystemUsec:    cpu["system_usec"],
			NrPeriods:     cpu["nr_periods"],
			NrThrottled:   cpu["nr_throttled"],
			ThrottledUsec: cpu["throttled_usec"],
			NrBursts:      cpu["nr_bursts"],
			BurstUsec:     cpu["burst_usec"],
			PSI:           pressure(f, "cpu.pressure"),
		},
		Memory: memoryV2(f),
		Io:     &stats.IOStat{PSI: pressure(f, "io.pressure")},
		Rdma:   &stats.RdmaStat{Current: rdmaV2(f, "rdma.current"), Limit: rdmaV2(f, "rdma.max")},
	}
	// CRI reads the count of OOM kills after an exit with status 137.
	if events := f.table("memory.events"); len(events) > 0 {
		metrics.MemoryEvents = &stats.MemoryEvents{
			Low:          events["low"],
			High:         events["high"],
			Max:          events["max"],
			Oom:          events["oom"],
			OomKill:      events["oom_kill"],
			OomGroupKill: events["oom_group_kill"],
		}
	}
	for _, device := range f.rows("io.stat") {
		major, minor := parseDevice(device.name)
		metrics.Io.Usage = append(metrics.Io.Usage, &stats.IOEntry{
			Major: major, Minor: minor,
			Rbytes: device.number("rbytes"), Wbytes: device.number("wbytes"),
			Rios: device.number("rios"), Wios: device.number("wios"),
		})
	}
	for _, size := range f.hugePageSizes("current") {
		prefix := "hugetlb." + size
		metrics.Hugetlb = append(metrics.Hugetlb, &stats.HugeTlbStat{
			Pagesize: size,
			Current:  f.number(prefix + ".current"),
			Max:      f.number(prefix + ".max"),
			Failcnt:  f.table(prefix + ".events")["max"],
		})
	}
	return metrics
}

func memoryV2(f folder) *stats.MemoryStat {
	stat := f.table("memory.stat")
	if len(stat) == 0 {
		return &stats.MemoryStat{}
	}
	return &stats.MemoryStat{
		Usage:        f.number("memory.current"),
		UsageLimit:   f.number("memory.max"),
		MaxUsage:     f.number("memory.peak"),
		SwapUsage:    f.number("memory.swap.current"),
		SwapLimit:    f.number("memory.swap.max"),
		SwapMaxUsage: f.number("memory.swap.peak"),
		PSI:          pressure(f, "memory.pressure"),

		Anon:                  stat["anon"],
		File:                  stat["file"],
		KernelStack:           stat["kernel_stack"],
		Slab:                  stat["slab"],
		Sock:                  stat["sock"],
		Shmem:                 stat["shmem"],
		FileMapped:            stat["file_mapped"],
		FileDirty:             stat["file_dirty"],
		FileWriteback:         stat["file_writeback"],
		AnonThp:               stat["anon_thp"],
		InactiveAnon:          stat["inactive_anon"],
		ActiveAnon:            stat["active_anon"],
		InactiveFile:          stat["inactive_file"],
		ActiveFile:            stat["active_file"],
		Unevictable:           stat["unevictable"],
		SlabReclaimable:       stat["slab_reclaimable"],
		SlabUnreclaimable:     stat["slab_unreclaimable"],
		Pgfault:               stat["pgfault"],
		Pgmajfault:            stat["pgmajfault"],
		WorkingsetRefault:     stat["workingset_refault"],
		WorkingsetActivate:    stat["workingset_activate"],
		WorkingsetNodereclaim: stat["workingset_nodereclaim"],
		Pgrefill:              stat["pgrefill"],
		Pgscan:                stat["pgscan"],
		Pgsteal:               stat["pgsteal"],
		Pgactivate:            stat["pgactivate"],
		Pgdeactivate:          stat["pgdeactivate"],
		Pglazyfree:            stat["pglazyfree"],
		Pglazyfreed:           stat["pglazyfreed"],
		ThpFaultAlloc:         stat["thp_fault_alloc"],
		ThpCollapseAlloc:      stat["thp_collapse_alloc"],
	}
}

func pressure(f folder, file string) *stats.PSIStats {
	rows := f.rows(file)
	if len(rows) == 0 {
		return nil
	}
	psi := &stats.PSIStats{}
	for _, r := range rows {
		average := func(key string) float64 {
			value, _ := strconv.ParseFloat(r.values[key], 64)
			return value
		}
		data := &stats.PSIData{Avg10: average("avg10"), Avg60: average("avg60"), Avg300: average("avg300"), Total: r.number("total")}
		switch r.name {
		case "some":
			psi.Some = data
		case "full":
			psi.Full = data
		}
	}
	return psi
}

func rdmaV2(f folder, file string) []*stats.RdmaEntry {
	var entries []*stats.RdmaEntry
	for _, r := range f.rows(file) {
		entries = append(entries, &stats.RdmaEntry{Device: r.name, HcaHandles: uint32(r.number("hca_handle")), HcaObjects: uint32(r.number("hca_object"))})
	}
	return entries
}
