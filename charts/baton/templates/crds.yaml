{{- /* Templates, because Helm never upgrades a crds/ folder. Kept on uninstall, because deleting a CRD deletes its resources. */}}
{{- range $path, $_ := .Files.Glob "files/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
---
{{ toYaml $crd }}
{{- end }}
