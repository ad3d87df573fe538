# For `promtool test rules`. Values are a minute apart. Each case lists all alerts that fire, before and after.
rule_files: [../../../charts/baton/files/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a model loses its last worker
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_workers{namespace="n", router="r", model="m", role="decode", state="ready"}', values: 1x10 0x10}
    promql_expr_test:
      - {eval_time: 12m, expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 14m, expr: *firing, exp_samples: [{labels: '{alertname="BatonModelDown"}', value: 1}]}
  - name: a model is scaled to zero
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_workers{namespace="n", router="r", model="m", role="decode", state="ready"}', values: 0x20}
      - {series: 'baton_operator_desired_replicas{namespace="n", router="r", model="m", role="decode", pool="p"}', values: 0x20}
    promql_expr_test:
      - {eval_time: 14m, expr: *firing, exp_samples: []}
  - name: a Router has no ready pod
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_operator_desired_replicas{namespace="n", router="r", role="router"}', values: 2x30}
      - {series: 'baton_operator_ready_replicas{namespace="n", router="r", role="router"}', values: 1x20 0x10}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing, exp_samples: []}
      - {eval_time: 24m, expr: *firing, exp_samples: [{labels: '{alertname="BatonRouterMissing"}', value: 1}]}
  - name: no replica of a Router answers
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_workers{namespace="n", router="r"}', values: 1x10}
      - {series: 'up{namespace="n", router="r"}', values: 1x10 0x10}
      - {series: 'up{namespace="n", router="not-of-baton"}', values: 0x20}
    promql_expr_test:
      - {eval_time: 12m, expr: *firing, exp_samples: []}
      - {eval_time: 14m, expr: *firing, exp_samples: [{labels: '{alertname="BatonRouterMissing"}', value: 1}]}
  - name: the operator goes away
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x10 stale}
    promql_expr_test:
      - {eval_time: 14m, expr: *firing, exp_samples: []}
      - {eval_time: 17m, expr: *firing, exp_samples: [{labels: '{alertname="BatonOperatorMissing"}', value: 1}]}
  - name: a pool lacks a worker
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_operator_desired_replicas{namespace="n", router="r", pool="p"}', values: 3x30}
      - {series: 'baton_operator_ready_replicas{namespace="n", router="r", pool="p"}', values: 3x10 2x20}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing, exp_samples: []}
      - {eval_time: 22m, expr: *firing, exp_samples: [{labels: '{alertname="BatonWorkersLost"}', value: 1}]}
  - name: a worker is out of reach
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_workers{namespace="n", router="r", pool="p", state="unreachable"}', values: 0x10 1x20}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing, exp_samples: []}
      - {eval_time: 22m, expr: *firing, exp_samples: [{labels: '{alertname="BatonWorkersLost"}', value: 1}]}
  - name: 1% and then 20% miss a target
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_target_requests_total{namespace="n", router="r", model="m"}', values: 0+100x60}
      - {series: 'baton_target_misses_total{namespace="n", router="r", model="m", target="first_token"}', values: 0+1x30 50+20x30}
    promql_expr_test:
      - {eval_time: 30m, expr: *firing, exp_samples: []}
      - {eval_time: 50m, expr: *firing, exp_samples: [{labels: '{alertname="BatonTargetsMissed"}', value: 1}]}
  - name: the hit rate falls from 50% to 9%
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_prompt_tokens_total{namespace="n", router="r", model="m", outcome="new"}', values: 0+100x200}
      - {series: 'baton_prompt_tokens_total{namespace="n", router="r", model="m", outcome="reused_host"}', values: 0+100x120 12010+10x80}
    promql_expr_test:
      - {eval_time: 120m, expr: *firing, exp_samples: []}
      - {eval_time: 155m, expr: *firing, exp_samples: [{labels: '{alertname="BatonHitRateFalling"}', value: 1}]}
  - name: a small model fails beside a busy one
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_responses_total{namespace="n", router="r", model="busy", code="200"}', values: 0+9000x30}
      - {series: 'baton_responses_total{namespace="n", router="r", model="m", code="503"}', values: 0x10 1+1x20}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}
      - {eval_time: 20m, expr: *firing, exp_samples: [{labels: '{alertname="BatonRequestsFailing"}', value: 1}]}
  - name: requests queue
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_queued_requests{namespace="n", router="r", model="m"}', values: 0x5 9x20}
    promql_expr_test:
      - {eval_time: 15m, expr: *firing, exp_samples: []}
      - {eval_time: 17m, expr: *firing, exp_samples: [{labels: '{alertname="BatonOverloaded"}', value: 1}]}
  - name: workers keep failing
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_takeovers_total{namespace="n", router="r", model="m", cause="failed"}', values: 0+1x30}
    promql_expr_test:
      - {eval_time: 15m, expr: *firing, exp_samples: []}
      - {eval_time: 25m, expr: *firing, exp_samples: [{labels: '{alertname="BatonWorkersFailing"}', value: 1}]}
  - name: blocks are damaged
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_worker_rejected_blocks_total{worker="w"}', values: 0x10 50x10}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}
      - {eval_time: 12m, expr: *firing, exp_samples: [{labels: '{alertname="BatonBlocksDamaged"}', value: 1}]}
  - name: a tier is degraded
    interval: 1m
    input_series:
      - {series: 'baton_operator_leader', values: 1x500}
      - {series: 'baton_worker_degraded_tiers{worker="w"}', values: 1x20}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing, exp_samples: []}
      - {eval_time: 11m, expr: *firing, exp_samples: [{labels: '{alertname="BatonTierDegraded"}', value: 1}]}
