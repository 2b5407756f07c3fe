{{- define "nvshim.installerRights" -}}
name: nvshim-installer
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
namespace:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [nvshim-removal{{ if not (include "nvshim.usesDRA" .) }}, {{ .Values.devicePlugin.existingConfigMap | default "nvshim-device-plugin" | quote }}{{ end }}]
    verbs: [list, watch]
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [nvshim-installer], verbs: [get]}
{{- end }}

{{- /* The removal has an account of its own, so that no node holds a token that can start one. */}}
{{- define "nvshim.removalRights" -}}
name: nvshim-removal
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
namespace:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [nvshim-removal], verbs: [patch, delete]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [nvshim-installer], verbs: [get]}
{{- end -}}

{{ include "nvshim.account" (set (include "nvshim.installerRights" . | fromYaml) "root" .) }}
---
{{ include "nvshim.account" (set (include "nvshim.removalRights" . | fromYaml) "root" .) }}
