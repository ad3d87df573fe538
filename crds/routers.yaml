# Generated from crds/src. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: routers.serving.baton.dev
spec:
  group: serving.baton.dev
  names:
    categories:
    - baton
    kind: Router
    plural: routers
    singular: router
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.placement.disaggregation
      name: Disaggregation
      type: string
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Available
      type: integer
      jsonPath: .status.readyReplicas
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Size
      type: integer
      jsonPath: .status.desiredReplicas
      priority: 1
    - name: Image
      type: string
      jsonPath: .status.image
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Serves the OpenAI API and sends each request to where its cache is.
        properties:
          spec:
            description: An OpenAI endpoint for the pools that name it. It gets a Service of the same name, on port 8000.
            properties:
              allowedOrigins:
                description: |-
                  Web pages of these origins may call the router from a browser. Each is a scheme and a host,
                  such as `https://chat.example.com`, or `*` for all.
                items:
                  pattern: ^(\*|[a-z-]+://[^/* ]+)$
                  type: string
                type: array
              apiKeysSecretRef:
                description: |-
                  Makes clients give an API key. In the Secret, each entry is named after a tenant and holds
                  that tenant's keys, one a line.
                nullable: true
                properties:
                  name:
                    description: The name of a Secret in the same namespace.
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              controlTokensInMessages:
                description: |-
                  How a control token, such as `<|im_start|>`, is read in a user's or a tool's message. With
                  `Text`, the default, it stays text. With `Parse` it is that token, so the message can open
                  and close turns.
                enum:
                - Text
                - Parse
                type: string
              disruptionBudget:
                description: How many pods a node's drain may take at once. By default, one.
                nullable: true
                properties:
                  maxUnavailable:
                    description: How many may be unavailable, instead of `minAvailable`.
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a whole number, or a percentage from 0% to 100%
                      rule: type(self) == int || self.matches('^(100|[1-9]?[0-9])%$')
                  minAvailable:
                    description: 'How many must stay available: a number or a percentage.'
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a whole number, or a percentage from 0% to 100%
                      rule: type(self) == int || self.matches('^(100|[1-9]?[0-9])%$')
                type: object
              image:
                description: The Baton image. By default, the operator's.
                nullable: true
                type: string
              placement:
                default:
                  disaggregation: Auto
                description: How requests are placed on workers.
                properties:
                  disaggregation:
                    default: Auto
                    description: |-
                      When a Prefill worker computes the prompt: `Auto` when that is estimated to be faster,
                      `Always` whenever one is up, or `Never`.
                    enum:
                    - Auto
                    - Always
                    - Never
                    type: string
                type: object
              podTemplate:
                description: |-
                  A partial pod template, which is merged over the generated one. The container is named
                  `router`.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              replicas:
                default: 1
                description: The number of router pods. Leave it out when an autoscaler sets it.
                format: int32
                minimum: 0.0
                type: integer
              sendHeadersAfterSeconds:
                description: |-
                  For proxies that cut a silent connection: a stream begins by then, even with no token, and
                  a later error is an event in it. By default a stream begins with its first token.
                maximum: 65535.0
                minimum: 0.0
                nullable: true
                type: integer
              targets:
                description: |-
                  The latencies that 99% of requests should stay within. Autoscaling aims for them, and misses
                  are counted. Changing them restarts nothing.
                nullable: true
                properties:
                  firstToken:
                    description: The time to a request's first token, such as `2s`.
                    maxLength: 12
                    nullable: true
                    pattern: ^[0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m)$
                    type: string
                    x-kubernetes-validations:
                    - message: must be a time above zero, such as 2s or 50ms
                      rule: self.matches('[1-9]')
                  tokenGap:
                    description: The mean gap between an answer's tokens, such as `50ms`.
                    maxLength: 12
                    nullable: true
                    pattern: ^[0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m)$
                    type: string
                    x-kubernetes-validations:
                    - message: must be a time above zero, such as 2s or 50ms
                      rule: self.matches('[1-9]')
                type: object
              tenants:
                description: |-
                  Each tenant's weight, priority, quota and models. One that is not listed has the defaults.
                  Changing the list restarts nothing.
                items:
                  properties:
                    models:
                      description: The models and adapters that it may see and use. By default, all.
                      items:
                        type: string
                      nullable: true
                      type: array
                    name:
                      description: The name of its entry in the Secret of `apiKeysSecretRef`.
                      minLength: 1
                      type: string
                    priority:
                      description: '`Batch` work uses what is idle, and yields to `Interactive` work, which is the default.'
                      enum:
                      - Interactive
                      - Batch
                      type: string
                    tokensPerMinute:
                      description: |-
                        How many tokens of prompts and answers it may use in any minute, on all of the Router's
                        replicas together. Beyond that it gets 429. By default, there is no limit.
                      minimum: 1.0
                      nullable: true
                      type: integer
                    weight:
                      description: Its share of an overloaded fleet, beside other tenants of its priority. By default, 1.
                      maximum: 1000.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                  required:
                  - name
                  type: object
                maxItems: 1000
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              waitForWorkerSeconds:
                default: 0
                description: |-
                  How long a request waits when its model has no worker, as after scaling to zero. With 0 it
                  gets 503 at once.
                maximum: 65535.0
                minimum: 0.0
                type: integer
            type: object
            default: {}
            x-kubernetes-validations:
            - rule: '!has(self.tenants) || size(self.tenants) == 0 || has(self.apiKeysSecretRef)'
              message: tenants need apiKeysSecretRef, since a key tells whose a request is
            - rule: '!has(self.disruptionBudget) || has(self.disruptionBudget.minAvailable) != has(self.disruptionBudget.maxUnavailable)'
              message: disruptionBudget needs either minAvailable or maxUnavailable
          status:
            nullable: true
            properties:
              commit:
                description: |-
                  For a pool: the Hub commit that its workers serve. In a rollout it changes when the last old
                  pod has gone.
                nullable: true
                type: string
              conditions:
                default: []
                description: |-
                  `Ready` is true once every pod is ready and runs the current spec. `Reconciling` is present
                  while `Ready` is false. docs/operations.md lists the others.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              desiredReplicas:
                description: 'The number of pods that there should be: `spec.replicas`, or what autoscaling has decided.'
                format: int32
                nullable: true
                type: integer
              frontEnd:
                description: 'For a pool: what renders its chats and reads its replies, `Baton` or `Engine`.'
                nullable: true
                type: string
              frontEndReason:
                description: 'For a pool: why its front end is the engine''s.'
                nullable: true
                type: string
              image:
                default: ''
                description: The image that the pods run.
                type: string
              observedGeneration:
                default: 0
                description: The generation that this status describes.
                format: int64
                type: integer
              readyReplicas:
                default: 0
                description: The number of pods that are ready.
                format: int32
                type: integer
              replicas:
                default: 0
                description: The number of pods that exist. A worker that spans nodes counts as one.
                format: int32
                type: integer
              replyFormat:
                description: 'For a pool: the format in which its model''s reasoning and tool calls are read.'
                nullable: true
                type: string
              selector:
                default: ''
                description: The label selector of the pods, for autoscalers.
                type: string
            type: object
            default:
              observedGeneration: -1
        title: Router
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 55 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: metadata.name must be at most 55 lower-case letters, digits and hyphens, starting with a letter and not ending with a hyphen
        - rule: '!self.metadata.name.endsWith(''-workers'')'
          message: metadata.name must not end in -workers, which names a pool's Service
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
