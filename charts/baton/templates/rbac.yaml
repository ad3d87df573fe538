apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "baton.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
rules:
  - apiGroups: [serving.baton.dev]
    resources: [routers, workerpools]
    verbs: [get, list, watch]
  - apiGroups: [serving.baton.dev]
    resources: [routers/status, workerpools/status]
    verbs: [patch]
  # Some clusters let only those who may delete an object set its owner.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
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
    verbs: [get, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "baton.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "baton.name" . }}
    namespace: {{ .Release.Namespace }}
