{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: nvshim
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "nvshim.labels" . | fromYaml) (default dict .Values.podMonitor.labels) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: nvshim
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # In these metrics, namespace, pod and container name the workload, and not the scraped pod.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
