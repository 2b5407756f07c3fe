package cgroup

import (
	"math"
	"strings"
	"time"

	stats "github.com/containerd/cgroups/v3/cgroup1/stats"
)

// tick is USER_HZ, the unit of cpuacct.stat, in nanoseconds.
const tick = uint64(time.Second / 100)

func statsV1(controllers map[string]folder) *stats.Metrics {
	metrics := &stats.Metrics{CPU: cpuV1(controllers["cpu"], controllers["cpuacct"])}
	if f := controllers["memory"]; f.exists() {
		// CRI reads the count of OOM kills after an exit with status 137.
		oom := f.table("memory.oom_control")
		metrics.MemoryOomControl = &stats.MemoryOomControl{OomKillDisable: oom["oom_kill_disable"], UnderOom: oom["under_oom"], OomKill: oom["oom_kill"]}
		metrics.Memory = memoryV1(f)
	}
	if f := controllers["pids"]; f.exists() {
		metrics.Pids = &stats.PidsStat{Current: f.number("pids.current")}
		// In the v1 message, 0 means "no limit".
		if limit := f.number("pids.max"); limit != math.MaxUint64 {
			metrics.Pids.Limit = limit
		}
	}
	if f := controllers["blkio"]; f.exists() {
		metrics.Blkio = blkio(f)
	}
	if f := controllers["rdma"]; f.exists() {
		metrics.Rdma = &stats.RdmaStat{Current: rdmaV1(f, "rdma.current"), Limit: rdmaV1(f, "rdma.max")}
	}
	hugetlb := controllers["hugetlb"]
	for _, size := range hugetlb.hugePageSizes("usage_in_bytes") {
		counter := counterV1(hugetlb, "hugetlb."+size)
		metrics.Hugetlb = append(metrics.Hugetlb, &stats.HugetlbStat{Pagesize: size, Usage: counter.GetUsage(), Max: counter.GetMax(), Failcnt: counter.GetFailcnt()})
	}
	return metrics
}

func cpuV1(cpu, cpuacct folder) *stats.CPUStat {
	ticks, throttling := cpuacct.table("cpuacct.stat"), cpu.table("cpu.stat")
	usage := &stats.CPUUsage{Total: cpuacct.number("cpuacct.usage"), User: ticks["user"] * tick, Kernel: ticks["system"] * tick}
	for number := range strings.FieldsSeq(cpuacct.read("cpuacct.usage_percpu")) {
		usage.PerCPU = append(usage.PerCPU, parseNumber(number))
	}
	return &stats.CPUStat{
		Usage:      usage,
		Throttling: &stats.Throttle{Periods: throttling["nr_periods"], ThrottledPeriods: throttling["nr_throttled"], ThrottledTime: throttling["throttled_time"]},
	}
}

func memoryV1(f folder) *stats.MemoryStat {
	stat := f.table("memory.stat")
	return &stats.MemoryStat{
		Usage:     counterV1(f, "memory"),
		Swap:      counterV1(f, "memory.memsw"),
		Kernel:    counterV1(f, "memory.kmem"),
		KernelTCP: counterV1(f, "memory.kmem.tcp"),

		HierarchicalMemoryLimit: stat["hierarchical_memory_limit"],
		HierarchicalSwapLimit:   stat["hierarchical_memsw_limit"],

		Cache: stat["cache"], TotalCache: stat["total_cache"],
		RSS: stat["rss"], TotalRSS: stat["total_rss"],
		RSSHuge: stat["rss_huge"], TotalRSSHuge: stat["total_rss_huge"],
		MappedFile: stat["mapped_file"], TotalMappedFile: stat["total_mapped_file"],
		Dirty: stat["dirty"], TotalDirty: stat["total_dirty"],
		Writeback: stat["writeback"], TotalWriteback: stat["total_writeback"],
		PgPgIn: stat["pgpgin"], TotalPgPgIn: stat["total_pgpgin"],
		PgPgOut: stat["pgpgout"], TotalPgPgOut: stat["total_pgpgout"],
		PgFault: stat["pgfault"], TotalPgFault: stat["total_pgfault"],
		PgMajFault: stat["pgmajfault"], TotalPgMajFault: stat["total_pgmajfault"],
		InactiveAnon: stat["inactive_anon"], TotalInactiveAnon: stat["total_inactive_anon"],
		ActiveAnon: stat["active_anon"], TotalActiveAnon: stat["total_active_anon"],
		InactiveFile: stat["inactive_file"], TotalInactiveFile: stat["total_inactive_file"],
		ActiveFile: stat["active_file"], TotalActiveFile: stat["total_active_file"],
		Unevictable: stat["unevictable"], TotalUnevictable: stat["total_unevictable"],
	}
}

func counterV1(f folder, prefix string) *stats.MemoryEntry {
	return &stats.MemoryEntry{
		Usage:   f.number(prefix + ".usage_in_bytes"),
		Max:     f.number(prefix + ".max_usage_in_bytes"),
		Limit:   f.number(prefix + ".limit_in_bytes"),
		Failcnt: f.number(prefix + ".failcnt"),
	}
}

func blkio(f folder) *stats.BlkIOStat {
	devices := blockDevices()
	read := func(file string) []*stats.BlkIOEntry {
		var entries []*stats.BlkIOEntry
		// Lines are "8:0 Read 42", "8:0 42", or the sum "Total 42".
		for line := range strings.Lines(f.read("blkio." + file)) {
			fields := strings.Fields(line)
			if len(fields) < 2 || fields[0] == "Total" {
				continue
			}
			entry := &stats.BlkIOEntry{Device: devices[fields[0]], Value: parseNumber(fields[len(fields)-1])}
			entry.Major, entry.Minor = parseDevice(fields[0])
			if len(fields) == 3 {
				entry.Op = fields[1]
			}
			entries = append(entries, entry)
		}
		return entries
	}
	// Only the CFQ scheduler, gone since Linux 5.0, fills the detailed files.
	serviced := read("io_serviced_recursive")
	if len(serviced) == 0 {
		return &stats.BlkIOStat{IoServicedRecursive: read("throttle.io_serviced"), IoServiceBytesRecursive: read("throttle.io_service_bytes")}
	}
	return &stats.BlkIOStat{
		IoServicedRecursive:     serviced,
		IoServiceBytesRecursive: read("io_service_bytes_recursive"),
		IoQueuedRecursive:       read("io_queued_recursive"),
		IoServiceTimeRecursive:  read("io_service_time_recursive"),
		IoWaitTimeRecursive:     read("io_wait_time_recursive"),
		IoMergedRecursive:       read("io_merged_recursive"),
		IoTimeRecursive:         read("time_recursive"),
		SectorsRecursive:        read("sectors_recursive"),
	}
}

// blockDevices maps "major:minor" to the device's path.
func blockDevices() map[string]string {
	devices := map[string]string{}
	for line := range strings.Lines(folder("/proc").read("partitions")) {
		if fields := strings.Fields(line); len(fields) == 4 {
			devices[fields[0]+":"+fields[1]] = "/dev/" + fields[3]
		}
	}
	return devices
}

func rdmaV1(f folder, file string) []*stats.RdmaEntry {
	var entries []*stats.RdmaEntry
	for _, r := range f.rows(file) {
		entries = append(entries, &stats.RdmaEntry{Device: r.name, HcaHandles: uint32(r.number("hca_handle")), HcaObjects: uint32(r.number("hca_object"))})
	}
	return entries
}
