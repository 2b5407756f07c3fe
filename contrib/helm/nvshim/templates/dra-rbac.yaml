{{- define "nvshim.draRights" -}}
name: nvshim-dra
cluster:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], resourceNames: [gpu.nvidia.com], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
{{- end }}

{{- if include "nvshim.usesDRA" . }}
{{- include "nvshim.account" (set (include "nvshim.draRights" . | fromYaml) "root" .) }}
{{- if .Values.admissionPolicy.enabled }}
---
# Without this policy, root on one node could use the driver's token to withdraw or invent the
# devices of all the others.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nvshim-dra
  labels:
    {{- include "nvshim.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - name: is-driver
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:nvshim-dra"
  variables:
    - name: nodes
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    # An update cannot change a slice's node, driver or pool.
    - name: spec
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
  validations:
    - expression: variables.nodes == [variables.spec.?nodeName.orValue("")]
      message: a DRA driver may change only the slices of its own node
    - expression: variables.spec.driver == "gpu.nvidia.com"
      message: this DRA driver may change only the slices of gpu.nvidia.com
    # A slice of a newer generation would supersede those of another node's pool.
    - expression: request.operation == "DELETE" || variables.nodes == [variables.spec.pool.name]
      message: a DRA driver may publish only the pool that is named after its node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nvshim-dra
  labels:
    {{- include "nvshim.labels" . | nindent 4 }}
spec:
  policyName: nvshim-dra
  validationActions: [Deny]
{{- end }}
{{- end }}
