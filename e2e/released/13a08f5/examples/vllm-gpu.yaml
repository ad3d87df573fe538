# Stock vLLM on GPUs, with prefill and decode apart, tiers below the GPU, and one download for all pods.
# It needs a Secret `hub` with a Hugging Face token, and a storage class that allows ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: serving.baton.dev/v1alpha1
kind: Router
metadata:
  name: qwen
spec:
  replicas: 2
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: qwen-prefill
spec:
  router: qwen
  role: Prefill
  gpus: 1
  rollout: {maxSurge: 0, maxUnavailable: 1} # needs no spare GPU
  model:
    name: Qwen/Qwen3-8B
    tokenSecretRef: {name: hub, key: token}
    cacheClaimName: models
  engine:
    kind: VLLM
    args: [--max-model-len, "32768"]
  kvCache:
    host: 32Gi
    disk: {size: 200Gi}
  podTemplate:
    spec:
      containers:
        - name: worker
          resources:
            requests: {cpu: "8", memory: 56Gi}
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: qwen-decode
spec:
  router: qwen
  role: Decode
  replicas: 2
  gpus: 1
  rollout: {maxSurge: 0, maxUnavailable: 1}
  model:
    name: Qwen/Qwen3-8B
    tokenSecretRef: {name: hub, key: token}
    cacheClaimName: models
  engine:
    kind: VLLM
    args: [--max-model-len, "32768"]
