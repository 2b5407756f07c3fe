apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-device-plugin
  namespace: {{ .Release.Namespace }}
data:
  config.yaml: |
    {{- merge (dict "version" "v1") .Values.config | toYaml | nindent 4 }}
