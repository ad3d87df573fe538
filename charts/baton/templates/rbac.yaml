{{- $name := include "baton.name" . }}
{{- $kind := ternary "Role" "ClusterRole" .Values.singleNamespace }}
{{- /* A cluster-wide name must not collide with a release of the same name elsewhere. */}}
{{- $access := ternary $name (printf "%s-%s" $name .Release.Namespace) .Values.singleNamespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "baton.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $access }}
  {{- if .Values.singleNamespace }}
  namespace: {{ .Release.Namespace }}
  {{- end }}
  labels: {{- include "baton.labels" . | nindent 4 }}
rules:
  - apiGroups: [serving.baton.dev]
    resources: [routers, workerpools]
    verbs: [get, list, watch]
  - apiGroups: [serving.baton.dev]
    resources: [routers/status, workerpools/status]
    verbs: [patch]
  # The children. Some clusters let only those who may delete an object set its owner.
  {{- range $group, $resources := dict
    "" "configmaps, services, serviceaccounts" "apps" "deployments" "policy" "poddisruptionbudgets"
    "networking.k8s.io" "networkpolicies" "rbac.authorization.k8s.io" "roles, rolebindings" }}
  - apiGroups: [{{ quote $group }}]
    resources: [{{ $resources }}]
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  # It annotates pods, and makes the followers of a worker that spans nodes from its leader's template.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # The operator grants this to routers, which needs it to hold it.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # It can read no Secret but its own. Creation cannot be limited by name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [baton-fleet-token]
    verbs: [get, list, watch, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace }}
  labels: {{- include "baton.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
{{- range $role, $roleKind := dict $access $kind (printf "%s-lease" $name) "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $roleKind }}Binding
metadata:
  name: {{ $role }}
  {{- if eq $roleKind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $roleKind }}
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
