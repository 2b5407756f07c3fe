{{/*
The objects have fixed names, because the programs and the docs refer to them. That also keeps a
cluster from getting two releases, whose installers would undo each other's work.
*/}}

{{- define "nvshim.labels" -}}
app.kubernetes.io/part-of: nvshim
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* YAML reads a tag of digits as a number. */}}
{{- define "nvshim.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- if not (kindIs "string" $tag) }}{{ $tag = int64 $tag | toString }}{{ end -}}
image: {{ ternary (printf "%s@%s" .Values.image.repository .Values.image.digest) (printf "%s:%s" .Values.image.repository $tag) (not (empty .Values.image.digest)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The part of a DaemonSet that all have in common. It takes a list of the root and a name. */}}
{{- define "nvshim.daemonSet" -}}
{{- $root := first . }}{{ $name := last . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "nvshim.labels" $root | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ $root.Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" $name) (include "nvshim.labels" $root | fromYaml) (default dict $root.Values.podLabels) | toYaml | nindent 8 }}
      {{- with $root.Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      enableServiceLinks: false
      {{- with pick $root.Values "priorityClassName" "imagePullSecrets" "affinity" "tolerations" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- end }}

{{/*
Whether the DRA driver takes the place of the device plugin: "true" or "". The value dra is missing
after `helm upgrade --reuse-values` from a release that did not have it. The API is checked here,
so that the check comes before any lookup of it, whichever template Helm renders first.
*/}}
{{- define "nvshim.usesDRA" -}}
{{- if (.Values.dra).enabled }}
{{- if not (.Capabilities.APIVersions.Has "resource.k8s.io/v1") }}
{{- fail "dra.enabled needs the API resource.k8s.io/v1, which Kubernetes has from 1.34 on: upgrade the cluster, or set dra.enabled=false. With `helm template`, pass --api-versions resource.k8s.io/v1" }}
{{- end -}}
true
{{- end }}
{{- end }}

{{/* The security context of the pod that offers the GPUs. It takes a list of the root and that pod's values. */}}
{{- define "nvshim.serverSecurity" -}}
{{- $root := first . }}{{ $server := last . }}
{{- $security := deepCopy ($server.securityContext | default dict) }}
{{- if or $server.sysAdmin (not (dig "accept_env_when_unprivileged" true ($root.Values.settings | default dict))) }}
{{- $security = merge $security (dict "capabilities" (dict "add" (list "SYS_ADMIN"))) }}
{{- end }}
{{- toYaml $security }}
{{- end }}

{{/* A DaemonSet ends the name of each pod with five random characters. */}}
{{- define "nvshim.settings" -}}
{{- $settings := deepCopy (.Values.settings | default dict) }}
{{- /* Both are trusted, because after a change of dra.enabled the new pod may start before its node has the new settings. */}}
{{- $own := list (printf "%s/nvshim-device-plugin-?????" .Release.Namespace) (printf "%s/nvshim-dra-?????" .Release.Namespace) }}
{{- $_ := set $settings "trusted_pods" (concat $own ($settings.trusted_pods | default list)) }}
{{- $_ = set $settings "trusted_namespaces" ($settings.trusted_namespaces | default list) }}
{{- toToml $settings }}
{{- end }}
