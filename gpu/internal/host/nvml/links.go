package nvml

import (
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"nvshim/gpu/internal/device"
)

// viaSwitch stands for the far end of an NVLink that leads to an NVSwitch.
const viaSwitch = "switch"

// addLinks fills in each GPU's Links. devices has the GPUs' handles, with nil for a GPU that has
// a Fault.
func (l library) addLinks(gpus []device.GPU, devices []gonvml.Device) {
	ends := make([]map[string]int, len(gpus))
	for i, handle := range devices {
		ends[i] = l.nvlinkEnds(handle)
	}
	for i := range gpus {
		for j, other := range gpus {
			if i == j || devices[i] == nil || devices[j] == nil {
				continue
			}
			gpus[i].Links = append(gpus[i].Links, device.Link{
				To:      j,
				NVLinks: ends[i][other.BusID] + min(ends[i][viaSwitch], ends[j][viaSwitch]),
				PCIe:    l.pciePath(devices[i], devices[j]),
			})
		}
	}
}

// nvlinkEnds counts a GPU's active NVLinks by the bus id at their far end.
func (l library) nvlinkEnds(handle gonvml.Device) map[string]int {
	if handle == nil || !l.has("nvmlDeviceGetNvLinkState", "nvmlDeviceGetNvLinkRemotePciInfo_v2") {
		return nil
	}
	ends := map[string]int{}
	for link := range gonvml.NVLINK_MAX_LINKS {
		state, ret := handle.GetNvLinkState(link)
		if ret != gonvml.SUCCESS || state != gonvml.FEATURE_ENABLED {
			continue
		}
		if l.has("nvmlDeviceGetNvLinkRemoteDeviceType") {
			kind, ret := handle.GetNvLinkRemoteDeviceType(link)
			if ret == gonvml.SUCCESS && kind == gonvml.NVLINK_DEVICE_TYPE_SWITCH {
				ends[viaSwitch]++
				continue
			}
		}
		if pci, ret := handle.GetNvLinkRemotePciInfo(link); ret == gonvml.SUCCESS {
			ends[busID(pci)]++
		}
	}
	return ends
}

func (l library) pciePath(a, b gonvml.Device) device.PCIePath {
	if !l.has("nvmlDeviceGetTopologyCommonAncestor") {
		return ""
	}
	level, ret := a.GetTopologyCommonAncestor(b)
	if ret != gonvml.SUCCESS {
		return ""
	}
	return map[gonvml.GpuTopologyLevel]device.PCIePath{
		gonvml.TOPOLOGY_INTERNAL:   device.SameBoard,
		gonvml.TOPOLOGY_SINGLE:     device.OneSwitch,
		gonvml.TOPOLOGY_MULTIPLE:   device.SeveralSwitches,
		gonvml.TOPOLOGY_HOSTBRIDGE: device.HostBridge,
		gonvml.TOPOLOGY_NODE:       device.SameNUMANode,
		gonvml.TOPOLOGY_SYSTEM:     device.SameSystem,
	}[level]
}
