package deviceplugin

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"
)

const podResourcesTimeout = 2 * time.Second

func serveHTTP(config Config, b *board) (stop func(), err error) {
	if config.Listen == "" {
		return func() {}, nil
	}
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return nil, fmt.Errorf("cannot serve metrics (%w): choose another address with --listen", err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{board: b, podResourcesSocket: config.PodResourcesSocket})
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if err := b.currentObstacle(); err != nil {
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

// collector leaves out a figure that is unknown.
type collector struct {
	board              *board
	podResourcesSocket string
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
	o, _ := c.board.current()
	loads := c.board.currentLoads()
	for _, gpu := range o.gpus {
		labels := []string{strconv.Itoa(gpu.Index), gpu.UUID, gpu.Model}
		healthy := o.faults[gpu.UUID] == ""
		send(healthyMetric, oneIf(healthy), labels...)
		if gpu.MemoryBytes > 0 {
			send(totalMemoryMetric, float64(gpu.MemoryBytes), labels...)
		}
		if used := loads[gpu.UUID].UsedBytes; used != nil && healthy {
			send(usedMemoryMetric, float64(*used), labels...)
		}
		if busy := loads[gpu.UUID].BusyPercent; busy != nil && healthy {
			send(utilizationMetric, float64(*busy)/100, labels...)
		}
	}
	for _, gpu := range o.strangers() {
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

// holders counts shares by the labels of holderMetric.
func (c collector) holders(o *offer) (map[[6]string]int, error) {
	conn, err := dial(c.podResourcesSocket)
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
	for _, devices := range o.resources {
		for _, d := range devices {
			known[d.id] = d
		}
	}
	holders := map[[6]string]int{}
	for _, pod := range list.GetPodResources() {
		for _, container := range pod.GetContainers() {
			for _, devices := range container.GetDevices() {
				for _, id := range devices.GetDeviceIds() {
					if d, found := known[id]; found {
						holders[[6]string{d.gpu.UUID, d.uuid(), devices.GetResourceName(), pod.GetNamespace(), pod.GetName(), container.GetName()}]++
					}
				}
			}
		}
	}
	return holders, nil
}
