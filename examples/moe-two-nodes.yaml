# A large mixture-of-experts model on two nodes of eight GPUs. THIS HAS NOT BEEN RUN: Baton has run
# workers that span nodes only on CPUs, with tiny models.
apiVersion: serving.baton.dev/v1alpha1
kind: Router
metadata:
  name: deepseek
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: deepseek
spec:
  router: deepseek
  nodes: 2
  gpus: 8 # in each pod
  rollout: # there are no spare nodes
    maxSurge: 0
    maxUnavailable: 1
  model:
    name: deepseek-ai/DeepSeek-V3.1
    cacheClaimName: models # ReadWriteMany, since both pods load the weights
  engine:
    kind: VLLM
    # The experts are spread over all 16 GPUs, and each GPU has a cache that is routed to on its own.
    # Without the first three arguments, each node would be one pipeline stage of 8 tensor ranks.
    args: [--data-parallel-size, "16", --enable-expert-parallel, --max-model-len, "65536"]
  kvCache:
    host: 400Gi # in each pod, shared equally by its 8 ranks
  podTemplate:
    spec:
      affinity:
        podAffinity:
          # Keeps a group's pods in one zone.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchExpressions: [{key: serving.baton.dev/group, operator: Exists}]
                matchLabelKeys: [serving.baton.dev/group]
      containers:
        - name: worker
          resources:
            requests: {cpu: "64", memory: 600Gi}
            # The name depends on the cluster's RDMA device plugin.
            limits: {rdma/ib: "1"}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
