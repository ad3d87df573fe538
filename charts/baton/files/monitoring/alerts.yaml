# docs/alerts.md says what to do about each.
groups:
  - name: baton
    rules:
      - alert: BatonModelDown
        # A model that has been scaled to zero is not down.
        expr: |
          max by (namespace, router, model) (baton_workers{role="decode", state="ready"}) == 0
            unless max by (namespace, router, model) (baton_operator_desired_replicas{role="decode"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The model {{ $labels.model }} has no ready worker on {{ $labels.router }}.
      - alert: BatonRouterMissing
        expr: |
          max by (namespace, router) (baton_operator_ready_replicas{role="router"}) == 0
            and max by (namespace, router) (baton_operator_desired_replicas{role="router"}) > 0
          or
          max by (namespace, router) (up) == 0
            and max by (namespace, router) (count_over_time(baton_workers[60m]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the Router {{ $labels.router }} is ready and answers.
      - alert: BatonOperatorMissing
        expr: absent(baton_operator_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No Baton operator leads. Running pods serve on, but no change is applied and no pool is sized.
      - alert: BatonWorkersLost
        expr: |
          max by (namespace, router, pool) (baton_operator_desired_replicas{pool!=""} - baton_operator_ready_replicas) > 0
          or
          max by (namespace, router, pool) (baton_workers{state="unreachable"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The pool {{ $labels.pool }} has lacked workers for 10 minutes.
      - alert: BatonTargetsMissed
        expr: |
          sum by (namespace, router, model, target) (rate(baton_target_misses_total[10m]))
            / ignoring (target) group_left sum by (namespace, router, model) (rate(baton_target_requests_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests for {{ $labels.model }} miss the target for {{ $labels.target }}.
      - alert: BatonHitRateFalling
        expr: |
          sum by (namespace, router, model) (rate(baton_prompt_tokens_total{outcome=~"reused_.*"}[15m]))
            / sum by (namespace, router, model) (rate(baton_prompt_tokens_total[15m]))
          < 0.5 * (
            sum by (namespace, router, model) (rate(baton_prompt_tokens_total{outcome=~"reused_.*"}[360m] offset 30m))
              / sum by (namespace, router, model) (rate(baton_prompt_tokens_total[360m] offset 30m)) > 0.1
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cache hit rate of {{ $labels.model }} is below half of what it was in the last six hours.
      - alert: BatonRequestsFailing
        expr: |
          sum by (namespace, router, model) (rate(baton_responses_total{code=~"5.."}[5m]))
            / sum by (namespace, router, model) (rate(baton_responses_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the requests for {{ $labels.model }} on {{ $labels.router }} fail. `baton status` shows which workers are out of reach.
      - alert: BatonOverloaded
        expr: sum by (namespace, router, model) (baton_queued_requests) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} have been waiting for 10 minutes. Its pools need more replicas.
      - alert: BatonWorkersFailing
        expr: sum by (namespace, router, model) (rate(baton_takeovers_total{cause="failed"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.model }} keep dying or stalling, and others take over their requests.
      - alert: BatonBlocksDamaged
        expr: max by (namespace, pool, worker) (increase(baton_worker_rejected_blocks_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: KV blocks fail verification on {{ $labels.worker }}. Answers stay right, but a disk or a network is at fault.
      - alert: BatonTierDegraded
        expr: max by (namespace, pool, worker) (baton_worker_degraded_tiers) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A cache tier of {{ $labels.worker }} is being skipped. `baton status` gives the cause.
