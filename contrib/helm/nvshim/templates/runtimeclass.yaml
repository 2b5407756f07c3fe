{{- $existing := lookup "node.k8s.io/v1" "RuntimeClass" "" .Values.runtimeClass.name }}
{{- if and $existing (ne $existing.handler "nvidia") }}
{{- fail (printf "the RuntimeClass %s exists with the handler %s, and not nvidia: choose another runtimeClass.name" .Values.runtimeClass.name $existing.handler) }}
{{- end }}
{{- $isOthers := and $existing (ne (dig "metadata" "labels" "app.kubernetes.io/part-of" "" $existing) "nvshim") }}
{{- if and .Values.runtimeClass.create (not $isOthers) }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ .Values.runtimeClass.name }}
  labels:
    {{- include "nvshim.labels" . | nindent 4 }}
handler: nvidia
scheduling:
  nodeSelector:
    nvshim/ready: "true"
{{- end }}
