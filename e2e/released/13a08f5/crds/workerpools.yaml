# Generated from crds/src. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workerpools.serving.baton.dev
spec:
  group: serving.baton.dev
  names:
    categories:
    - baton
    kind: WorkerPool
    plural: workerpools
    singular: workerpool
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.router
      name: Router
      type: string
    - jsonPath: .spec.role
      name: Role
      type: string
    - jsonPath: .spec.model.name
      name: Model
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
        description: Identical workers that serve one model in one role.
        properties:
          spec:
            description: Identical workers that serve one model in one role.
            properties:
              engine:
                default:
                  kind: Native
                description: What runs the model.
                properties:
                  args:
                    description: 'VLLM: more arguments for `vllm serve`.'
                    items:
                      type: string
                    type: array
                  image:
                    description: 'VLLM: the stock image. By default, `vllm/vllm-openai:v0.35.0`. `baton up` runs `vllm` from PATH instead.'
                    nullable: true
                    type: string
                  kind:
                    default: Native
                    description: '`Native` is Baton''s own engine, and `VLLM` a released vLLM. `Simulated` has timing only, for planning and router benchmarks.'
                    enum:
                    - Native
                    - VLLM
                    - Simulated
                    type: string
                  speedup:
                    description: 'Simulated: how many times faster than its timing model it runs. By default, 1.'
                    format: double
                    minimum: 0.001
                    nullable: true
                    type: number
                  threads:
                    description: 'Native on a CPU: compute threads. By default, one for each CPU that the worker may use.'
                    maximum: 65535.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  transfer:
                    description: 'VLLM: what carries blocks from prefill to decode. By default, `Baton`.'
                    enum:
                    - Baton
                    - Nixl
                    type: string
                type: object
              gpus:
                default: 0
                description: GPUs a worker. With 0, it runs on the CPU.
                maximum: 65535.0
                minimum: 0.0
                type: integer
              image:
                description: The Baton image. By default, the operator's, with the tag suffix `-cuda` for a native engine with `gpus`.
                nullable: true
                type: string
              kvCache:
                default:
                  blockSize: 16
                description: Where KV blocks are kept.
                properties:
                  blockSize:
                    default: 16
                    description: Tokens a block. The native engine needs an even number.
                    maximum: 4096.0
                    minimum: 1.0
                    type: integer
                  device:
                    description: |-
                      What the forward pass reads: GPU memory, or RAM on a CPU, where the default is 1Gi. If it holds
                      less than the model's context, it limits the length of a request.
                    minimum: 0.0
                    nullable: true
                    pattern: ^[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)?$
                    x-kubernetes-int-or-string: true
                  disk:
                    description: A tier on disk.
                    nullable: true
                    properties:
                      path:
                        description: A folder on the node, which workers may share. Without it, an emptyDir.
                        nullable: true
                        type: string
                      size:
                        description: The most that one worker stores.
                        minimum: 0.0
                        pattern: ^[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)?$
                        x-kubernetes-int-or-string: true
                    required:
                    - size
                    type: object
                  host:
                    description: A tier in host memory.
                    minimum: 0.0
                    nullable: true
                    pattern: ^[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)?$
                    x-kubernetes-int-or-string: true
                  pool:
                    description: A tier in Valkey or Redis, shared by all workers.
                    nullable: true
                    properties:
                      passwordSecretRef:
                        description: The server's password.
                        nullable: true
                        properties:
                          key:
                            description: The entry of that Secret.
                            minLength: 1
                            type: string
                          name:
                            description: A Secret in the same namespace.
                            minLength: 1
                            type: string
                        required:
                        - key
                        - name
                        type: object
                      url:
                        description: '`redis://host:port`, or `rediss://` for TLS. For a cluster, any one of its nodes.'
                        type: string
                    required:
                    - url
                    type: object
                type: object
              model:
                description: What to serve.
                properties:
                  cacheClaimName:
                    description: A PersistentVolumeClaim that keeps downloads. Without it, each pod downloads the model.
                    nullable: true
                    type: string
                  name:
                    description: What clients ask for. It is also the Hugging Face Hub id, unless `path` is set.
                    minLength: 1
                    type: string
                  path:
                    description: A folder that holds the model, instead of the Hub.
                    nullable: true
                    type: string
                  revision:
                    description: A branch, tag or commit on the Hub. By default, `main`.
                    nullable: true
                    type: string
                  tokenSecretRef:
                    description: A Hub token, for private and gated models.
                    nullable: true
                    properties:
                      key:
                        description: The entry of that Secret.
                        minLength: 1
                        type: string
                      name:
                        description: A Secret in the same namespace.
                        minLength: 1
                        type: string
                    required:
                    - key
                    - name
                    type: object
                required:
                - name
                type: object
              podTemplate:
                description: Merged over the generated pod template. The container is named `worker`.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              replicas:
                default: 1
                description: Workers. Leave it out under an autoscaler.
                format: int32
                minimum: 0.0
                type: integer
              role:
                default: Both
                description: |-
                  `Prefill` workers compute prompts for others. `Decode` and `Both` workers generate, and compute
                  their own prompts when no Prefill worker does.
                enum:
                - Prefill
                - Decode
                - Both
                type: string
              rollout:
                default:
                  maxSurge: 1
                  maxUnavailable: 0
                description: How pods are replaced.
                properties:
                  maxSurge:
                    default: 1
                    description: Extra pods that may exist during a rollout.
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                  maxUnavailable:
                    default: 0
                    description: Pods that may be missing during a rollout. Raise it when there is no spare GPU.
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                type: object
              router:
                description: The Router, in the same namespace, that sends requests to this pool.
                maxLength: 55
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                type: string
            required:
            - model
            - router
            type: object
            x-kubernetes-validations:
            - rule: self.rollout.maxSurge > 0 || self.rollout.maxUnavailable > 0
              message: maxSurge and maxUnavailable cannot both be 0
              fieldPath: .rollout
            - rule: self.engine.kind != 'Native' || self.gpus <= 1
              message: must be 0 or 1 for the Native engine; VLLM can use more
              fieldPath: .gpus
            - rule: self.engine.kind != 'Simulated' || self.gpus == 0
              message: must be 0 for the Simulated engine
              fieldPath: .gpus
            - rule: '!has(self.engine.threads) || (self.engine.kind == ''Native'' && self.gpus == 0)'
              message: is for the Native engine on a CPU
              fieldPath: .engine.threads
            - rule: self.engine.kind == 'VLLM' || !has(self.engine.image) || size(self.engine.image) == 0
              message: is for the VLLM engine
              fieldPath: .engine.image
            - rule: self.engine.kind == 'VLLM' || !has(self.engine.args) || size(self.engine.args) == 0
              message: is for the VLLM engine
              fieldPath: .engine.args
            - rule: self.engine.kind == 'VLLM' || !has(self.engine.transfer) || self.engine.transfer != 'Nixl'
              message: can be Nixl only for the VLLM engine
              fieldPath: .engine.transfer
            - rule: self.engine.kind == 'Simulated' || !has(self.engine.speedup) || self.engine.speedup == 1.0
              message: is for the Simulated engine
              fieldPath: .engine.speedup
            - rule: self.engine.kind != 'Native' || self.kvCache.blockSize % 2 == 0
              message: must be even for the Native engine
              fieldPath: .kvCache.blockSize
            - rule: '!has(self.kvCache.pool) || self.kvCache.pool.url.matches(''^(redis|valkey)s?://.'')'
              message: must be redis://HOST:PORT, or rediss://HOST:PORT for TLS
              fieldPath: .kvCache.pool.url
            - rule: '!has(self.model.path) || size(self.model.path) > 0'
              message: must not be empty
              fieldPath: .model.path
          status:
            nullable: true
            properties:
              conditions:
                default: []
                description: |-
                  `Ready` is true once every pod runs the current spec. A pool with workers also has `CacheAwareRouting` and
                  `BlocksManaged`. `Reconciling` is there while `Ready` is false.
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
                description: Pods that are ready.
                format: int32
                type: integer
              replicas:
                default: 0
                description: Pods that exist.
                format: int32
                type: integer
              selector:
                default: ''
                description: Selects the pods, for autoscalers.
                type: string
            type: object
            default:
              observedGeneration: -1
        required:
        - spec
        title: WorkerPool
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 55 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: metadata.name must be at most 55 lower-case letters, digits and hyphens, starting with a letter and not ending with a hyphen
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
