# Every value, set to something other than its default.
image:
  repository: localhost/baton
  tag: pinned
  pullPolicy: Never
singleNamespace: true
crds:
  install: false
monitoring:
  podMonitor: true
  alerts: true
  dashboard: true
  labels: {release: prometheus}
replicas: 2
imagePullSecrets: [{name: registry}]
resources:
  limits: {memory: 256Mi}
nodeSelector: {role: system}
tolerations: [{key: system, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]
priorityClassName: system-cluster-critical
global: {team: search}
enabled: true
