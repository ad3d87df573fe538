{{- /* Templates, because Helm never upgrades a crds/ folder. Kept on uninstall, because deleting a CRD deletes its resources. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "files/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false") }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
