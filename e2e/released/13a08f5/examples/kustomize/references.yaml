# Lets Kustomize follow a renamed Router, Secret or claim into the resources that name it.
nameReference:
  - kind: Router
    fieldSpecs:
      - {kind: WorkerPool, path: spec/router}
  - kind: Secret
    fieldSpecs:
      - {kind: Router, path: spec/apiKeysSecretRef/name}
      - {kind: WorkerPool, path: spec/model/tokenSecretRef/name}
      - {kind: WorkerPool, path: spec/kvCache/pool/passwordSecretRef/name}
  - kind: PersistentVolumeClaim
    fieldSpecs:
      - {kind: WorkerPool, path: spec/model/cacheClaimName}
