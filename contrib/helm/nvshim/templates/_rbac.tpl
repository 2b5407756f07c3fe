{{/*
A service account with its rights. It takes a dict of the root, the account's name, and the rules for
the whole cluster and for the chart's namespace. Either list may be missing.
*/}}
{{- define "nvshim.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "nvshim.labels" .root | nindent 4 }}
{{- range $kind, $rules := dict "ClusterRole" .cluster "Role" .namespace }}
{{- range $isBinding := ternary list (list false true) (empty $rules) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}{{ if $isBinding }}Binding{{ end }}
metadata:
  name: {{ $.name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "nvshim.labels" $.root | nindent 4 }}
{{- if $isBinding }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ $.root.Release.Namespace | quote }}, name: {{ $.name }}}
{{- else }}
rules:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
