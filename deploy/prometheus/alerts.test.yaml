# promtool test rules deploy/prometheus/alerts.test.yaml
# An instance is named for its story. Each check lists all the instances that fire, so the rest must not.
rule_files: [alerts.yaml]
tests:
  - name: KvfenceGuardHoldsTimingOut
    interval: 1m
    input_series:
      - series: 'kvfence_guard_holds_total{instance="tenth", outcome="timeout"}'
        values: 0+1x60
      - series: 'kvfence_guard_holds_total{instance="tenth", outcome="acknowledged"}'
        values: 0+9x60
      - series: 'kvfence_guard_holds_total{instance="hundredth", outcome="timeout"}'
        values: 0+1x60
      - series: 'kvfence_guard_holds_total{instance="hundredth", outcome="acknowledged"}'
        values: 0+99x60
      - series: 'kvfence_guard_holds_total{instance="idle", outcome="timeout"}'
        values: 0x60
      - series: 'kvfence_guard_holds_total{instance="idle", outcome="acknowledged"}'
        values: 0x60
      - series: 'kvfence_guard_holds_total{instance="long-ago", outcome="timeout"}'
        values: 50x60
      - series: 'kvfence_guard_holds_total{instance="long-ago", outcome="acknowledged"}'
        values: 0+1x60
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardHoldsTimingOut", alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardHoldsTimingOut", alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{instance="tenth"}', value: 1}

  - name: KvfenceSglangHoldsTimingOut
    interval: 1m
    input_series:
      - series: 'sglang:decode_deferred_kv_release_total{instance="first-ever", outcome="timeout"}'
        values: _x25 1x35
      - series: 'sglang:decode_deferred_kv_release_total{instance="first-ever", outcome="drained"}'
        values: 0+50x60
      - series: 'sglang:decode_deferred_kv_release_total{instance="another", outcome="timeout"}'
        values: 3x25 4x35
      - series: 'sglang:decode_deferred_kv_release_total{instance="long-ago", outcome="timeout"}'
        values: 3x60
      - series: 'sglang:decode_deferred_kv_release_total{instance="all-drained", outcome="drained"}'
        values: 0+50x60
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceSglangHoldsTimingOut", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceSglangHoldsTimingOut", alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{instance="first-ever"}', value: 1}
          - {labels: '{instance="another"}', value: 1}
      - expr: count by (instance) (ALERTS{alertname="KvfenceSglangHoldsTimingOut", alertstate="firing"})
        eval_time: 50m
        exp_samples: []

  - name: KvfenceGuardViolation
    interval: 1m
    input_series:
      - series: 'kvfence_guard_violations_total{instance="rises", reason="bad_seal"}'
        values: 0x25 1x35
      - series: 'kvfence_guard_violations_total{instance="before-first-scrape", reason="bad_seal"}'
        values: _x25 1x35
      - series: 'kvfence_guard_violations_total{instance="clean", reason="bad_seal"}'
        values: 0x60
      - series: 'kvfence_guard_violations_total{instance="restarted", reason="bad_seal"}'
        values: 4x25 0x35
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardViolation", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardViolation", alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{instance="rises"}', value: 1}
          - {labels: '{instance="before-first-scrape"}', value: 1}
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardViolation", alertstate="firing"})
        eval_time: 50m
        exp_samples: []

  - name: KvfenceGuardInactive
    interval: 1m
    input_series:
      - series: 'up{instance="failed", kvfence="guard"}'
        values: 1x20
      - series: 'kvfence_guard_active{instance="failed", mode="observe"}'
        values: 0x20
      - series: 'up{instance="never-loaded", kvfence="guard"}'
        values: 1x20
      - series: 'up{instance="starting", kvfence="guard"}'
        values: 1x20
      - series: 'kvfence_guard_active{instance="starting", mode="enforce"}'
        values: 0x2 1x18
      - series: 'up{instance="not-an-engine"}'
        values: 1x20
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardInactive", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardInactive", alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="failed"}', value: 1}
          - {labels: '{instance="never-loaded"}', value: 1}

  - name: KvfenceQuarantineNearBudget
    interval: 1m
    input_series:
      - series: 'kvfence_guard_quarantined_slots{instance="near"}'
        values: 0x4 90x10
      - series: 'kvfence_guard_quarantine_budget_slots{instance="near"}'
        values: 100x15
      - series: 'kvfence_guard_quarantined_slots{instance="half"}'
        values: 0x4 50x10
      - series: 'kvfence_guard_quarantine_budget_slots{instance="half"}'
        values: 100x15
      - series: 'kvfence_guard_quarantined_slots{instance="no-budget"}'
        values: 0x4 0x10
      - series: 'kvfence_guard_quarantine_budget_slots{instance="no-budget"}'
        values: 0x15
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceQuarantineNearBudget", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceQuarantineNearBudget", alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="near"}', value: 1}

  - name: KvfenceGuardDraining
    interval: 1m
    input_series:
      - series: 'kvfence_guard_draining{instance="draining"}'
        values: 0x4 1x10
      - series: 'kvfence_guard_draining{instance="serving"}'
        values: 0x15
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardDraining", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceGuardDraining", alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="draining"}', value: 1}

  - name: KvfencePublicPrefixUnused
    interval: 1m
    input_series:
      - series: 'kvfence_guard_screened_total{job="busy", instance="one"}'
        values: 0+10x120
      - series: 'kvfence_guard_public_prefix_hits_total{job="busy", instance="one", prefix="never"}'
        values: 0x120
      - series: 'kvfence_guard_public_prefix_hits_total{job="busy", instance="one", prefix="used"}'
        values: 0x120
      - series: 'kvfence_guard_public_prefix_hits_total{job="busy", instance="two", prefix="used"}'
        values: 0+1x120
      - series: 'kvfence_guard_screened_total{job="idle", instance="three"}'
        values: 0x120
      - series: 'kvfence_guard_public_prefix_hits_total{job="idle", instance="three", prefix="idle"}'
        values: 0x120
    promql_expr_test:
      - expr: count by (prefix) (ALERTS{alertname="KvfencePublicPrefixUnused", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: count by (prefix) (ALERTS{alertname="KvfencePublicPrefixUnused", alertstate="firing"})
        eval_time: 100m
        exp_samples:
          - {labels: '{prefix="never"}', value: 1}

  - name: KvfenceTokenKeysStale
    interval: 1m
    input_series:
      - series: 'kvfence_gateway_jwks_age_seconds{instance="cut-off"}'
        values: 0+60x20
      - series: 'kvfence_gateway_jwks_age_seconds{instance="fresh"}'
        values: 290x20
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceTokenKeysStale", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceTokenKeysStale", alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{instance="cut-off"}', value: 1}

  - name: KvfenceRouteLeaking
    interval: 1m
    input_series:
      - series: 'kvfence_gateway_route_state{instance="leaks", state="leaking"}'
        values: 0x4 1x10
      - series: 'kvfence_gateway_route_state{instance="open", state="leaking"}'
        values: 0x15
      - series: 'kvfence_gateway_route_state{instance="open", state="open"}'
        values: 1x15
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceRouteLeaking", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceRouteLeaking", alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{instance="leaks"}', value: 1}

  - name: KvfenceRouteUnproven
    interval: 1m
    input_series:
      - series: 'kvfence_gateway_route_state{instance="stuck", state="unproven"}'
        values: 1x30
      - series: 'kvfence_gateway_route_state{instance="proved", state="unproven"}'
        values: 1x5 0x25
      - series: 'kvfence_gateway_route_state{instance="no-such-route", state="absent"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceRouteUnproven", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceRouteUnproven", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="stuck"}', value: 1}

  - name: KvfenceUpstreamNotReady
    interval: 1m
    input_series:
      - series: 'kvfence_gateway_upstream_ready{instance="stuck"}'
        values: 0x30
      - series: 'kvfence_gateway_upstream_ready{instance="starting"}'
        values: 0x5 1x25
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceUpstreamNotReady", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceUpstreamNotReady", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="stuck"}', value: 1}

  - name: KvfenceAuditFailed
    interval: 1m
    input_series:
      - series: 'kvfence_last_conclusive_failed{instance="fails"}'
        values: 0x4 1x9 0x10
      - series: 'kvfence_last_conclusive_failed{instance="passes"}'
        values: 0x25
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceAuditFailed", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceAuditFailed", alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="fails"}', value: 1}
      - expr: count by (instance) (ALERTS{alertname="KvfenceAuditFailed", alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: KvfenceAuditStale
    interval: 5m
    input_series:
      - series: 'kvfence_last_conclusive_timestamp_seconds{instance="stale"}'
        values: 3600x330
      - series: 'kvfence_last_run_timestamp_seconds{instance="stale"}'
        values: 0+300x330
      - series: 'kvfence_last_conclusive_timestamp_seconds{instance="fresh"}'
        values: 0+300x330
      - series: 'kvfence_last_run_timestamp_seconds{instance="fresh"}'
        values: 0+300x330
      - series: 'kvfence_last_conclusive_timestamp_seconds{instance="just-restarted"}'
        values: _x318 0x3 96600x9
      - series: 'kvfence_last_run_timestamp_seconds{instance="skips-everything"}'
        values: 0+300x330
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceAuditStale", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceAuditStale", alertstate="firing"})
        eval_time: 23h
        exp_samples:
          - {labels: '{instance="skips-everything"}', value: 1}
      - expr: count by (instance) (ALERTS{alertname="KvfenceAuditStale", alertstate="firing"})
        eval_time: 26h40m
        exp_samples:
          - {labels: '{instance="stale"}', value: 1}
          - {labels: '{instance="skips-everything"}', value: 1}

  - name: KvfenceAuditLostRoute
    interval: 1m
    input_series:
      - series: 'kvfence_route_lost{instance="lost"}'
        values: 0x4 1x10
      - series: 'kvfence_route_lost{instance="answers"}'
        values: 0x15
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceAuditLostRoute", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceAuditLostRoute", alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="lost"}', value: 1}

  - name: KvfenceWatchMissing
    interval: 5m
    input_series:
      - series: 'kvfence_last_run_timestamp_seconds{instance="removed"}'
        values: 0x24 stale
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceWatchMissing", alertstate="firing"})
        eval_time: 2h
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceWatchMissing", alertstate="firing"})
        eval_time: 4h
        exp_samples:
          - {labels: '{}', value: 1}

  - name: KvfenceTargetDown
    interval: 1m
    input_series:
      - series: 'up{instance="down", kvfence="watch"}'
        values: 0x60
      - series: 'up{instance="loading", kvfence="guard"}'
        values: 0x25 1x35
      - series: 'up{instance="not-ours"}'
        values: 0x60
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KvfenceTargetDown", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="KvfenceTargetDown", alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{instance="down"}', value: 1}
