# Scrape targets need the label kvfence="guard", "gateway" or "watch": see docs/guides/deploy.md.
#
# `increase` misses a counter that is already above 0 when it is first scraped, so the rules on
# counters also take the whole value of a series that is new: `X unless X offset 15m`.
groups:
  - name: kvfence-holds
    rules:
      - record: kvfence:guard_holds:increase15m
        expr: |
          (kvfence_guard_holds_total unless kvfence_guard_holds_total offset 15m)
          or increase(kvfence_guard_holds_total[15m])
      - record: kvfence:guard_hold_timeouts:ratio15m
        expr: |
          sum by (job, instance) (kvfence:guard_holds:increase15m{outcome="timeout"})
          / (sum by (job, instance) (kvfence:guard_holds:increase15m) > 0)
      - record: kvfence:sglang_holds:increase15m
        expr: |
          (
            sglang:decode_deferred_kv_release_total
            unless sglang:decode_deferred_kv_release_total offset 15m
          )
          or increase(sglang:decode_deferred_kv_release_total[15m])
      - record: kvfence:sglang_hold_timeouts:ratio15m
        expr: |
          sum by (job, instance) (kvfence:sglang_holds:increase15m{outcome="timeout"})
          / (sum by (job, instance) (kvfence:sglang_holds:increase15m) > 0)
      - alert: KvfenceGuardHoldsTimingOut
        expr: kvfence:guard_hold_timeouts:ratio15m > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of holds on {{ $labels.instance }} time out"
          description: Their pages are safe in quarantine. Find the prefill node that stalled or died.
      # SGLang reuses the pages at a timeout, so no share is safe.
      - alert: KvfenceSglangHoldsTimingOut
        expr: kvfence:sglang_hold_timeouts:ratio15m > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of holds on {{ $labels.instance }} time out"
          description: >-
            SGLang reused pages that prefill may still write to. Find the prefill node that stalled
            or died, and see `kvfence explain release-timeouts`.

  - name: kvfence-guard
    rules:
      - alert: KvfenceGuardViolation
        expr: |
          (kvfence_guard_violations_total > 0 unless kvfence_guard_violations_total offset 15m)
          or increase(kvfence_guard_violations_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The guard on {{ $labels.instance }} found wrong KV pages: {{ $labels.reason }}"
          description: In observe mode the request was served. Run `kvfence check` on the node's log.
      # An engine that never loads the plugin serves unguarded, and exports no gauge.
      - alert: KvfenceGuardInactive
        expr: |
          kvfence_guard_active == 0
          or (up{kvfence="guard"} == 1 unless on (job, instance) kvfence_guard_active)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The guard on {{ $labels.instance }} is not checking"
          description: Look for `kvfence guard failed` in the log, and see `kvfence explain guard-inactive`.
      - alert: KvfenceQuarantineNearBudget
        expr: kvfence_guard_quarantined_slots / kvfence_guard_quarantine_budget_slots > 0.8
        labels: {severity: warning}
        annotations:
          summary: "Quarantine on {{ $labels.instance }} is at {{ $value | humanizePercentage }} of its budget"
          description: Past the budget the node drains and exits. Restart it at a time of your choosing.
      - alert: KvfenceGuardDraining
        expr: kvfence_guard_draining > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is draining for a restart"
          description: It refuses new requests. Check that its supervisor starts it again.
      # Over a whole job, since a router may send all of one prefix's requests to one node.
      - alert: KvfencePublicPrefixUnused
        expr: |
          sum by (job, prefix) (increase(kvfence_guard_public_prefix_hits_total[6h])) == 0
          and on (job) sum by (job) (increase(kvfence_guard_screened_total[6h])) > 100
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No request to {{ $labels.job }} begins with the public prefix {{ $labels.prefix }}"
          description: Compare it with what clients send, tools included, or take it out of the file.

  - name: kvfence-gateway
    rules:
      - alert: KvfenceRouteLeaking
        expr: kvfence_gateway_route_state{state="leaking"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.route }} on {{ $labels.upstream }} is closed: it loses the salt"
          description: Use another router or route, or `isolation = "marker"`.
      - alert: KvfenceRouteUnproven
        expr: kvfence_gateway_route_state{state="unproven"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} on {{ $labels.upstream }} is closed: its salt is not proved"
          description: >-
            The `proof` lines in the gateway's log say why. If the model does not serve the route,
            take it out of `routes`.
      - alert: KvfenceUpstreamNotReady
        expr: kvfence_gateway_upstream_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot serve from {{ $labels.upstream }}"
          description: The `upstream` and `proof` lines in the gateway's log say what is missing.
      # The keys are read every 5 minutes.
      - alert: KvfenceTokenKeysStale
        expr: kvfence_gateway_jwks_age_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot read the token issuer's keys"
          description: Revoked keys still work there, and new ones do not. Its standard error says why.

  # Remove this group if you run no watch.
  - name: kvfence-watch
    rules:
      - alert: KvfenceAuditFailed
        expr: kvfence_last_conclusive_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.probe }} fails on {{ $labels.route }}"
          description: "The evidence is at /report on {{ $labels.instance }}."
      # A watch that skips every probe has no timestamps to go stale.
      - alert: KvfenceAuditStale
        expr: |
          time() - kvfence_last_conclusive_timestamp_seconds > 86400
          or (
            kvfence_last_run_timestamp_seconds
            unless on (job, instance) kvfence_last_conclusive_timestamp_seconds
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no recent pass or fail {{ $labels.probe }} {{ $labels.route }}"
          description: The watch's log says whether its runs are deferred, held or in error.
      - alert: KvfenceAuditLostRoute
        expr: kvfence_route_lost == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.route }} no longer answers {{ $labels.instance }}"
          description: The route is no longer audited. Restart the watch if it is gone for good.
      - alert: KvfenceWatchMissing
        expr: absent(kvfence_last_run_timestamp_seconds)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: No watch is being scraped
          description: No audit alert can fire until one is.

  - name: kvfence-targets
    rules:
      # Longer than the 30 minutes that the start-up gate gives an engine to load.
      - alert: KvfenceTargetDown
        expr: up{kvfence=~"guard|gateway|watch"} == 0
        for: 35m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kvfence }} at {{ $labels.instance }} cannot be scraped"
          description: None of its other alerts can fire.
