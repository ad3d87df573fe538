# kubectl apply -k examples/kustomize
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namePrefix: staging-
resources:
  - stack.yaml
configurations:
  - references.yaml
patches:
  - target: {kind: WorkerPool}
    patch: |
      - op: add
        path: /spec/kvCache
        value: {device: 512Mi, host: 1Gi}
