# Unit tests of alerts.yaml, for "promtool test rules". Each series has one value a minute.
rule_files: [alerts.yaml]
tests:
  - name: a node that stays unready alerts, and one that installs does not
    interval: 1m
    input_series:
      - {series: 'nvshim_node_ready{node="a"}', values: '0x20'}
      - {series: 'nvshim_node_ready{node="b"}', values: '0x9 1x10'}
    alert_rule_test:
      - {eval_time: 10m, alertname: NvshimNodeNotReady}
      - eval_time: 20m
        alertname: NvshimNodeNotReady
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations:
              summary: The GPU runtime on a is not ready.
              description: The node's condition NvshimReady gives the reason.

  - name: a plugin that stays unready alerts, although its pod is replaced
    interval: 1m
    input_series:
      - {series: 'nvshim_plugin_ready{node="a", pod="old"}', values: '0x9 stale'}
      - {series: 'nvshim_plugin_ready{node="a", pod="new"}', values: '_x10 0x10'}
      - {series: 'nvshim_plugin_ready{node="b"}', values: '1x20'}
    alert_rule_test:
      - {eval_time: 10m, alertname: NvshimPluginNotReady}
      - eval_time: 20m
        alertname: NvshimPluginNotReady
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations:
              summary: The device plugin or DRA driver on a offers no GPUs, or not all of them.
              description: Its log and its /healthz give the reason.

  - name: a ready node without a plugin alerts
    interval: 1m
    input_series:
      - {series: 'nvshim_node_ready{node="a"}', values: '1x40'}
      - {series: 'nvshim_plugin_ready{node="a"}', values: '1x4 stale'}
      - {series: 'nvshim_node_ready{node="b"}', values: '1x40'}
      - {series: 'nvshim_plugin_ready{node="b"}', values: '0x40'}
      - {series: 'nvshim_node_ready{node="c"}', values: '0x40'}
    alert_rule_test:
      - {eval_time: 30m, alertname: NvshimPluginMissing}
      - eval_time: 40m
        alertname: NvshimPluginMissing
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: No device plugin or DRA driver on a answers Prometheus.
              description: No GPU alert can fire for this node. Check the pod of the plugin or the driver.

  - name: a bad config alerts until it is corrected
    interval: 1m
    input_series:
      - {series: 'nvshim_plugin_config_valid{node="a"}', values: '0x9 1x5'}
    alert_rule_test:
      - eval_time: 9m
        alertname: NvshimPluginConfigInvalid
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: The device plugin's config for a is missing or invalid.
              description: The last good config stays in use. Check the node's label nvidia.com/device-plugin.config, and the config that it names.
      - {eval_time: 11m, alertname: NvshimPluginConfigInvalid}

  - name: the first denial alerts, and so does a later one
    interval: 1m
    input_series:
      - {series: 'nvshim_denials_total{node="a", namespace="team"}', values: '_x5 1x34 2x20'}
    alert_rule_test:
      - {eval_time: 4m, alertname: NvshimGPURequestsDenied}
      - eval_time: 5m
        alertname: NvshimGPURequestsDenied
        exp_alerts: &denied
          - exp_labels: {severity: info, node: a, namespace: team}
            exp_annotations:
              summary: Pods of team on a asked for GPUs that they may not have.
              description: The events of the namespace name the pods and the reasons.
      - {eval_time: 19m, alertname: NvshimGPURequestsDenied, exp_alerts: *denied}
      - {eval_time: 30m, alertname: NvshimGPURequestsDenied}
      - {eval_time: 41m, alertname: NvshimGPURequestsDenied, exp_alerts: *denied}
      - {eval_time: 60m, alertname: NvshimGPURequestsDenied}

  - name: an old denial does not alert again after failed scrapes
    interval: 1m
    input_series:
      - {series: 'nvshim_denials_total{node="a", namespace="team"}', values: '3x20 stale _x40 3x10'}
    alert_rule_test:
      - {eval_time: 65m, alertname: NvshimGPURequestsDenied}

  - name: a GPU that stays out alerts, and one that returns does not
    interval: 1m
    input_series:
      - {series: 'nvshim_gpu_healthy{node="a", index="0", uuid="GPU-0"}', values: '1 0x10'}
      - {series: 'nvshim_gpu_healthy{node="a", index="1", uuid="GPU-1"}', values: '1 0 0 1x8'}
    alert_rule_test:
      - {eval_time: 2m, alertname: NvshimGPUUnhealthy}
      - eval_time: 10m
        alertname: NvshimGPUUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, node: a, index: "0", uuid: GPU-0}
            exp_annotations:
              summary: GPU 0 of a is out of service.
              description: The command "nvshim health" gives the reason, and says what returns the GPU to service.

  - name: a MIG device alerts unless its whole GPU is out
    interval: 1m
    input_series:
      - {series: 'nvshim_gpu_healthy{node="a", index="0", uuid="GPU-0"}', values: '1x10'}
      - {series: 'nvshim_gpu_mig_healthy{node="a", index="0", uuid="GPU-0", device="MIG-a"}', values: '0x10'}
      - {series: 'nvshim_gpu_mig_healthy{node="a", index="0", uuid="GPU-0", device="MIG-b"}', values: '1x10'}
      - {series: 'nvshim_gpu_healthy{node="a", index="1", uuid="GPU-1"}', values: '0x10'}
      - {series: 'nvshim_gpu_mig_healthy{node="a", index="1", uuid="GPU-1", device="MIG-c"}', values: '0x10'}
    alert_rule_test:
      - {eval_time: 2m, alertname: NvshimMIGDeviceUnhealthy}
      - eval_time: 10m
        alertname: NvshimMIGDeviceUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, node: a, index: "0", uuid: GPU-0, device: MIG-a}
            exp_annotations:
              summary: A MIG device on GPU 0 of a is out of service.
              description: The command "nvshim health" gives the reason.

  - name: a first Xid alerts for 15 minutes, unless it is an ignored one
    interval: 1m
    input_series:
      - {series: 'nvshim_gpu_xid_last_timestamp_seconds{node="a", index="0", uuid="GPU-0", xid="79", action="unhealthy"}', values: '_x5 290x25'}
      - {series: 'nvshim_gpu_xid_last_timestamp_seconds{node="a", index="1", uuid="GPU-1", xid="31", action="ignored"}', values: '_x5 290x25'}
    alert_rule_test:
      - eval_time: 5m
        alertname: NvshimGPUXid
        exp_alerts: &xid
          - exp_labels: {severity: warning, node: a, index: "0", uuid: GPU-0, xid: "79"}
            exp_annotations:
              summary: GPU 0 of a raised Xid 79.
              description: The kernel log has the details. Programs that were using the GPU may have failed.
      - {eval_time: 19m, alertname: NvshimGPUXid, exp_alerts: *xid}
      - {eval_time: 20m, alertname: NvshimGPUXid}

  - name: an uncorrectable error alerts until a reset, and correctable ones do not
    interval: 1m
    input_series:
      - {series: 'nvshim_gpu_ecc_errors_total{node="a", index="0", uuid="GPU-0", type="uncorrectable"}', values: '1x5 0x5'}
      - {series: 'nvshim_gpu_ecc_errors_total{node="a", index="1", uuid="GPU-1", type="correctable"}', values: '0+10x10'}
    alert_rule_test:
      - eval_time: 5m
        alertname: NvshimGPUUncorrectableErrors
        exp_alerts:
          - exp_labels: {severity: warning, node: a, index: "0", uuid: GPU-0}
            exp_annotations:
              summary: GPU 0 of a has had uncorrectable memory errors since its last reset.
              description: Drain the GPU and reset it.
      - {eval_time: 10m, alertname: NvshimGPUUncorrectableErrors}

  - name: a pending row alerts until a reset
    interval: 1m
    input_series:
      - {series: 'nvshim_gpu_row_remap_pending{node="a", index="0", uuid="GPU-0"}', values: '0 1 0'}
    alert_rule_test:
      - eval_time: 1m
        alertname: NvshimGPURowRemapPending
        exp_alerts:
          - exp_labels: {severity: warning, node: a, index: "0", uuid: GPU-0}
            exp_annotations:
              summary: GPU 0 of a needs a reset to replace a damaged memory row.
              description: The GPU can work until then. Drain it and reset it when convenient.
      - {eval_time: 2m, alertname: NvshimGPURowRemapPending}

  - name: a failed row alerts
    interval: 1m
    input_series:
      - {series: 'nvshim_gpu_row_remap_failed{node="a", index="0", uuid="GPU-0"}', values: '0 1'}
    alert_rule_test:
      - {eval_time: 0m, alertname: NvshimGPURowRemapFailed}
      - eval_time: 1m
        alertname: NvshimGPURowRemapFailed
        exp_alerts:
          - exp_labels: {severity: critical, node: a, index: "0", uuid: GPU-0}
            exp_annotations:
              summary: GPU 0 of a could not replace a damaged memory row.
              description: The GPU stays out of service. Ask its vendor for a diagnosis or a replacement.

  - name: a GPU is hot by its own limit
    interval: 1m
    input_series:
      - {series: 'nvshim_gpu_temperature_celsius{node="a", index="0", uuid="GPU-0"}', values: '85x15'}
      - {series: 'nvshim_gpu_slowdown_temperature_celsius{node="a", index="0", uuid="GPU-0"}', values: '89x15'}
      - {series: 'nvshim_gpu_temperature_celsius{node="a", index="1", uuid="GPU-1"}', values: '85x15'}
      - {series: 'nvshim_gpu_slowdown_temperature_celsius{node="a", index="1", uuid="GPU-1"}', values: '95x15'}
    alert_rule_test:
      - {eval_time: 5m, alertname: NvshimGPUHot}
      - eval_time: 15m
        alertname: NvshimGPUHot
        exp_alerts:
          - exp_labels: {severity: warning, node: a, index: "0", uuid: GPU-0}
            exp_annotations:
              summary: GPU 0 of a is at most 5 °C below its slowdown temperature.
              description: Check the node's cooling.

  - name: throttling that comes and goes alerts, but not the power cap or a single sample
    interval: 1m
    input_series:
      - {series: 'nvshim_gpu_throttled{node="a", index="0", uuid="GPU-0", reason="sw_thermal"}', values: '1 0 1 0 1 0 1 0 1 0 1 0 1 0 1 0'}
      - {series: 'nvshim_gpu_throttled{node="a", index="1", uuid="GPU-1", reason="power_cap"}', values: '1x15'}
      - {series: 'nvshim_gpu_throttled{node="a", index="1", uuid="GPU-1", reason="hw_slowdown"}', values: '1 0x14'}
    alert_rule_test:
      - {eval_time: 5m, alertname: NvshimGPUThrottled}
      - eval_time: 15m
        alertname: NvshimGPUThrottled
        exp_alerts:
          - exp_labels: {severity: warning, node: a, index: "0", uuid: GPU-0, reason: sw_thermal}
            exp_annotations:
              summary: GPU 0 of a is often slowed down (sw_thermal).
              description: Check the node's cooling and its power supply.
