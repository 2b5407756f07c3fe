{{- if and .Values.admissionPolicy.enabled (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy") }}
# RBAC cannot limit a DaemonSet's pods to their own nodes. Without this policy, root on one node
# could use the installer's token to relabel or cordon all the others.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nvshim-installer
  labels:
    {{- include "nvshim.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-installer
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:nvshim-installer"
  variables:
    - name: before
      expression: oldObject.metadata.?labels.orValue({})
    - name: after
      expression: object.metadata.?labels.orValue({})
  validations:
    - expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
      message: an installer may change only its own node
    - expression: object.spec == oldObject.spec
      message: an installer may not change its node's spec
    - expression: >-
        [variables.before, variables.after].all(labels, labels.all(key,
        key == "nvshim/ready" || key.startsWith("nvidia.com/") || variables.before[?key] == variables.after[?key]))
      message: an installer may change only the labels nvshim/ready and nvidia.com/*
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nvshim-installer
  labels:
    {{- include "nvshim.labels" . | nindent 4 }}
spec:
  policyName: nvshim-installer
  validationActions: [Deny]
{{- end }}
