apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-device-plugin
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nvshim-device-plugin
      app.kubernetes.io/instance: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nvshim-device-plugin
        app.kubernetes.io/instance: {{ .Release.Name }}
      {{- with .Values.config }}
      annotations:
        checksum/config: {{ toYaml . | sha256sum }}
      {{- end }}
    spec:
      runtimeClassName: {{ .Values.runtimeClass.name }}
      priorityClassName: {{ .Values.priorityClassName }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: plugin
          image: {{ .Values.image }}
          imagePullPolicy: IfNotPresent
          args:
            - --config-file=/etc/device-plugin/config.yaml
            {{- if .Values.metrics.expose }}
            - --listen=:9435
            {{- end }}
            {{- range .Values.args }}
            - {{ quote . }}
            {{- end }}
          env:
            # The shim grants this request only if it trusts the pod. See the
            # trusted_namespaces setting.
            - name: NVIDIA_VISIBLE_DEVICES
              value: management.nvidia.com/gpu=all
            # The plugin offers no GPU while the node's settings are invalid. An older image
            # would refuse the flag --host-settings, but ignores this variable.
            - name: HOST_SETTINGS
              value: /host/etc/containerd-shim-nvidia/config.toml
          {{- if .Values.metrics.expose }}
          ports:
            - name: metrics
              containerPort: 9435
          {{- end }}
          readinessProbe:
            exec:
              command: [nvshim, device-plugin, ready]
            timeoutSeconds: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          # The plugin runs as root only because root owns kubelet's folders.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]{{ if .Values.sysAdmin }}, add: [SYS_ADMIN]{{ end }}{{ "}" }}
            seccompProfile: {type: RuntimeDefault}
            {{- with .Values.seLinuxOptions }}
            # SELinux keeps an ordinary container from kubelet's sockets and the host's folders.
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/device-plugin, readOnly: true}
            - {name: host-settings, mountPath: /host/etc/containerd-shim-nvidia, readOnly: true}
            - {name: inventory, mountPath: /run/containerd-shim-nvidia}
            - {name: health, mountPath: /var/lib/containerd-shim-nvidia/plugin}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: labels, mountPath: /etc/kubernetes/node-feature-discovery/features.d}
      volumes:
        - name: config
          configMap:
            name: {{ .Release.Name }}-device-plugin
        - name: host-settings
          hostPath: {path: /etc/containerd-shim-nvidia, type: DirectoryOrCreate}
        - name: inventory
          emptyDir: {}
        - name: health
          hostPath: {path: /var/lib/containerd-shim-nvidia/plugin, type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ .Values.kubeletRoot }}/pod-resources, type: Directory}
        - name: labels
          hostPath: {path: /etc/kubernetes/node-feature-discovery/features.d, type: DirectoryOrCreate}
