# The operator's image. Router and worker pods run it too, unless their resource names another.
# No image is published yet: build and push your own, as the README shows.
image:
  repository: baton
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# The rest applies to the operator's pod alone.
imagePullSecrets: []
resources:
  requests:
    cpu: 10m
    memory: 64Mi
nodeSelector: {}
tolerations: []
