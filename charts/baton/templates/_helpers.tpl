{{- define "baton.name" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "baton.image" -}}
{{- $tag := .Values.image.tag }}
{{- /* Helm reads 20261231 as a float, and would print it with an exponent. */}}
{{- if and (kindIs "float64" $tag) (eq (floor $tag) $tag) }}{{ $tag = int64 $tag }}{{ end }}
{{- $tag = ternary "" (toString $tag) (kindIs "invalid" $tag) }}
{{- if contains "@sha256:" .Values.image.repository }}{{ .Values.image.repository }}
{{- else if hasPrefix "sha256:" $tag }}{{ .Values.image.repository }}@{{ $tag }}
{{- else }}{{ .Values.image.repository }}:{{ $tag | default .Chart.AppVersion }}
{{- end }}
{{- end }}

{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
