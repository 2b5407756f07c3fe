package deviceplugin

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"nvshim/gpu/internal/dra"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/monitor"
	"nvshim/internal/problem"
)

// serveHTTP serves /metrics and /healthz. claims is nil unless this is the DRA driver.
func (p *plugin) serveHTTP(gpus *monitor.Monitor, claims *dra.Node) (stop func(), err error) {
	if p.config.Listen == "" {
		return func() {}, nil
	}
	listener, err := net.Listen("tcp", p.config.Listen)
	if err != nil {
		return nil, problem.Causef("cannot serve metrics (%w)", err).Remedyf("choose another address with --listen")
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{plugin: p, monitor: gpus, claims: claims, kubelet: kubelet.At(filepath.Dir(p.config.KubeletSocket))})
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

// metric is a family of series.
type metric struct {
	description *prometheus.Desc
	kind        prometheus.ValueType
}

func gauge(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc(name, help, labels, nil), prometheus.GaugeValue}
}

func counter(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc(name, help, labels, nil), prometheus.CounterValue}
}

var (
	readyMetric        = gauge("nvshim_plugin_ready", "Whether the device plugin's /healthz answers ok.")
	podResourcesMetric = gauge("nvshim_pod_resources_up", "Whether kubelet's pod-resources API answered.")
)

// scrape receives the series of one request for /metrics.
type scrape chan<- prometheus.Metric

func (s scrape) add(m metric, value float64, labels ...string) {
	valid := make([]string, len(labels))
	for i, label := range labels {
		valid[i] = strings.ToValidUTF8(label, "\uFFFD")
	}
	s <- prometheus.MustNewConstMetric(m.description, m.kind, value, valid...)
}

// collector gathers the metrics at each scrape, from figures that the monitor already has. It
// leaves out a figure that is unknown.
type collector struct {
	plugin  *plugin
	monitor *monitor.Monitor
	claims  *dra.Node
	kubelet kubelet.Dir
}

// Describe sends nothing, because the GPUs decide which metrics there are.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	s := scrape(metrics)
	s.add(readyMetric, oneIf(*c.plugin.notReady.Load() == nil))
	state := c.plugin.offer.Load().State
	f := currentFigures(state, c.monitor.Loads(), c.monitor.Details(), c.monitor.Xids())
	s.addGPUs(state, f)

	pods, err := listPodResources(c.plugin.config.PodResourcesSocket)
	s.add(podResourcesMetric, oneIf(err == nil))
	holdings := holdingsOf(pods, state.GPUs, c.draUUIDs())
	s.addAllocations(holdings)
	s.addPodMemory(holdings, f, c.kubelet.PodsByUnit)
}

func (c collector) draUUIDs() map[string]string {
	uuids := map[string]string{}
	if c.claims != nil {
		devices, _, _ := c.claims.Devices()
		for _, d := range devices {
			uuids[d.Name] = d.Texts["uuid"]
		}
	}
	return uuids
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
