# Helm runs this job before it deletes anything, and stops if the job fails.
apiVersion: batch/v1
kind: Job
metadata:
  name: nvshim-removal
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "nvshim.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nvshim-removal
    spec:
      restartPolicy: Never
      serviceAccountName: nvshim-removal
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        kubernetes.io/os: linux
      # It runs even if all nodes have been drained, but not on a node that is down.
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      containers:
        - name: removal
          {{- include "nvshim.image" . | nindent 10 }}
          command: [nvshim, node, remove-all]
          args:
            - --namespace={{ .Release.Namespace }}
            - --timeout={{ .Values.removal.timeout }}
          resources:
            {{- toYaml .Values.removal.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
