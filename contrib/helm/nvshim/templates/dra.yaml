{{- if include "nvshim.usesDRA" . }}
{{- $shared := pick .Values.devicePlugin "nodeSelector" "sysAdmin" "hostPID" "kubeletRoot" "securityContext" "resources" }}
{{- $dra := mergeOverwrite (deepCopy $shared) (deepCopy .Values.dra) }}
{{- $kubelet := clean $dra.kubeletRoot }}
{{- $exposed := or .Values.metrics.expose .Values.podMonitor.enabled -}}
{{ include "nvshim.daemonSet" (list . "nvshim-dra") }}
      runtimeClassName: {{ .Values.runtimeClass.name }}
      serviceAccountName: nvshim-dra
      hostPID: {{ $dra.hostPID }}
      nodeSelector:
        {{- merge (dict "nvshim/ready" "true") (default dict $dra.nodeSelector) (default dict .Values.nodeSelector) | toYaml | nindent 8 }}
      containers:
        - name: driver
          {{- include "nvshim.image" . | nindent 10 }}
          command: [nvshim, dra]
          args:
            - --sharing={{ dig "sharing" "enabled" false $dra }}
            - --sharing-fallback={{ dig "sharing" "fallback" "whole" $dra }}
            {{- with $dra.excludeDevices }}
            - {{ printf "--exclude-devices=%s" (join "," .) | quote }}
            {{- end }}
            - {{ printf "--kubelet-root=%s" $kubelet | quote }}
            # The installer publishes what this file says.
            - --status-file=/run/dra/dra-status.json
            - --host-settings=/etc/host-settings/config.toml
            - --host-state=/run/host-state
            - --host-cgroups=/run/host-cgroups
            - --host-programs={{ .Values.installer.hostFolder }}/bin
            {{- if $exposed }}
            - --listen=:9437
            {{- end }}
            {{- range $dra.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # The shim grants this request because the chart's settings trust the pod.
            - name: NVIDIA_VISIBLE_DEVICES
              value: management.nvidia.com/gpu=all
            # Pods with claims cannot end without this one, so it also starts while NVIDIA's driver is missing.
            - name: NVSHIM_DRIVER_OPTIONAL
              value: "true"
          {{- if $exposed }}
          ports:
            - name: metrics
              containerPort: 9437
          {{- end }}
          readinessProbe:
            exec:
              command: [nvshim, dra, ready]
            timeoutSeconds: 6
          resources:
            {{- toYaml $dra.resources | nindent 12 }}
          securityContext:
            {{- include "nvshim.serverSecurity" (list . $dra) | nindent 12 }}
          volumeMounts:
            - {name: status, mountPath: /run/dra}
            - {name: settings, mountPath: /etc/host-settings, readOnly: true}
            - {name: host-state, mountPath: /run/host-state, readOnly: true}
            # The cgroups show whether a claim's containers have ended.
            - {name: host-cgroups, mountPath: /run/host-cgroups, readOnly: true, recursiveReadOnly: IfPossible}
            - {name: inventory, mountPath: /run/containerd-shim-nvidia}
            - {name: health, mountPath: /var/lib/containerd-shim-nvidia/plugin}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            # The driver tells kubelet the path of its socket, so these paths are the same as on the host.
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
            - {name: socket, mountPath: {{ printf "%s/plugins/gpu.nvidia.com" $kubelet | quote }}}
            - {name: pod-resources, mountPath: {{ printf "%s/pod-resources" $kubelet | quote }}, readOnly: true}
      volumes:
        - name: status
          hostPath: {path: /run/containerd-shim-nvidia/plugin, type: DirectoryOrCreate}
        - name: settings
          hostPath: {path: /etc/containerd-shim-nvidia, type: Directory}
        - name: host-state
          hostPath: {path: /run/containerd-shim-nvidia, type: DirectoryOrCreate}
        - name: host-cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: inventory
          emptyDir: {}
        - name: health
          hostPath: {path: /var/lib/containerd-shim-nvidia/plugin, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: registry
          hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}
        - name: socket
          hostPath: {path: {{ printf "%s/plugins/gpu.nvidia.com" $kubelet | quote }}, type: DirectoryOrCreate}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $kubelet | quote }}, type: Directory}
{{- end }}
