# The operator sizes the pool to meet the Router's targets, down to zero. Nothing else has to be installed.
apiVersion: serving.baton.dev/v1alpha1
kind: Router
metadata:
  name: sized
spec:
  targets:
    firstToken: 2s
    tokenGap: 50ms
  waitForWorkerSeconds: 300 # long enough for a first worker to start
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: sized
spec:
  router: sized
  autoscaling:
    minReplicas: 0
    maxReplicas: 8
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
