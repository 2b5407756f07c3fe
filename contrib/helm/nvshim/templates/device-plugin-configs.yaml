{{- $plugin := .Values.devicePlugin }}
{{- if and $plugin.existingConfigMap (or $plugin.config $plugin.configs) }}
{{- fail "devicePlugin.existingConfigMap takes the place of devicePlugin.config and devicePlugin.configs: remove those, or move them into that ConfigMap" }}
{{- end }}
{{- if not (or $plugin.existingConfigMap (include "nvshim.usesDRA" .)) }}
{{- if and $plugin.config (hasKey ($plugin.configs | default dict) "default") }}
{{- fail "devicePlugin.config and devicePlugin.configs.default are the same config: set only one of them" }}
{{- end }}
{{- $configs := deepCopy ($plugin.configs | default dict) }}
{{- if not (hasKey $configs "default") }}{{ $_ := set $configs "default" ($plugin.config | default dict) }}{{ end }}
{{- if not (hasKey $configs ($plugin.defaultConfig | default "default")) }}
{{- fail (printf "devicePlugin.defaultConfig names no config: use one of %s" (keys $configs | sortAlpha | join ", ")) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: nvshim-device-plugin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "nvshim.labels" . | nindent 4 }}
data:
  {{- range $name, $config := $configs }}
  {{ quote $name }}: |
    {{- merge (dict "version" "v1") $config | toYaml | nindent 4 }}
  {{- end }}
{{- end }}
