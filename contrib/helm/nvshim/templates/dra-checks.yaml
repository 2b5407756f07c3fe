{{- /* This file renders nothing. It refuses the changes of dra.enabled that would do harm. */}}
{{- if include "nvshim.usesDRA" . }}

{{- $plugin := .Values.devicePlugin }}
{{- $excludes := contains "--exclude-devices" (join " " $plugin.args) }}
{{- range append (values ($plugin.configs | default dict)) $plugin.config }}
{{- /* The index 0 would count as empty unless it is made a text. */}}
{{- $excludes = or $excludes (default dict . | dig "exclude" list | join ",") }}
{{- end }}
{{- if and $excludes (not .Values.dra.excludeDevices) }}
{{- fail "the values under devicePlugin exclude GPUs, which the DRA driver would offer: list them in dra.excludeDevices, or remove the exclusion" }}
{{- end }}

{{- else if lookup "apps/v1" "DaemonSet" .Release.Namespace "nvshim-dra" }}

{{- /* A node without the label has its GPUs from a DRA driver that is not the chart's. */}}
{{- $held := list }}
{{- range $claim := (lookup "resource.k8s.io/v1" "ResourceClaim" "" "").items }}
{{- range dig "status" "allocation" "devices" "results" list $claim }}
{{- if and (eq .driver "gpu.nvidia.com") (le (len $held) 10) (dig "metadata" "labels" "nvshim/ready" "" (lookup "v1" "Node" "" .pool)) }}
{{- $held = append $held (printf "%s/%s" $claim.metadata.namespace $claim.metadata.name) | uniq }}
{{- end }}
{{- end }}
{{- end }}
{{- if gt (len $held) 10 }}{{ $held = append (slice $held 0 10) "and more" }}{{ end }}
{{- if $held }}
{{- fail (printf "the pods that hold these claims could not end without the DRA driver: %s. Delete those pods first, or keep dra.enabled=true" (join ", " $held)) }}
{{- end }}

{{- end }}
