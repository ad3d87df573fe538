apiVersion: serving.baton.dev/v1alpha1
kind: Router
metadata:
  name: chat
spec:
  replicas: 2
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: chat
spec:
  router: chat
  replicas: 2
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
