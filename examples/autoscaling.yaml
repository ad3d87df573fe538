# Baton can size a pool itself: see sized-by-targets.yaml. This is for clusters that scale everything with KEDA.
# Lets KEDA scale a pool on demand, down to zero. It needs KEDA, and a Prometheus that scrapes the routers
# (the chart's monitoring.podMonitor). The pool has no `replicas`, so that applying it never undoes the autoscaler.
apiVersion: serving.baton.dev/v1alpha1
kind: Router
metadata:
  name: elastic
spec:
  waitForWorkerSeconds: 300 # long enough for a first worker to start
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: elastic
spec:
  router: elastic
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: elastic
spec:
  scaleTargetRef:
    apiVersion: serving.baton.dev/v1alpha1
    kind: WorkerPool
    name: elastic
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Name the pool's own namespace and model. For a Prefill pool, use role="prefill".
        query: >-
          sum(baton_demand_requests{namespace="default", router="elastic",
          model="HuggingFaceTB/SmolLM2-135M-Instruct", role="decode"})
        threshold: "16" # requests per worker
