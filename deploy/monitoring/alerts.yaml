# Prometheus's rules for the job `standfast`. The labels `namespace` and `component` may be absent.
groups:
  - name: standfast
    rules:
      - alert: StandfastDown
        expr: up{job="standfast"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the metrics token."

      - alert: StandfastServesNothing
        expr: max without (model) (standfast_model_ready) == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "No model serves on {{ $labels.instance }}. `standfast status` says why."

      # A model that has been removed is not ready either, but has no pages.
      - alert: StandfastModelDown
        expr: standfast_model_ready == 0 and standfast_kv_pages > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} is loaded on {{ $labels.instance }}, but does not serve."

      # It is tried again, at least every five minutes.
      - alert: StandfastModelFailsToLoad
        expr: standfast_model_load_failed == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails to load on {{ $labels.instance }}. `standfast status` says why."

      # Only errors that are the server's doing, and not those of probes.
      - alert: StandfastRequestsFail
        expr: |
          sum by (namespace) (rate(standfast_refusals_total{component!="worker",
            code=~"overloaded|queue_timeout|request_timeout|generation_failed|model_unavailable|store_unavailable"}[5m]))
          > 0.05 * (
            sum by (namespace) (rate(standfast_requests_total{component!="worker"}[5m]))
            or 0 * count by (namespace) (up{job="standfast"})
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than one request fails for every twenty that are served.

      - alert: StandfastCrashLoop
        expr: standfast_backoff_seconds > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} on {{ $labels.instance }} keeps crashing."

      # Clients do not notice these, so nothing else would tell.
      - alert: StandfastManyRecoveries
        expr: increase(standfast_recoveries_total[15m]) > 10
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Processes on {{ $labels.instance }} are replaced again and again."

      - alert: StandfastQueueIsSlow
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model, le) (rate(standfast_queue_wait_seconds_bucket{component!="worker"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests for {{ $labels.model }} waits over 10 s in the queue."

      - alert: StandfastShortOfKvPages
        expr: rate(standfast_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} on {{ $labels.instance }} keep giving up their KV pages."

      # New requests are refused from 4 MiB on.
      - alert: StandfastBillsWait
        expr: standfast_ledger_backlog_bytes > 256 * 1024
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Bills wait on {{ $labels.instance }}, most likely since its disk is full."

      - alert: StandfastStoreDown
        expr: standfast_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the shared store, so it hears of no revocation and keeps its bills."

      - alert: StandfastNoSpareWorker
        expr: standfast_nodes_ready == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has one worker for {{ $labels.model }}, whose loss would end its streams."
