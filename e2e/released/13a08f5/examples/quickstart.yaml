# A router, a prefill worker and a decode worker for a small chat model, on CPUs.
# `baton up` runs this file when it is given no other.
apiVersion: serving.baton.dev/v1alpha1
kind: Router
metadata:
  name: chat
spec:
  placement:
    disaggregation: Always # Auto, the default, splits only when that is estimated to be faster
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: chat-prefill
spec:
  router: chat
  role: Prefill
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  kvCache:
    device: 512Mi
---
apiVersion: serving.baton.dev/v1alpha1
kind: WorkerPool
metadata:
  name: chat-decode
spec:
  router: chat
  role: Decode
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  kvCache:
    device: 512Mi
