{{- if and (include "nvshim.usesDRA" .) (dig "deviceClasses" "create" true (.Values.dra | default dict)) }}
{{- range $name, $type := dict "gpu.nvidia.com" "gpu" "mig.nvidia.com" "mig" "vfio.gpu.nvidia.com" "vfio" }}
{{- $existing := lookup "resource.k8s.io/v1" "DeviceClass" "" $name }}
{{- if or (not $existing) (eq (dig "metadata" "labels" "app.kubernetes.io/part-of" "" $existing) "nvshim") }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "nvshim.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.nvidia.com" && device.attributes["gpu.nvidia.com"].type == {{ quote $type }}
  {{- with and (eq $type "gpu") (dig "deviceClasses" "extendedResourceName" "nvidia.com/gpu" $.Values.dra) }}
  extendedResourceName: {{ . }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
