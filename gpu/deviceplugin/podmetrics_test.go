package deviceplugin

import (
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/require"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/inventory"
)

// exposition returns what /metrics would answer for the series that add sends.
func exposition(t *testing.T, add func(scrape)) string {
	t.Helper()
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(func(metrics chan<- prometheus.Metric) { add(metrics) }))
	answer := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	require.Equal(t, http.StatusOK, answer.Code, answer.Body.String())
	return answer.Body.String()
}

func TestWhoseMemoryItIs(t *testing.T) {
	hardware := []device.GPU{{UUID: "GPU-a"}, {UUID: "GPU-b", MIG: []device.MIGDevice{
		{UUID: "MIG-alone", GPUInstance: 1}, {UUID: "MIG-twin1", GPUInstance: 2}, {UUID: "MIG-twin2", GPUInstance: 2},
	}}}
	for _, c := range []struct {
		claim string
		// Each holder is written "pod/container=id". A pod's UID is its name.
		holders string
		// traced is the memory of each pod's processes, on whichever device.
		traced map[string]uint64
		// Each figure is written "pod/container=bytes".
		expected string
	}{
		{"a GPU's only holder has all of it", "p/c=GPU-a", map[string]uint64{"p": 7}, "p/c=100"},
		{"a MIG device's only holder has all of it", "p/c=MIG-alone", nil, "p/c=20"},
		{"replicas have what their processes use", "p/c=GPU-a::0 q/c=GPU-a::1", map[string]uint64{"p": 7, "q": 9}, "p/c=7 q/c=9"},
		{"a replica without visible processes has no figure", "p/c=GPU-a::0", nil, ""},
		{"a pod that holds no unit has no figure", "p/c=GPU-a::0", map[string]uint64{"q": 9}, ""},
		{"a GPU with a leftover replica has no only holder", "p/c=GPU-a q/c=GPU-a::1", map[string]uint64{"p": 7}, "p/c=7"},
		{"compute instances that share memory have no only holder", "p/c=MIG-twin1 q/c=MIG-twin2", map[string]uint64{"q": 9}, "q/c=9"},
		{"two replicas of one container count once", "p/c=GPU-a::0 p/c=GPU-a::1", map[string]uint64{"p": 7}, "p/c=7"},
		{"two containers of one pod get one sum", "p/c=GPU-a::0 p/d=GPU-a::1", map[string]uint64{"p": 7}, "p/=7"},
		{"another plugin's device has no figure", "p/c=nic0", map[string]uint64{"p": 7}, ""},
	} {
		t.Run(c.claim, func(t *testing.T) {
			var pods []*podresources.PodResources
			uids := map[kubelet.Unit]string{}
			for holder := range strings.FieldsSeq(c.holders) {
				names, id, _ := strings.Cut(holder, "=")
				pod, container, _ := strings.Cut(names, "/")
				devices := []*podresources.ContainerDevices{{ResourceName: GPUResource, DeviceIds: []string{id}}}
				pods = append(pods, &podresources.PodResources{Name: pod, Containers: []*podresources.ContainerResources{{Name: container, Devices: devices}}})
				uids[kubelet.Unit{Resource: GPUResource, ID: id}] = pod
			}
			details := inventory.Details{
				MIGBytes: map[string]uint64{"MIG-alone": 20, "MIG-twin1": 30, "MIG-twin2": 30},
				PodBytes: map[string]map[string]uint64{"GPU-a": c.traced, "MIG-twin2": c.traced},
			}
			f := figures{
				loads:   map[string]inventory.Load{"GPU-a": {WorkloadBytes: new(uint64(100))}},
				details: map[string]inventory.Details{"GPU-a": details, "GPU-b": details},
			}
			text := exposition(t, func(s scrape) {
				s.addPodMemory(holdingsOf(pods, hardware, nil), f, func() map[kubelet.Unit]string { return uids })
			})
			var actual []string
			for _, match := range regexp.MustCompile(`container="(\w*)".*,pod="(\w*)".* (\d+)`).FindAllStringSubmatch(text, -1) {
				actual = append(actual, match[2]+"/"+match[1]+"="+match[3])
			}
			require.ElementsMatch(t, strings.Fields(c.expected), actual)
		})
	}
}
