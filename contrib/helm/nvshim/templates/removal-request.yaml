{{- /*
The removal job can write its request only into this ConfigMap, and cannot create it. Any later
installation, upgrade or rollback deletes it. That calls off a removal which was interrupted, even if
its job has yet to start.
*/}}
{{- range $hooks := list "pre-delete" "pre-install,pre-upgrade,pre-rollback" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nvshim-removal
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "nvshim.labels" $ | nindent 4 }}
  annotations:
    helm.sh/hook: {{ $hooks }}
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation{{ if ne $hooks "pre-delete" }},hook-succeeded{{ end }}
{{- end }}
