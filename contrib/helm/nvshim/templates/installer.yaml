{{ include "nvshim.daemonSet" (list . "nvshim-installer") }}
      serviceAccountName: nvshim-installer
      # The installer reaches the host through the mount namespace of its first process.
      hostPID: true
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: installer
          {{- include "nvshim.image" . | nindent 10 }}
          command: [nvshim, node, run]
          args:
            - --node=$(NODE_NAME)
            - --pod-uid=$(POD_UID)
            - --namespace={{ .Release.Namespace }}
            # The settings are a part of the pod, so that a change of them rolls out as an upgrade does.
            - {{ printf "--settings=%s" (include "nvshim.settings" . | replace "$" "$$") | toJson }}
            - --default={{ .Values.runtime.default }}
            - --replace-toolkit={{ .Values.runtime.replaceToolkit }}
            - --dry-run={{ .Values.installer.dryRun }}
            - {{ printf "--containerd-config=%s" .Values.installer.containerdConfig | quote }}
            - --restart-timeout={{ .Values.installer.restartTimeout }}
            {{- if include "nvshim.usesDRA" . }}
            - --dra
            {{- else }}
            - --plugin-config-map={{ .Values.devicePlugin.existingConfigMap | default "nvshim-device-plugin" }}
            - --default-plugin-config={{ .Values.devicePlugin.defaultConfig }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: NVSHIM_HOST_FOLDER
              value: {{ .Values.installer.hostFolder }}
          ports:
            - name: metrics
              containerPort: 9436
          # An upgrade goes on to more nodes only while the new installers succeed.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
          resources:
            {{- toYaml .Values.installer.resources | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
