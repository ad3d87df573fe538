{{- define "baton.monitoringMetadata" -}}
name: {{ .Release.Name }}
namespace: {{ .Release.Namespace }}
labels: {{- include "baton.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "baton.monitoringMetadata" . | nindent 2 }}
spec:
  namespaceSelector:
    any: {{ not .Values.singleNamespace }}
  selector:
    matchExpressions:
      - {key: serving.baton.dev/router, operator: Exists}
  podMetricsEndpoints:
    - port: admin
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_serving_baton_dev_router]
          targetLabel: router
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "baton.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # A metric's namespace is that of its Router or pool.
      honorLabels: true
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "baton.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  baton.json: {{ .Files.Get "files/monitoring/dashboard.json" | quote }}
{{- end }}
