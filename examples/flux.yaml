# Flux: the operator from a checkout of this repository, and then the resources of examples/kustomize.
# Replace the repository's URL and the image with your own.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: baton
  namespace: flux-system
spec:
  url: https://git.example.com/baton.git
  ref: {branch: main}
  interval: 10m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: baton
  namespace: flux-system
spec:
  interval: 10m
  releaseName: baton
  targetNamespace: baton-system
  install: {createNamespace: true}
  chart:
    spec:
      chart: charts/baton
      reconcileStrategy: Revision # or a commit that keeps the chart's version is not deployed
      sourceRef: {kind: GitRepository, name: baton}
  values:
    image:
      repository: registry.example.com/baton
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: baton-models
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: baton}
  path: examples/kustomize
  targetNamespace: default
  prune: true
  interval: 10m
  retryInterval: 30s # until the release has installed the CRDs
  wait: true # until every Router and pool is Ready
  timeout: 15m
