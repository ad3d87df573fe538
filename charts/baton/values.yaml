# The operator's image. Router and worker pods run it too, unless their resource names another.
# No image is published yet: build and push your own, as docs/install.md shows.
image:
  repository: baton
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The whole name of the image for the Native engine with GPUs. By default, the one above with -cuda
  # added to its tag. An image that is given by digest has no such variant, so name it here.
  cuda: ""

# Replace running routers and workers whose image is not the operator's, unless their resource names it.
upgradePods: false

# Leave pods' user and group to the cluster. It is turned on where OpenShift's API is found.
openShift: false

# Look after the release's namespace alone, with a Role instead of a ClusterRole.
singleNamespace: false

crds:
  # Turn it off where a cluster's admin, or another release, installs them.
  install: true

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
  # For all three, such as the label that your Prometheus selects by.
  labels: {}

# The rest applies to the operator's pods alone. One of them leads.
replicas: 1
imagePullSecrets: []
resources:
  requests:
    cpu: 10m
    memory: 64Mi
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
