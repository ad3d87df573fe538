# Between them, these resources set every field.
apiVersion: serving.baton.dev/v1alpha1
kind: Router
metadata:
  name: all
spec:
  replicas: 2
  image: localhost/baton:pinned
  apiKeysSecretRef: {name: keys}
  placement: {disaggregation: Never}
  waitForWorkerSeconds: 60
  podTemplate:
    metadata:
      annotations: {team: search}
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: native
spec:
  router: all
  role: Both
  replicas: 0
  image: localhost/baton:pinned
  model: {name: local, path: /models/local}
  engine: {kind: Native, threads: 4}
  kvCache:
    blockSize: 32
    device: 1073741824
    host: 2Gi
    disk: {size: 20G, path: /mnt/blocks}
    pool:
      url: rediss://valkey:6379
      passwordSecretRef: {name: valkey, key: password}
  rollout: {maxSurge: 2, maxUnavailable: 1}
  podTemplate:
    spec:
      nodeSelector: {disk: fast}
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: vllm
spec:
  router: all
  role: Prefill
  gpus: 2
  model:
    name: org/model
    revision: v2
    tokenSecretRef: {name: hub, key: token}
    cacheClaimName: models
  engine:
    kind: VLLM
    image: localhost/vllm:pinned
    args: [--max-model-len, "8192"]
    transfer: Nixl
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: simulated
spec:
  router: all
  role: Decode
  model: {name: org/model}
  engine: {kind: Simulated, speedup: 2.5}
