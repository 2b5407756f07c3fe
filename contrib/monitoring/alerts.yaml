# Alert rules for Prometheus. They need the label "node" on each series, which the chart's PodMonitor
# adds. Each rule drops the labels of the scraped pod, so that an alert outlasts that pod's replacement.
groups:
  - name: nvshim-nodes
    rules:
      - alert: NvshimNodeNotReady
        expr: max by (node) (nvshim_node_ready) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The GPU runtime on {{ $labels.node }} is not ready.
          description: The node's condition NvshimReady gives the reason.

      - alert: NvshimPluginNotReady
        expr: max by (node) (nvshim_plugin_ready) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The device plugin or DRA driver on {{ $labels.node }} offers no GPUs, or not all of them.
          description: Its log and its /healthz give the reason.

      # The wait allows for a driver upgrade, during which the plugin leaves the node.
      - alert: NvshimPluginMissing
        expr: max by (node) (nvshim_node_ready) == 1 unless on (node) nvshim_plugin_ready
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No device plugin or DRA driver on {{ $labels.node }} answers Prometheus.
          description: No GPU alert can fire for this node. Check the pod of the plugin or the driver.

      - alert: NvshimPluginConfigInvalid
        expr: max by (node) (nvshim_plugin_config_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The device plugin's config for {{ $labels.node }} is missing or invalid.
          description: The last good config stays in use. Check the node's label nvidia.com/device-plugin.config, and the config that it names.

      # A namespace's counter first appears with its first denial, and increase() does not see that
      # step. So a counter that is new counts in full. The look back over a day keeps a counter from
      # seeming new after failed scrapes.
      - alert: NvshimGPURequestsDenied
        expr: |
          sum by (node, namespace) (
            (nvshim_denials_total unless last_over_time(nvshim_denials_total[1d] offset 15m))
            or increase(nvshim_denials_total[15m])
          ) > 0
        labels: {severity: info}
        annotations:
          summary: Pods of {{ $labels.namespace }} on {{ $labels.node }} asked for GPUs that they may not have.
          description: The events of the namespace name the pods and the reasons.

  - name: nvshim-gpus
    rules:
      - alert: NvshimGPUUnhealthy
        expr: max by (node, index, uuid) (nvshim_gpu_healthy) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.index }} of {{ $labels.node }} is out of service.
          description: The command "nvshim health" gives the reason, and says what returns the GPU to service.

      - alert: NvshimMIGDeviceUnhealthy
        expr: max by (node, index, uuid, device) (nvshim_gpu_mig_healthy) == 0 and on (node, uuid) nvshim_gpu_healthy == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A MIG device on GPU {{ $labels.index }} of {{ $labels.node }} is out of service.
          description: The command "nvshim health" gives the reason.

      # This also catches a GPU that returns to service before NvshimGPUUnhealthy fires.
      - alert: NvshimGPUXid
        expr: time() - max by (node, index, uuid, xid) (nvshim_gpu_xid_last_timestamp_seconds{action="unhealthy"}) < 15 * 60
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.index }} of {{ $labels.node }} raised Xid {{ $labels.xid }}.
          description: The kernel log has the details. Programs that were using the GPU may have failed.

      # The counter starts at zero with each reset. Its value matters, and not its increase, because the
      # error may be older than the series.
      - alert: NvshimGPUUncorrectableErrors
        expr: max by (node, index, uuid) (nvshim_gpu_ecc_errors_total{type="uncorrectable"}) > 0
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.index }} of {{ $labels.node }} has had uncorrectable memory errors since its last reset.
          description: Drain the GPU and reset it.

      - alert: NvshimGPURowRemapPending
        expr: max by (node, index, uuid) (nvshim_gpu_row_remap_pending) == 1
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.index }} of {{ $labels.node }} needs a reset to replace a damaged memory row.
          description: The GPU can work until then. Drain it and reset it when convenient.

      - alert: NvshimGPURowRemapFailed
        expr: max by (node, index, uuid) (nvshim_gpu_row_remap_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.index }} of {{ $labels.node }} could not replace a damaged memory row.
          description: The GPU stays out of service. Ask its vendor for a diagnosis or a replacement.

      - alert: NvshimGPUHot
        expr: max by (node, index, uuid) (nvshim_gpu_temperature_celsius - nvshim_gpu_slowdown_temperature_celsius) >= -5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.index }} of {{ $labels.node }} is at most 5 °C below its slowdown temperature.
          description: Check the node's cooling.

      # A busy GPU normally runs at its power cap. The other reasons come and go from one sample to the
      # next, so the rule takes their average.
      - alert: NvshimGPUThrottled
        expr: max by (node, index, uuid, reason) (avg_over_time(nvshim_gpu_throttled{reason!="power_cap"}[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.index }} of {{ $labels.node }} is often slowed down ({{ $labels.reason }}).
          description: Check the node's cooling and its power supply.
