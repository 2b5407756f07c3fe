package node

import (
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"nvshim/cmd/internal/kube"
	"nvshim/internal/problem"
)

// metrics is written by the installer's loop, and read by the HTTP server.
type metrics struct {
	// These two are vectors without labels, so that they can be absent on a node without GPUs.
	ready, configValid *prometheus.GaugeVec
	denials            *prometheus.CounterVec
	// unsettled is the reason why /healthz fails, or "".
	unsettled atomic.Pointer[string]
}

func newMetrics() *metrics {
	m := &metrics{
		ready:       prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "nvshim_node_ready", Help: "Whether the node's condition NvshimReady is true."}, nil),
		configValid: prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "nvshim_plugin_config_valid", Help: "Whether the device plugin's config for this node exists and is valid."}, nil),
		denials:     prometheus.NewCounterVec(prometheus.CounterOpts{Name: "nvshim_denials_total", Help: "Containers that asked for more than the pod policy gave them."}, []string{"namespace"}),
	}
	m.unsettled.Store(new("waiting for the API server"))
	return m
}

func (m *metrics) countDenial(namespace string) {
	if counter, err := m.denials.GetMetricWithLabelValues(namespace); err == nil {
		counter.Inc()
	}
}

// show takes the description that the node should match by now.
func (m *metrics) show(wanted description, node kube.Node, plugin pluginLink) {
	condition := node.Condition(readyCondition)
	value := map[bool]float64{true: 1}
	if condition.Status == "" {
		m.ready.Reset()
		m.configValid.Reset()
	} else {
		m.ready.WithLabelValues().Set(value[condition.Status == kube.True])
		if !plugin.isDRA {
			m.configValid.WithLabelValues().Set(value[plugin.configProblem() == ""])
		}
	}
	switch {
	case !wanted.isSettled:
		m.unsettled.Store(new("not finished: see the condition " + readyCondition + " of the node"))
	case wanted.label == setLabel && node.Labels[readyLabel] == "":
		m.unsettled.Store(new("the node is not labelled yet"))
	default:
		m.unsettled.Store(new(""))
	}
}

func (m *metrics) serve(address string) (stop func(), err error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, problem.Causef("cannot serve metrics (%w)", err).Remedyf("choose another address with --listen")
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(m.ready, m.configValid, m.denials)
	mux := http.NewServeMux()
	// A compressor would take more memory than the rest of the installer's data.
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if reason := *m.unsettled.Load(); reason != "" {
			http.Error(w, reason, http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	go func() { _ = server.Serve(listener) }()
	return func() { _ = server.Close() }, nil
}
