package deviceplugin

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/internal/claim"
)

const podResourcesTimeout = 2 * time.Second

var (
	allocatedMetric = gauge("nvshim_gpu_allocated", "How many shares of a GPU or MIG device a container holds.",
		"uuid", "device", "resource", "namespace", "pod", "container")
	podMemoryMetric = gauge("nvshim_pod_gpu_memory_used_bytes", "The memory that a pod uses on a GPU or MIG device.",
		"uuid", "device", "namespace", "pod", "container")
)

// holding is a unit that kubelet has allocated to a container.
type holding struct {
	device.Device
	unit                      kubelet.Unit
	namespace, pod, container string
}

func (h holding) isReplica() bool {
	return strings.Contains(h.unit.ID, replicaSeparator)
}

func listPodResources(socket string) ([]*podresources.PodResources, error) {
	conn, err := dial(socket)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), podResourcesTimeout)
	defer cancel()
	list, err := podresources.NewPodResourcesListerClient(conn).List(ctx, &podresources.ListPodResourcesRequest{})
	return list.GetPodResources(), err
}

// holdingsOf recognises a unit by the UUID in its id, and not by what the plugin offers now. A pod
// keeps its units when the config stops sharing, renames or excludes their device. draUUIDs has the
// UUID of each device that the DRA driver offers, by its name.
func holdingsOf(pods []*podresources.PodResources, gpus []device.GPU, draUUIDs map[string]string) []holding {
	known := map[string]device.Device{}
	for _, d := range device.All(gpus) {
		known[d.UUID()] = d
	}
	var holdings []holding
	for _, pod := range pods {
		for _, container := range pod.GetContainers() {
			for _, unit := range unitsOf(container, draUUIDs) {
				uuid, _, _ := strings.Cut(unit.ID, replicaSeparator)
				if d, found := known[uuid]; found {
					holdings = append(holdings, holding{d, unit, pod.GetNamespace(), pod.GetName(), container.GetName()})
				}
			}
		}
	}
	return holdings
}

// unitsOf counts a claim's device as a unit of the resource that is named like the DRA driver.
func unitsOf(container *podresources.ContainerResources, draUUIDs map[string]string) []kubelet.Unit {
	var units []kubelet.Unit
	for _, devices := range container.GetDevices() {
		for _, id := range devices.GetDeviceIds() {
			units = append(units, kubelet.Unit{Resource: devices.GetResourceName(), ID: id})
		}
	}
	for _, claimed := range container.GetDynamicResources() {
		for _, d := range claimed.GetClaimResources() {
			if d.GetDriverName() == claim.Driver {
				units = append(units, kubelet.Unit{Resource: claim.Driver, ID: draUUIDs[d.GetDeviceName()]})
			}
		}
	}
	return units
}

func (s scrape) addAllocations(holdings []holding) {
	shares := map[[6]string]int{}
	for _, h := range holdings {
		shares[[6]string{h.GPU.UUID, h.UUID(), h.unit.Resource, h.namespace, h.pod, h.container}]++
	}
	for labels, count := range shares {
		s.add(allocatedMetric, float64(count), labels[:]...)
	}
}

// addPodMemory gives all of a device's used memory to a container that has the device to itself.
// On any other device it counts the pod's processes. Their cgroups tell the pod's UID, which the
// pod-resources API does not, so podsByUnit joins the two.
func (s scrape) addPodMemory(holdings []holding, f figures, podsByUnit func() map[kubelet.Unit]string) {
	podsByUnit = sync.OnceValue(podsByUnit)
	type podOnDevice struct{ device, namespace, pod string }
	byPod := map[podOnDevice][]holding{}
	unitsHeld := map[string]int{}
	for _, h := range holdings {
		key := podOnDevice{h.UUID(), h.namespace, h.pod}
		byPod[key] = append(byPod[key], h)
		unitsHeld[h.UUID()]++
	}
	for _, held := range byPod {
		h := held[0]
		var bytes uint64
		var known bool
		if unitsHeld[h.UUID()] == 1 && !h.isReplica() && !sharesMemory(h.Device) {
			bytes, known = f.workloadBytes(h.Device)
		} else if pods := f.details[h.GPU.UUID].PodBytes[h.UUID()]; len(pods) > 0 {
			bytes, known = pods[podsByUnit()[h.unit]]
		}
		// A cgroup does not tell the container's name, so several holders get one sum.
		if slices.ContainsFunc(held, func(other holding) bool { return other.container != h.container }) {
			h.container = ""
		}
		if known {
			s.add(podMemoryMetric, float64(bytes), h.GPU.UUID, h.UUID(), h.namespace, h.pod, h.container)
		}
	}
}

func (f figures) workloadBytes(d device.Device) (bytes uint64, known bool) {
	if d.MIG != nil {
		bytes, known = f.details[d.GPU.UUID].MIGBytes[d.MIG.UUID]
		return bytes, known
	}
	if used := f.loads[d.GPU.UUID].WorkloadBytes; used != nil {
		return *used, true
	}
	return 0, false
}

// sharesMemory reports whether the device is one of several compute instances in a GPU instance.
func sharesMemory(d device.Device) bool {
	return d.MIG != nil && slices.ContainsFunc(d.GPU.MIG, func(other device.MIGDevice) bool {
		return other.GPUInstance == d.MIG.GPUInstance && other.UUID != d.MIG.UUID
	})
}
