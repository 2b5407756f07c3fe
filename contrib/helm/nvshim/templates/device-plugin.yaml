{{- if not (include "nvshim.usesDRA" .) }}
{{- $plugin := .Values.devicePlugin }}
{{- $exposed := or .Values.metrics.expose .Values.podMonitor.enabled -}}
{{ include "nvshim.daemonSet" (list . "nvshim-device-plugin") }}
      runtimeClassName: {{ .Values.runtimeClass.name }}
      automountServiceAccountToken: false
      hostPID: {{ $plugin.hostPID }}
      nodeSelector:
        {{- merge (dict "nvshim/ready" "true") (default dict $plugin.nodeSelector) (default dict .Values.nodeSelector) | toYaml | nindent 8 }}
      containers:
        - name: plugin
          {{- include "nvshim.image" . | nindent 10 }}
          command: [nvshim, device-plugin]
          args:
            # The installer writes the first file, and publishes what the second says.
            - --config-file=/etc/device-plugin/config.yaml
            - --status-file=/run/device-plugin/status.json
            - --labels-file=
            - --host-settings=/etc/host-settings/config.toml
            # The pod gets no driver if it starts before the installer has written the settings that allow it.
            - --driver-timeout=30s
            {{- if $exposed }}
            - --listen=:9435
            {{- end }}
            {{- range $plugin.args }}
            - {{ quote . }}
            {{- end }}
          env:
            # The shim grants this request because the chart's settings trust the pod.
            - name: NVIDIA_VISIBLE_DEVICES
              value: management.nvidia.com/gpu=all
          {{- if $exposed }}
          ports:
            - name: metrics
              containerPort: 9435
          {{- end }}
          readinessProbe:
            exec:
              command: [nvshim, device-plugin, ready]
            timeoutSeconds: 6
          resources:
            {{- toYaml $plugin.resources | nindent 12 }}
          securityContext:
            {{- include "nvshim.serverSecurity" (list . $plugin) | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/device-plugin, readOnly: true}
            - {name: status, mountPath: /run/device-plugin}
            - {name: settings, mountPath: /etc/host-settings, readOnly: true}
            - {name: inventory, mountPath: /run/containerd-shim-nvidia}
            - {name: health, mountPath: /var/lib/containerd-shim-nvidia/plugin}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
      volumes:
        - name: config
          hostPath: {path: /var/lib/containerd-shim-nvidia/plugin-config, type: Directory}
        - name: status
          hostPath: {path: /run/containerd-shim-nvidia/plugin, type: DirectoryOrCreate}
        - name: settings
          hostPath: {path: /etc/containerd-shim-nvidia, type: Directory}
        - name: inventory
          emptyDir: {}
        - name: health
          hostPath: {path: /var/lib/containerd-shim-nvidia/plugin, type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $plugin.kubeletRoot | quote }}, type: Directory}
{{- end }}
