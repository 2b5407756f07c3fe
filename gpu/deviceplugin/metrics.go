package deviceplugin

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"nvshim/gpu/internal/monitor"
	"nvshim/internal/problem"
)

const podResourcesTimeout = 2 * time.Second

// serveHTTP serves /metrics and /healthz.
func (p *plugin) serveHTTP(gpus *monitor.Monitor) (stop func(), err error) {
	if p.config.Listen == "" {
		return func() {}, nil
	}
	listener, err := net.Listen("tcp", p.config.Listen)
	if err != nil {
		return nil, problem.Causef("cannot serve metrics (%w)", err).Remedyf("choose another address with --listen")
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{plugin: p, monitor: gpus})
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if err := *p.notReady.Load(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	go func() { _ = server.Serve(listener) }()
	return func() { _ = server.Close() }, nil
}

func gpuMetric(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("nvshim_gpu_"+name, help, []string{"index", "uuid", "model"}, nil)
}

var (
	healthyMetric     = gpuMetric("healthy", "Whether the GPU has no known fault.")
	totalMemoryMetric = gpuMetric("memory_total_bytes", "The GPU's memory.")
	usedMemoryMetric  = gpuMetric("memory_used_bytes", "The GPU's memory in use.")
	utilizationMetric = gpuMetric("utilization_ratio", "The share of recent time in which the GPU ran a kernel.")
	holderMetric      = prometheus.NewDesc("nvshim_gpu_allocated", "How many shares of a GPU or MIG device a container holds.",
		[]string{"uuid", "device", "resource", "namespace", "pod", "container"}, nil)
	podResourcesMetric = prometheus.NewDesc("nvshim_pod_resources_up", "Whether kubelet's pod-resources API answered.", nil, nil)
)

// collector gathers the metrics at each scrape. It leaves out a figure that is unknown.
type collector struct {
	plugin  *plugin
	monitor *monitor.Monitor
}

func (collector) Describe(descriptions chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{healthyMetric, totalMemoryMetric, usedMemoryMetric, utilizationMetric, holderMetric, podResourcesMetric} {
		descriptions <- d
	}
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	send := func(d *prometheus.Desc, value float64, labels ...string) {
		for i := range labels {
			labels[i] = strings.ToValidUTF8(labels[i], "\uFFFD")
		}
		metrics <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, value, labels...)
	}
	o, loads := c.plugin.offer.Load(), c.monitor.Loads()
	for _, gpu := range o.GPUs {
		labels := []string{strconv.Itoa(gpu.Index), gpu.UUID, gpu.Model}
		healthy := o.Faults[gpu.UUID] == ""
		send(healthyMetric, oneIf(healthy), labels...)
		if gpu.MemoryBytes > 0 {
			send(totalMemoryMetric, float64(gpu.MemoryBytes), labels...)
		}
		load := loads[gpu.UUID]
		if healthy && load.UsedBytes != nil {
			send(usedMemoryMetric, float64(*load.UsedBytes), labels...)
		}
		if healthy && load.BusyPercent != nil {
			send(utilizationMetric, float64(*load.BusyPercent)/100, labels...)
		}
	}
	for _, gpu := range o.Unidentified() {
		send(healthyMetric, 0, strconv.Itoa(gpu.Index), "", "")
	}
	holders, err := c.holders(o)
	send(podResourcesMetric, oneIf(err == nil))
	for labels, shares := range holders {
		send(holderMetric, float64(shares), labels[:]...)
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// holders asks kubelet which containers hold which units, and counts the units by the labels of
// holderMetric.
func (c collector) holders(o *offer) (map[[6]string]int, error) {
	conn, err := dial(c.plugin.config.PodResourcesSocket)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), podResourcesTimeout)
	defer cancel()
	list, err := podresources.NewPodResourcesListerClient(conn).List(ctx, &podresources.ListPodResourcesRequest{})
	if err != nil {
		return nil, err
	}
	known := map[string]unit{}
	for resource := range o.resources {
		maps.Copy(known, o.byID(resource))
	}
	holders := map[[6]string]int{}
	for _, pod := range list.GetPodResources() {
		for _, container := range pod.GetContainers() {
			for _, devices := range container.GetDevices() {
				for _, id := range devices.GetDeviceIds() {
					if u, found := known[id]; found {
						holders[[6]string{u.GPU.UUID, u.UUID(), devices.GetResourceName(), pod.GetNamespace(), pod.GetName(), container.GetName()}]++
					}
				}
			}
		}
	}
	return holders, nil
}
