groups:
  - name: baton
    rules:
      - alert: BatonRequestsFailing
        expr: |
          sum by (namespace, router) (rate(baton_responses_total{code=~"5.."}[5m]))
            / sum by (namespace, router) (rate(baton_responses_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the requests to {{ $labels.router }} fail. `baton status` shows which workers are out of reach.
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
