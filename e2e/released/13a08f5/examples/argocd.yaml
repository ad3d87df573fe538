# Argo CD: the operator from a checkout of this repository, and how to judge Baton's resources.
# Replace the repository's URL and the image with your own.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: baton
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/baton.git
    targetRevision: main
    path: charts/baton
    helm:
      valuesObject:
        image:
          repository: registry.example.com/baton
  destination:
    name: in-cluster
    namespace: baton-system
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
---
# Merge this entry into your own argocd-cm. Without it, Argo CD gives Routers and pools no health.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
  namespace: argocd
  labels:
    app.kubernetes.io/part-of: argocd
data:
  resource.customizations: |
    serving.baton.dev/*:
      health.lua: |
        if obj.status ~= nil and obj.status.observedGeneration == obj.metadata.generation then
          for _, condition in ipairs(obj.status.conditions or {}) do
            if condition.type == "Ready" then
              local states = {RolledOut = "Healthy", Progressing = "Progressing"}
              return {status = states[condition.reason] or "Degraded", message = condition.message}
            end
          end
        end
        return {status = "Progressing", message = "waiting for the operator"}
