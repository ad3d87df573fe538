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
        description: Identical workers that serve one model in one role.
        properties:
          spec:
            description: Identical workers that serve one model in one role.
            properties:
              autoscaling:
                description: |-
                  Lets the operator size the pool for its load and its Router's `targets`. Changing it restarts
                  nothing.
                nullable: true
                properties:
                  maxReplicas:
                    description: The most workers.
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                  minReplicas:
                    description: The fewest workers. With 0, the pool has none while its model is idle. By default, 1.
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                required:
                - maxReplicas
                type: object
              canary:
                description: |-
                  Makes it a canary, which gets a fixed share of its model's conversations whatever its
                  replicas. Changing it restarts nothing.
                nullable: true
                properties:
                  percent:
                    description: With 0, it serves only requests that ask for it in the header `x-baton-pool`.
                    maximum: 100.0
                    minimum: 0.0
                    type: integer
                required:
                - percent
                type: object
              disruptionBudget:
                description: How many workers a node's drain may take at once. By default, one.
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
              engine:
                default:
                  kind: Native
                description: The engine that runs the model.
                properties:
                  args:
                    description: 'For `VLLM` and `SGLang`: more arguments for `vllm serve` or `sglang serve`.'
                    items:
                      type: string
                    type: array
                  image:
                    description: |-
                      For `VLLM` and `SGLang`: the engine's image. By default, `vllm/vllm-openai:v0.35.0` or
                      `lmsysorg/sglang:v1.0.1`. `baton up` runs `vllm` or `sglang` from PATH instead.
                    nullable: true
                    type: string
                  kind:
                    default: Native
                    description: |-
                      `Native` is Baton's own engine. `VLLM` and `SGLang` are releases of those, unmodified.
                      `Simulated` imitates an engine's timing without running a model, for planning and for router
                      benchmarks.
                    enum:
                    - Native
                    - VLLM
                    - SGLang
                    - Simulated
                    type: string
                  speedup:
                    description: 'For `Simulated`: how many times faster than its timing model it runs. By default, 1.'
                    format: double
                    minimum: 0.001
                    nullable: true
                    type: number
                  threads:
                    description: |-
                      For `Native` on a CPU: compute threads per worker. By default, one per CPU that the worker
                      may use.
                    maximum: 65535.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  transfer:
                    description: |-
                      For `VLLM` and `SGLang`: what transfers KV blocks from prefill to decode workers. By default,
                      `Baton`. Only `VLLM` has `Nixl`.
                    enum:
                    - Baton
                    - Nixl
                    type: string
                type: object
              gpuResource:
                description: |-
                  The resource by which the cluster grants `gpus`, such as `amd.com/gpu` or a MIG profile. Pods
                  tolerate a taint of that name. By default, `nvidia.com/gpu`.
                maxLength: 317
                nullable: true
                pattern: ^[a-z0-9.-]+/[A-Za-z0-9._-]+$
                type: string
              gpus:
                default: 0
                description: GPUs per pod. With 0, workers run on the CPU.
                maximum: 65535.0
                minimum: 0.0
                type: integer
              image:
                description: |-
                  The Baton image. The default is the operator's, with `-cuda` added to its tag for the Native
                  engine with `gpus`.
                nullable: true
                type: string
              kvCache:
                default: {}
                description: The size of KV blocks, and the tiers that cache them.
                properties:
                  blockSize:
                    description: |-
                      Tokens per block. By default vLLM chooses, and the other engines use 16. The Native engine
                      needs an even number.
                    maximum: 4096.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  device:
                    description: |-
                      The size per worker of the cache that the engine computes from: GPU memory, or RAM on a CPU,
                      where the default is 1Gi. If it holds less than the model's context, it limits the length of
                      a request.
                    minimum: 0.0
                    nullable: true
                    pattern: ^[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)?$
                    x-kubernetes-int-or-string: true
                  disk:
                    description: A tier on disk.
                    nullable: true
                    properties:
                      path:
                        description: A folder on the node, which workers may share. Without it, each pod uses an emptyDir.
                        nullable: true
                        type: string
                      size:
                        description: The tier's size per pod.
                        minimum: 0.0
                        pattern: ^[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)?$
                        x-kubernetes-int-or-string: true
                    required:
                    - size
                    type: object
                  host:
                    description: The size per pod of a tier in host memory.
                    minimum: 0.0
                    nullable: true
                    pattern: ^[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)?$
                    x-kubernetes-int-or-string: true
                  pool:
                    description: 'The shared pool: a tier in Valkey or Redis that all workers use.'
                    nullable: true
                    properties:
                      passwordSecretRef:
                        description: The server's password.
                        nullable: true
                        properties:
                          key:
                            description: The key of an entry in that Secret.
                            minLength: 1
                            type: string
                          name:
                            description: The name of a Secret in the same namespace.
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
                description: The model to serve.
                properties:
                  adapters:
                    description: |-
                      LoRA adapters, for `VLLM` and `SGLang`. Changing the list restarts no worker. Giving a pool
                      this field does, once, so start with `[]` if adapters will come.
                    items:
                      properties:
                        name:
                          description: What clients give as their `model`.
                          maxLength: 128
                          minLength: 1
                          type: string
                        path:
                          description: A folder that holds the adapter, as PEFT saves it. Workers notice when its files change.
                          minLength: 1
                          nullable: true
                          type: string
                        repository:
                          description: A Hugging Face Hub id, instead of `path`.
                          minLength: 1
                          nullable: true
                          type: string
                        revision:
                          description: A branch, tag or commit of the `repository`. By default, `main`. Each worker resolves it once.
                          nullable: true
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 1000
                    nullable: true
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  cacheClaimName:
                    description: |-
                      A PersistentVolumeClaim that keeps downloads, and the kernels that an engine compiles. Without
                      it, each pod downloads the model.
                    nullable: true
                    type: string
                  chatTemplate:
                    description: A Jinja chat template, to use instead of the model's.
                    type: string
                  frontEnd:
                    description: |-
                      What renders chats and reads replies. `Baton` is the router, and `Engine` is vLLM. `Auto`,
                      the default, takes `Baton` where that gives the same prompts as the engine and knows the
                      reply format.
                    enum:
                    - Auto
                    - Baton
                    - Engine
                    type: string
                  name:
                    description: |-
                      The model name that clients ask for. It is also the Hugging Face Hub id, unless `path` is
                      set.
                    minLength: 1
                    type: string
                  path:
                    description: A folder that holds the model, to use instead of the Hub.
                    nullable: true
                    type: string
                  replyFormat:
                    description: |-
                      How the model writes reasoning and tool calls, instead of what is told from its template.
                      docs/models.md lists the names.
                    enum:
                    - ''
                    - apertus
                    - apriel
                    - cohere
                    - cohere2
                    - deepseek-v3
                    - deepseek-v3.1
                    - deepseek-v3.2
                    - deepseek-v4
                    - firefunction
                    - functionary-v3.1
                    - functionary-v3.2
                    - gemma4
                    - gigachat3
                    - gigachat3.1
                    - glm-4.5
                    - glm-4.7
                    - granite3
                    - harmony
                    - hermes
                    - hunyuan3
                    - kimi-k2
                    - kimi-k3
                    - lfm2
                    - llama3
                    - minicpm5
                    - minimax-m1
                    - minimax-m2
                    - minimax-m3
                    - mistral
                    - mistral-v3
                    - muse
                    - nemotron
                    - qwen3-coder
                    - seed
                    - solar
                    type: string
                  revision:
                    description: A branch, tag or commit on the Hub. By default, `main`. It is resolved once per rollout.
                    nullable: true
                    type: string
                  tokenSecretRef:
                    description: A Hub token, for private and gated models.
                    nullable: true
                    properties:
                      key:
                        description: The key of an entry in that Secret.
                        minLength: 1
                        type: string
                      name:
                        description: The name of a Secret in the same namespace.
                        minLength: 1
                        type: string
                    required:
                    - key
                    - name
                    type: object
                required:
                - name
                type: object
              nodes:
                description: Pods per worker, for a model that does not fit on one node. By default, 1.
                maximum: 64.0
                minimum: 1.0
                nullable: true
                type: integer
              podTemplate:
                description: |-
                  A partial pod template, which is merged over the generated one. The container is named
                  `worker`.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              replicas:
                default: 1
                description: The number of workers. Leave it out when an autoscaler sets it. With `autoscaling` it is ignored.
                format: int32
                minimum: 0.0
                type: integer
              role:
                default: Both
                description: |-
                  What the workers do. `Prefill` workers compute prompts for other workers. `Decode` and
                  `Both` workers generate tokens, and compute a prompt themselves when no Prefill worker does.
                enum:
                - Prefill
                - Decode
                - Both
                type: string
              rollout:
                default:
                  maxSurge: 1
                  maxUnavailable: 0
                description: How pods are replaced when the spec changes.
                properties:
                  maxSurge:
                    default: 1
                    description: 'How many workers beyond `replicas` may exist during a rollout: a number, or a percentage.'
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a whole number, or a percentage from 0% to 100%
                      rule: type(self) == int || self.matches('^(100|[1-9]?[0-9])%$')
                  maxUnavailable:
                    default: 0
                    description: |-
                      How many workers may be unavailable during a rollout: a number, or a percentage.
                      Raise it when there is no spare GPU.
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a whole number, or a percentage from 0% to 100%
                      rule: type(self) == int || self.matches('^(100|[1-9]?[0-9])%$')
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
            - rule: self.engine.kind != 'Native' || !has(self.nodes) || self.nodes == 1
              message: must be 1 for the Native engine; VLLM and SGLang can span nodes
              fieldPath: .nodes
            - rule: '!has(self.autoscaling) || !has(self.autoscaling.minReplicas) || self.autoscaling.minReplicas <= self.autoscaling.maxReplicas'
              message: maxReplicas must be at least 1, and at least minReplicas
              fieldPath: .autoscaling
            - rule: '![self.rollout.maxSurge, self.rollout.maxUnavailable].all(amount, type(amount) == int ? amount == 0 : amount == ''0%'')'
              message: maxSurge and maxUnavailable cannot both be 0
              fieldPath: .rollout
            - rule: '!has(self.disruptionBudget) || has(self.disruptionBudget.minAvailable) != has(self.disruptionBudget.maxUnavailable)'
              message: needs either minAvailable or maxUnavailable
              fieldPath: .disruptionBudget
            - rule: self.engine.kind != 'Native' || self.gpus <= 1
              message: must be 0 or 1 for the Native engine; VLLM and SGLang can use more
              fieldPath: .gpus
            - rule: self.engine.kind != 'Simulated' || self.gpus == 0
              message: must be 0 for the Simulated engine
              fieldPath: .gpus
            - rule: self.engine.kind != 'Native' || !has(self.gpuResource) || self.gpuResource.startsWith('nvidia.com/')
              message: must be one of nvidia.com for the Native engine, which runs on CUDA
              fieldPath: .gpuResource
            - rule: '!has(self.engine.threads) || (self.engine.kind == ''Native'' && self.gpus == 0)'
              message: is for the Native engine on a CPU
              fieldPath: .engine.threads
            - rule: self.engine.kind in ['VLLM', 'SGLang'] || !has(self.engine.image) || size(self.engine.image) == 0
              message: is for the VLLM and SGLang engines
              fieldPath: .engine.image
            - rule: self.engine.kind in ['VLLM', 'SGLang'] || !has(self.engine.args) || size(self.engine.args) == 0
              message: is for the VLLM and SGLang engines
              fieldPath: .engine.args
            - rule: self.engine.kind == 'VLLM' || !has(self.engine.transfer) || self.engine.transfer != 'Nixl'
              message: can be Nixl only for the VLLM engine
              fieldPath: .engine.transfer
            - rule: self.engine.kind == 'VLLM' || !has(self.model.frontEnd) || self.model.frontEnd != 'Engine'
              message: can be Engine only for the VLLM engine
              fieldPath: .model.frontEnd
            - rule: self.engine.kind == 'Simulated' || !has(self.engine.speedup) || self.engine.speedup == 1.0
              message: is for the Simulated engine
              fieldPath: .engine.speedup
            - rule: self.engine.kind != 'Native' || !has(self.kvCache.blockSize) || self.kvCache.blockSize % 2 == 0
              message: must be even for the Native engine
              fieldPath: .kvCache.blockSize
            - rule: '!has(self.kvCache.pool) || self.kvCache.pool.url.matches(''^(redis|valkey)s?://.'')'
              message: must be redis://HOST:PORT, or rediss://HOST:PORT for TLS
              fieldPath: .kvCache.pool.url
            - rule: '!has(self.model.path) || size(self.model.path) > 0'
              message: must not be empty
              fieldPath: .model.path
            - rule: self.engine.kind != 'Native' || !has(self.model.adapters) || size(self.model.adapters) == 0
              message: are not supported by the Native engine; VLLM and SGLang can serve them
              fieldPath: .model.adapters
            - rule: '!has(self.model.adapters) || self.model.adapters.all(a, a.name != self.model.name)'
              message: must not have the model's own name
              fieldPath: .model.adapters
            - rule: '!has(self.model.adapters) || self.model.adapters.all(a, has(a.path) != has(a.repository) && (has(a.repository) || !has(a.revision)))'
              message: each needs either a path, or a repository and perhaps a revision
              fieldPath: .model.adapters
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
