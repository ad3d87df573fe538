# A Router behind a gateway. Keep the HTTPRoute or the Ingress, whichever your cluster has.
# See docs/gateways.md.
apiVersion: serving.baton.dev/v1alpha1
kind: Router
metadata:
  name: chat
spec:
  replicas: 2
  sendHeadersAfterSeconds: 30 # below the 60 s after which most proxies cut a silent connection
  allowedOrigins: [https://chat.example.com]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  parentRefs:
    - name: public # your Gateway
  hostnames: [llm.example.com]
  rules:
    - backendRefs:
        - name: chat
          port: 8000
      timeouts:
        request: 0s # off; Envoy's default of 15 s would cut every longer answer
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: chat
  annotations:
    # These are ingress-nginx's. An answer that is not streamed is silent until it is whole.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m
spec:
  ingressClassName: nginx
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: chat
                port:
                  number: 8000
